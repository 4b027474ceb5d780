"""Several hosts and a real Slurm, each host in namespaces of its own. These tests need --hosts, and root."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.conftest import BATCH, finished
from tests.conftest import ROOT
from tests.helpers import COMMAND, job, read, save, wait_for
from tests.namespaces import container
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def hosts(request, folder):
    """Three containers on one bridge, which reaches nothing else."""
    if not request.config.getoption("--hosts"):
        pytest.skip("needs --hosts")
    with contextlib.ExitStack() as stack:
        made = [stack.enter_context(container()) for _ in range(3)]
        made[0].ip("link add net0 type bridge")
        for i, host in enumerate(made):
            if i:
                host.ip(f"link add net0 type veth peer name port{i} netns {made[0].pid}")
                made[0].ip(f"link set port{i} master net0 up")
            for command in ("link set lo up", f"address add 10.77.0.{i + 1}/24 dev net0", "link set net0 up"):
                host.ip(command)
        yield made


def start_daemon(host, *command):
    """Start a process that ends with its container."""
    finished(*host.command("sh", "-c", '"$@" >>daemons.log 2>&1 &', "sh", *command))


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_workers_on_other_hosts(hosts, case, halos):
    dask = [sys.executable, "-m", "dask"]
    place = ["--interface", "net0", "--scheduler-file", "scheduler.json", "--no-dashboard"]
    Path("daemons.log").touch()
    start_daemon(hosts[0], *dask, "scheduler", *place)
    for host in hosts[1:]:
        start_daemon(host, *dask, "worker", "--no-nanny", "--nthreads", "1", *place)
    wait_for(lambda: Path("daemons.log").read_text().count("Registered to") == 2)
    path = save(job(case[0], scheduler="scheduler.json", block=16, halos=halos))
    assert json.loads(finished(*hosts[0].command(*COMMAND, "run", path, "--json")))["workers_used"] == 2
    assert_close(read("out.zarr"), case[1])


@pytest.fixture
def slurm(hosts, folder, monkeypatch):
    """A Slurm whose controller is on the first host, and whose one node is the second. Gives the first host."""
    if not shutil.which("slurmctld"):
        pytest.skip("Slurm is not installed")
    login, node = hosts[:2]
    name = socket.gethostname().partition(".")[0]
    settings = f"""ClusterName=test SlurmctldHost={name}(10.77.0.1) AuthType=auth/none CredType=cred/none SlurmUser=root
        StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool SlurmctldPidFile=/run/ctld.pid
        SlurmdPidFile=/run/d.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides ReturnToService=2"""
    lines = [
        *settings.split(),
        f"NodeName={name} NodeAddr=10.77.0.2 CPUs=4 RealMemory=16000",
        "PartitionName=all Nodes=ALL Default=YES",
    ]
    Path("slurm.conf").write_text("\n".join(lines) + "\n")
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    start_daemon(login, "slurmctld", "-D")
    start_daemon(node, "slurmd", "-D")
    wait_for(lambda: "idle" in subprocess.run(login.command("sinfo"), capture_output=True, text=True).stdout, 40)
    yield login
    wait_for(lambda: not finished(*login.command("squeue", "--noheader")), 60)


SLURM = {**BATCH, "kind": "slurm", "interface": "net0"}


def test_workers_from_slurm(slurm, case):
    path = save(job(case[0], cluster={**SLURM, "jobs": 2}, block=16, halos="overlap"))
    assert json.loads(finished(*slurm.command(*COMMAND, "run", path, "--json")))["state"] == "finished"
    assert_close(read("out.zarr"), case[1])
    assert any("Registered to: tls://10.77.0.1" in " ".join(log.read_text().split()) for log in Path().glob("slurm-*"))
    assert not list(Path().glob("*.pem"))


def test_a_failing_prologue_on_slurm(slurm, case):
    path = save(job(case[0], cluster={**SLURM, "prologue": ["exit 3"]}))
    result = subprocess.run(slurm.command(*COMMAND, "run", path), capture_output=True, text=True, timeout=240)
    assert result.returncode == 1
    assert "batch jobs in a row ended" in result.stderr


def test_the_example_job_array(slurm, case, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    smaller = ["--wait", "--array=1-3", "--cpus-per-task=1", "--mem=1G", "--gres=none"]
    finished(*slurm.command("sbatch", *smaller, ROOT / "configs/array.sbatch", save(job(case[0], block=32)), "3"))
    assert_close(read("out.zarr"), case[1])
    assert sorted(os.listdir("out.zarr")) == ["c", "zarr.json"]
