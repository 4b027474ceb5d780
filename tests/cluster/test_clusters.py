"""Batch systems, with stand-ins for their commands, and clusters that the user made."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import haloconv as hc
from haloconv.cluster.batch import batch_cluster
from haloconv.cluster.queues import cancel_arguments, not_queued, queued_jobs, submission_of
from haloconv.running.runner import execute
from tests.cluster.conftest import BATCH, finished
from tests.helpers import COMMAND, IDENTITY, Stop, job, read, save, wait_for
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    ("kind", "line"),
    [("slurm", "#SBATCH -p gpu"), ("pbs", "#PBS -q gpu"), ("lsf", "#BSUB -q gpu"), ("sge", "#$ -q gpu")],
)
def test_batch_scripts(kind, line):
    settings = {**BATCH, "kind": kind, "queue": "gpu", "account": "lab-7", "prologue": ["module load cuda"]}
    with batch_cluster(hc.Job.load(job(IDENTITY, cluster=settings)), []) as cluster:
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
    with batch_cluster(hc.Job.load(job(IDENTITY, cluster={**BATCH, **settings})), []) as cluster:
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


def test_a_pbs_job_is_sought_and_cancelled_on_the_server_of_its_queue(commands):
    commands(qstat='[ "$3" = @far ] && echo "12.far me 00:30 Q --"; true')
    spec = hc.Job.load(job(IDENTITY, cluster={**BATCH, "kind": "pbs", "queue": "gpu@far"})).run.cluster
    waiting, ended = (submission_of(spec, number, f"{number}.far\n") for number in ("12", "13"))
    assert not_queued("pbs", [waiting, ended]) == {ended}
    assert cancel_arguments("pbs", waiting) == ["12.far"]


@pytest.mark.parametrize(
    ("settings", "environment"),
    [
        ({"directives": ["--clusters=gpu"]}, {}),
        ({"directives": ["--clusters=gpu", "--parsable"]}, {}),
        ({"queue": "hidden"}, {}),
        ({}, {"SQUEUE_PARTITION": "other"}),
    ],
)
def test_a_job_that_plain_squeue_omits_is_awaited_and_cancelled(case, local_slurm, monkeypatch, settings, environment):
    monkeypatch.setattr("haloconv.cluster.batch._POLL_SECONDS", (0.0, 0.0))
    monkeypatch.setattr("haloconv.cluster.connecting._PROBE_SECONDS", 0.01)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    Path("looks").touch()

    def watcher(_):
        if len(Path("looks").read_text().splitlines()) > 4:
            raise Stop

    description = job(case[0], cluster={**local_slurm, **settings, "prologue": ["sleep 200"]})
    with pytest.raises(Stop):
        execute(hc.Job.load(description), None, None, watcher)
    assert len(Path("submitted").read_text().split()) == 1
    assert not list(Path("queues").glob("*/*"))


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


def test_an_adaptive_cluster_with_no_worker_starts_one(case):
    from distributed import Client, LocalCluster

    deadline = time.monotonic() + 60

    def watcher(_):
        assert time.monotonic() < deadline, "no worker came"

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60, "threads_per_worker": 2}
    with (
        LocalCluster(n_workers=0, processes=False, protocol="tcp://", **options) as cluster,
        Client(cluster, set_as_default=False) as own,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="20ms", wait_count=1)
        execute(hc.Job.load(job(case[0])), own, None, watcher)
        wait_for(lambda: not own.nthreads(), 20)
    assert_close(read("out.zarr"), case[1])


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
