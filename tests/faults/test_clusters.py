"""Batch systems and several hosts. With --hosts, as root, these start a real Slurm and network namespaces."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import haloconv as hc
from haloconv.running.clusters import batch_cluster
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


@pytest.mark.parametrize(
    "setting", [{"queue": "gpu\nrm -r ~"}, {"account": "$(id)"}, {"walltime": "1; id"}, {"directives": ["-x\nid"]}]
)
def test_text_cannot_become_a_command_in_a_batch_script(setting):
    with pytest.raises(hc.JobError, match="plain text|one line"):
        hc.Job.load(job(IDENTITY, cluster={**BATCH, "kind": "slurm", **setting}))


def test_a_batch_system_that_refuses_is_a_clear_error(case, folder, monkeypatch):
    Path("sbatch").write_text("#!/bin/sh\necho 'invalid partition' >&2\nexit 1\n")
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    description = job(case[0], cluster={**BATCH, "kind": "slurm"})
    assert hc.plan(description).to_dict()["workers"] == 1
    with pytest.raises(hc.RunError, match="(?s)slurm took no job.*invalid partition"):
        hc.run(description)
    assert not Path("out.zarr").exists()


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
