"""Input, output, kill and resume against a real S3 server on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess

import numpy as np
import pytest
import s3fs
import zarr

import haloconv as hc
from haloconv.inspecting.status import read_status
from haloconv.inspecting.verify import verify_job
from haloconv.stopwatch import Stopwatch
from haloconv.storage.array import Means
from haloconv.storage.gpu_reader import GpuReader
from haloconv.storage.link import Buffer, Link
from haloconv.storage.nodes import read_node
from haloconv.storage.nvcomp_reader import NvcompReader
from haloconv.storage.nvcomp_writer import NvcompWriter
from haloconv.storage.remote import Remote
from haloconv_workers.region import Region
from tests import reference
from tests.helpers import COMMAND, IDENTITY, convolution, job, make_zarr, save, wait_for
from tests.reference import assert_close

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.xdist_group("s3")]
SECRET = "not-a-real-secret"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Storage options for a SeaweedFS server with one bucket."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    home = tmp_path_factory.mktemp("seaweed")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "dummy", "secretKey": SECRET}],
        "actions": ["Admin", "Read", "List", "Write"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names))))
    usage = subprocess.run(["weed", "server", "-h"], capture_output=True, text=True).stderr
    optional = [
        "master.telemetry=false",
        "s3.port.iceberg=0",
        "s3.port.lance=0",
        "master.raftHashicorp=true",
        "volume.preStopSeconds=0",
    ]
    flags = [
        "ip=127.0.0.1",
        "ip.bind=127.0.0.1",
        "s3.ip.bind=127.0.0.1",
        f"dir={home}",
        "s3",
        f"s3.config={home}/s3.json",
        "volume.max=0",
        "master.volumeSizeLimitMB=64",
    ]
    flags += [
        *(f"{name}={port}" for name, port in ports.items()),
        *(flag for flag in optional if f"-{flag.partition('=')[0]}" in usage),
    ]
    found = {"key": "dummy", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}"}
    environment = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    with (
        open(home / "log", "w") as log,
        subprocess.Popen(
            ["weed", "server", *(f"-{flag}" for flag in flags)], cwd=home, stdout=log, stderr=log, env=environment
        ) as server,
    ):
        try:

            def listening():
                assert server.poll() is None, (home / "log").read_text()
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

            wait_for(listening)
            s3fs.S3FileSystem(**found).mkdir("bucket")
            yield found
        finally:
            server.kill()


def remote(name, options):
    return {"path": f"s3://bucket/{name}", "storage_options": options}


def read_remote(name, options):
    return zarr.open_array(f"s3://bucket/{name}", mode="r", storage_options=options)[...]


@pytest.mark.parametrize("shards", [None, (32, 32)])
def test_from_s3_to_s3(client, options, rng, shards):
    x, weights, name = rng.random((64, 50)), rng.random((3, 4)), f"both-{bool(shards)}"
    make_zarr(f"s3://bucket/{name}", x, (16, 16), shards=shards, storage_options=options)
    description = job(convolution(weights), remote(name, options), remote(f"{name}-out", options), block=32)
    hc.run(description, client)
    assert_close(read_remote(f"{name}-out", options), reference.convolve(x, weights))
    assert verify_job(hc.Job.load(description), None).ok
    assert hc.run(description, client).to_dict()["state"] == "already finished"
    description["steps"] = IDENTITY
    with pytest.raises(hc.JobError, match="another job"):
        hc.run(description, client)
    description["output"] |= {"overwrite": True, "chunks": 64, "shards": "none"}
    hc.run(description, client)
    assert_close(read_remote(f"{name}-out", options), x)
    assert len(s3fs.S3FileSystem(**options).find(f"bucket/{name}-out")) == 2
    description["output"]["path"] = f"s3://bucket/{name}/c"
    with pytest.raises(hc.JobError, match="overlaps the input"):
        hc.run(description, client)


@pytest.mark.parametrize("shards", [None, (32, 64)])
def test_an_emulated_gpu_writes_and_reads_s3(emulator, options, rng, shards):
    x, name, runtime = rng.integers(1, 99, (70, 90), np.uint16), f"gpu-{bool(shards)}", emulator()
    x[:16, :32] = 0
    compressors = [zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), zarr.codecs.Crc32cCodec()]
    make_zarr(f"s3://bucket/{name}", 0 * x, (16, 32), shards=shards, compressors=compressors, storage_options=options)
    store, whole = Remote(f"s3://bucket/{name}", options), Region.whole(x.shape)
    array, link = read_node(store).array(store), Link(runtime, Means(2))
    NvcompWriter(array, link).write(whole, runtime.upload(x), Buffer(runtime), Stopwatch())
    np.testing.assert_array_equal(read_remote(name, options), x)
    for reader in (GpuReader, NvcompReader):
        reader(array, link).read(whole, out := runtime.upload(x + 1), Stopwatch())
        np.testing.assert_array_equal(runtime.download(out), x)
    assert link.too_unusual == 0


def test_kill_and_resume(client, options, rng):
    x, weights, fs = rng.random((160, 160)), rng.random((3, 4)), s3fs.S3FileSystem(**options, use_listings_cache=False)
    make_zarr("in.zarr", x, (16, 16))
    description = job(convolution(weights), output=remote("killed", options), block=16)

    def done():
        return read_status("s3://bucket/killed", json.dumps(options)).to_dict().get("blocks_done", 0)

    with subprocess.Popen([*COMMAND, "run", save(description)], start_new_session=True) as process:
        wait_for(lambda: process.poll() is not None or done() >= 3)
        os.killpg(process.pid, signal.SIGKILL)
    assert not fs.exists("bucket/killed/zarr.json")
    assert SECRET.encode() not in b"".join(fs.cat(fs.find("bucket/killed/.haloconv")).values())
    assert hc.run(description, client).to_dict()["blocks_earlier"] >= 3
    assert_close(read_remote("killed", options), reference.convolve(x, weights))
    assert len(fs.find("bucket/killed")) == 101
    assert SECRET.encode() not in fs.cat("bucket/killed/zarr.json")


def test_of_two_claims_the_store_takes_one(options):
    store = Remote("s3://bucket/claims", options)
    store.size = lambda _: None
    assert [store.create("claim", content, True) for content in (b"first", b"second")] == [True, False]


def test_wrong_keys_are_a_clear_error(options):
    with pytest.raises(hc.JobError, match="can't read s3://bucket/any: PermissionError"):
        hc.plan(job(IDENTITY, remote("any", {**options, "secret": "wrong"})))
