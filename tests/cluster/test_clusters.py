"""Batch systems and several hosts. With --hosts, as root, these start a real Slurm and network namespaces."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import haloconv as hc
from haloconv.cluster.batch import batch_cluster, queued_jobs
from tests import reference
from tests.conftest import ROOT
from tests.helpers import COMMAND, IDENTITY, convolution, job, make_zarr, read, save, wait_for
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
BATCH = {"cores": 1, "memory": "1GB", "walltime": "00:10:00", "interface": "lo"}


@pytest.fixture
def case(rng):
    x, weights = rng.random((320, 320)), rng.random((5, 4))
    make_zarr("in.zarr", x, (16, 16))
    return convolution(weights), reference.convolve(x, weights)


@pytest.mark.parametrize(
    ("kind", "line"),
    [("slurm", "#SBATCH -p gpu"), ("pbs", "#PBS -q gpu"), ("lsf", "#BSUB -q gpu"), ("sge", "#$ -q gpu")],
)
def test_batch_scripts(kind, line):
    settings = {**BATCH, "kind": kind, "queue": "gpu", "account": "lab-7", "prologue": ["module load cuda"]}
    with batch_cluster(hc.Job.load(job(IDENTITY, cluster=settings)).run.cluster, []) as cluster:
        script = cluster.job_script()
    assert {line, "module load cuda"} <= set(script.splitlines())
    assert "lab-7" in script
    assert "--nthreads 1" in script
    assert "env DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False " in script


@pytest.mark.parametrize(
    "setting", [{"queue": "gpu\nrm -r ~"}, {"account": "$(id)"}, {"walltime": "1; id"}, {"directives": ["-x\nid"]}]
)
def test_text_cannot_become_a_command_in_a_batch_script(setting):
    with pytest.raises(hc.JobError, match="plain text|one line"):
        hc.Job.load(job(IDENTITY, cluster={**BATCH, "kind": "slurm", **setting}))


def test_a_batch_system_that_refuses_is_a_clear_error(case, commands):
    commands(sbatch="echo 'invalid partition' >&2; exit 1")
    description = job(case[0], cluster={**BATCH, "kind": "slurm"})
    assert hc.plan(description).to_dict()["workers"] == 1
    with pytest.raises(hc.RunError, match="(?s)slurm took no job.*invalid partition"):
        hc.run(description)
    assert not Path("out.zarr").exists()


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ({"kind": "sge", "cores": 4, "memory": "8GiB"}, {"#$ -pe smp 4", "#$ -l mem_free=2048M"}),
        ({"kind": "sge", "cores": 4, "directives": ["-pe mt 4", "-l h_vmem=2G"]}, {"#$ -pe mt 4", "#$ -l h_vmem=2G"}),
        ({"kind": "lsf", "walltime": "04:00:00"}, {"#BSUB -W 04:00"}),
        ({"kind": "lsf", "walltime": "1-00:59:30"}, {"#BSUB -W 25:00"}),
        ({"kind": "lsf", "walltime": "4:30"}, {"#BSUB -W 4:30"}),
        ({"kind": "pbs", "walltime": "2-01:00:00"}, {"#PBS -l walltime=49:00:00"}),
    ],
)
def test_each_batch_system_is_asked_in_its_own_terms(settings, lines):
    with batch_cluster(hc.Job.load(job(IDENTITY, cluster={**BATCH, **settings})).run.cluster, []) as cluster:
        script = cluster.job_script().splitlines()
    assert (
        {line for line in script if any(word in line for word in ("-pe", "mem_free", "h_vmem"))} <= lines <= {*script}
    )


def test_a_plan_says_what_no_walltime_means(case):
    settings = {"kind": "slurm", "cores": 1, "memory": "1GB"}
    assert "30 minutes" in hc.plan(job(case[0], cluster=settings)).to_dict()["warnings"][0]


@pytest.mark.parametrize(
    ("kind", "command", "output"),
    [
        ("slurm", "squeue", "11\n12\n"),
        ("pbs", "qstat", "Job ID S Time\n11.srv me 00:30 Q --\n12.srv me 00:30 R 00:01\n13.srv me 00:30 C --\n"),
        ("lsf", "bjobs", "JOBID USER STAT\n11 me PEND q\n12 me RUN q\n13 me EXIT q\n"),
        ("sge", "qstat", "job-ID\n-----\n  11 0.5 me qw 01/01\n  12 0.5 me r 01/01\n  13 0.5 me Eqw 01/01\n"),
    ],
)
def test_the_queue_is_read(commands, kind, command, output):
    commands(**{command: f"cat <<END\n{output}END"})
    assert queued_jobs(kind) == {"11", "12"}


@pytest.fixture
def commands(folder, monkeypatch):
    """Puts shell scripts on the path, by name."""
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(**scripts):
        for name, text in scripts.items():
            Path(name).write_text(f"#!/bin/bash\n{text}\n")
            Path(name).chmod(0o755)

    return install


@pytest.fixture
def local_slurm(commands):
    """A stand-in that runs each batch job at once, in a process group whose number is the job's."""
    commands(
        sbatch='cp "$1" "job-$$.sh"; setsid bash "job-$$.sh" >"slurm-$$.out" 2>&1 </dev/null &\necho $! >>submitted; echo "Submitted batch job $!"',  # noqa: E501
        squeue='for job in $(cat submitted); do grep -qs "^State:.[^Z]" /proc/$job/status && echo $job; done; true',
        scancel='grep -qx "$1" submitted && kill -KILL -- "-$1"',
    )
    return {**BATCH, "kind": "slurm"}


def test_a_batch_job_that_ends_before_its_worker_connects_is_replaced(case, local_slurm):
    prologue = ["[ -e tried ] || { touch tried; exit 1; }"]
    # In a new process, so that dask-jobqueue is first imported off the main thread.
    path = save(job(case[0], cluster={**local_slurm, "prologue": prologue}))
    finished(sys.executable, "-c", f"import haloconv; haloconv.start({path!r}).result()")
    assert len(Path("submitted").read_text().split()) == 2
    assert_close(read("out.zarr"), case[1])


def test_batch_jobs_that_keep_ending_are_an_error_that_points_to_their_logs(case, local_slurm, folder, monkeypatch):
    monkeypatch.setattr("haloconv.cluster.batch._POLL_SECONDS", (0.1, 0.1))
    with pytest.raises(hc.RunError, match=rf"4 batch jobs in a row ended .* log of job \d+, in {folder}"):
        hc.run(job(case[0], cluster={**local_slurm, "prologue": ["exit 1"]}))


def test_ctrl_c_while_batch_jobs_wait_exits_1_and_cancels_them(case, local_slurm):
    path = save(job(case[0], cluster={**local_slurm, "prologue": ["touch waiting", "sleep 200"]}))
    with subprocess.Popen([*COMMAND, "run", path], stderr=subprocess.PIPE, text=True) as process:
        wait_for(Path("waiting").exists)
        process.send_signal(signal.SIGINT)
        assert "Stopped by SIGINT" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    wait_for(lambda: not queued_jobs("slurm"), 10)


@pytest.fixture
def hosts(request):
    """Three network namespaces on one bridge. Gives, for each, the prefix that runs a command there."""
    if not request.config.getoption("--hosts"):
        pytest.skip("needs --hosts")
    names = [f"haloconv-{os.getpid()}-{i}" for i in range(3)]

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True)

    with contextlib.ExitStack() as stack:
        for i, name in enumerate(names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link add net0 type " + (f"veth peer name port{i} netns {names[0]}" if i else "bridge"))
            if i:
                ip(f"-n {names[0]} link set port{i} master net0 up")
            for command in ("link set lo up", f"address add 10.77.0.{i + 1}/24 dev net0", "link set net0 up"):
                ip(f"-n {name} {command}")
        yield [["nsenter", f"--net=/run/netns/{name}"] for name in names]


@contextlib.contextmanager
def daemon(*command):
    with open("daemons.log", "a") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_workers_on_other_hosts(hosts, case, halos):
    dask, place = (
        [sys.executable, "-m", "dask"],
        ["--interface", "net0", "--scheduler-file", "scheduler.json", "--no-dashboard"],
    )
    path = save(job(case[0], scheduler="scheduler.json", block=16, halos=halos))
    with (
        daemon(*hosts[0], *dask, "scheduler", *place),
        daemon(*hosts[1], *dask, "worker", "--no-nanny", "--nthreads", "1", *place),
        daemon(*hosts[2], *dask, "worker", "--no-nanny", "--nthreads", "1", *place),
    ):
        wait_for(lambda: Path("daemons.log").read_text().count("Registered to") == 2)
        assert json.loads(finished(*hosts[0], *COMMAND, "run", path, "--json"))["workers_used"] == 2
    assert_close(read("out.zarr"), case[1])


@pytest.fixture
def slurm(hosts, folder, monkeypatch):
    """A one-node Slurm on the first host's loopback. Gives the prefix that runs a command there."""
    if not shutil.which("slurmctld"):
        pytest.skip("Slurm is not installed")
    name = socket.gethostname().partition(".")[0]
    settings = f"""ClusterName=test SlurmctldHost={name}(127.0.0.1) AuthType=auth/none CredType=cred/none SlurmUser=root
        StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool SlurmctldPidFile={folder}/ctld.pid
        SlurmdPidFile={folder}/d.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides ReturnToService=2"""
    node = f"NodeName={name} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000"
    Path("slurm.conf").write_text("\n".join([*settings.split(), node, "PartitionName=all Nodes=ALL Default=YES\n"]))
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with daemon(*hosts[0], "slurmctld", "-D"), daemon(*hosts[0], "slurmd", "-D"):
        wait_for(lambda: "idle" in subprocess.run([*hosts[0], "sinfo"], capture_output=True, text=True).stdout, 40)
        yield hosts[0]
        wait_for(lambda: not finished(*hosts[0], "squeue", "--noheader"), 60)


def test_workers_from_slurm(slurm, case):
    path = save(job(case[0], cluster={**BATCH, "kind": "slurm", "jobs": 2}, block=16))
    assert json.loads(finished(*slurm, *COMMAND, "run", path, "--json"))["state"] == "finished"
    assert_close(read("out.zarr"), case[1])


def test_a_failing_prologue_on_slurm(slurm, case):
    path = save(job(case[0], cluster={**BATCH, "kind": "slurm", "prologue": ["exit 3"]}))
    result = subprocess.run([*slurm, *COMMAND, "run", path], capture_output=True, text=True, timeout=240)
    assert result.returncode == 1
    assert "batch jobs in a row ended" in result.stderr


def test_the_example_job_array(slurm, case, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    smaller = ["--wait", "--array=1-3", "--cpus-per-task=1", "--mem=1G", "--gres=none"]
    finished(*slurm, "sbatch", *smaller, ROOT / "configs/array.sbatch", save(job(case[0], block=32)), "3")
    assert_close(read("out.zarr"), case[1])
    assert sorted(os.listdir("out.zarr")) == ["c", "zarr.json"]


@pytest.mark.gpu
def test_a_dask_cuda_cluster(case):
    from distributed import Client

    dask_cuda = pytest.importorskip("dask_cuda")
    with dask_cuda.LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster, Client(cluster):
        for halos in ("read", "overlap"):
            assert (
                hc.run(job(case[0], output={"overwrite": True}, device="cuda", block=64, halos=halos)).to_dict()[
                    "blocks_computed"
                ]
                == 25
            )
            assert_close(read("out.zarr"), case[1])
