"""Only a run's own processes can connect to the scheduler, workers and nannies that it starts."""

import asyncio
import os
import stat
from pathlib import Path

import psutil
import pytest
from distributed import Client, Security
from distributed.comm import connect

import haloconv as hc
from haloconv.cluster import connecting, resources
from haloconv.cluster.batch import batch_cluster
from haloconv.cluster.local import local_cluster
from haloconv.cluster.processes import WorkerProcesses
from haloconv.cluster.security import mutual_tls, run_key
from tests.cluster.conftest import BATCH
from tests.helpers import IDENTITY, job, read, wait_for
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


def listening_ports(pid):
    return {socket.laddr.port for socket in psutil.Process(pid).net_connections() if socket.status == "LISTEN"}


def answers(address, security):
    """Whether Dask's handshake with this address succeeds."""

    async def handshake():
        comm = await connect(address, timeout=20, **arguments)
        await comm.close()

    arguments = security.get_connection_args("client")
    try:
        asyncio.run(handshake())
    except OSError:
        return False
    return True


def assert_private(client, earlier_ports):
    """Check every port that the client's cluster has opened. Returns the key's file and a line of its secret."""
    key_file = client.security.tls_client_key
    assert stat.S_IMODE(os.stat(key_file).st_mode) == 0o600
    secret = Path(key_file).read_text().splitlines()[2]

    wait_for(client.nthreads)
    ((worker, details),) = client.scheduler_info()["workers"].items()
    addresses = [client.scheduler.address, worker]
    pids = [*client.run(os.getpid).values()]
    if details["nanny"]:
        addresses.append(details["nanny"])
        pids += client.run(os.getpid, nanny=True).values()
    opened = set().union(*map(listening_ports, [os.getpid(), *pids])) - earlier_ports
    assert {f"tls://127.0.0.1:{port}" for port in opened} == set(addresses)
    for process in map(psutil.Process, pids):
        assert secret not in f"{process.cmdline()} {process.environ()}"

    with run_key(["."], "") as other:
        for address in addresses:
            assert answers(address, mutual_tls(key_file))
            assert not answers(address.replace("tls:", "tcp:"), Security())
            assert not answers(address, mutual_tls(other))
            # This client accepts the server, so only the server's own check can turn it away.
            assert not answers(address, Security(tls_ca_file=key_file, tls_client_cert=other, tls_client_key=other))
    return key_file, secret


def test_a_local_cluster_admits_only_its_run():
    here = resources.of_this_machine(hc.Job.load(job(IDENTITY, workers=1)))
    earlier_ports = listening_ports(os.getpid())
    with WorkerProcesses(verbose=False) as processes, local_cluster(here, processes) as client:
        key_file, _ = assert_private(client, earlier_ports)
        with pytest.raises(OSError, match="connect|closed"):
            Client(client.scheduler.address.replace("tls:", "tcp:"), timeout=0.2, set_as_default=False)
    assert not os.path.exists(key_file)


def test_a_batch_cluster_admits_only_its_run(case, local_slurm, folder):
    results = folder / "it's $(here); too"
    results.mkdir()
    output = {"path": str(results / "new/out.zarr")}
    earlier_ports = listening_ports(os.getpid())
    with connecting.connect(hc.Job.load(job(case[0], output=output, cluster=local_slurm)), None, False) as connection:
        key_file, secret = assert_private(connection.client, earlier_ports)
        assert Path(key_file).parent == results
        hc.run(job(case[0], output=output), connection.client)
    assert_close(read(output["path"]), case[1])
    assert os.listdir(results) == ["new"]
    script, log = (next(folder.glob(pattern)).read_text() for pattern in ("job-*.sh", "slurm-*.out"))
    assert "Registered to" in log
    assert secret not in script + log


def test_with_a_bucket_as_the_output_the_key_lies_with_the_logs(folder):
    Path("logs").mkdir()
    settings = {**BATCH, "kind": "slurm", "log_directory": "logs"}
    with batch_cluster(hc.Job.load(job(IDENTITY, output={"path": "s3://bucket/out.zarr"}, cluster=settings)), []):
        assert len(os.listdir("logs")) == 1
    assert not os.listdir("logs")


def test_a_key_is_kept_only_where_it_stays_private(monkeypatch):
    Path("two\nlines").mkdir()
    with run_key(["absent", "two\nlines", "."], "") as key_file:
        assert Path(key_file).parent == Path.cwd()

    # As on exFAT, and on many SMB shares.
    open_file = os.open

    def open_for_all(*arguments, **options):
        os.fchmod(descriptor := open_file(*arguments, **options), 0o755)
        return descriptor

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_for_all)
        with pytest.raises(hc.JobError, match="lets other users read.*Remedy"), run_key(["."], "Remedy."):
            pass
    assert os.listdir() == ["two\nlines"]
