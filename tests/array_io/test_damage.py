"""Damaged input, stores that fail for a while, and devices that fail."""

import re
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.running.runner import execute
from haloconv_workers.cpu.runtime import CpuRuntime
from tests import reference
from tests.helpers import IDENTITY, convolution, job, make_zarr, read, run, snapshot, wait_until_idle
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")

BLOSC = zarr.codecs.BloscCodec(cname="zstd", shuffle="shuffle")
FORMS = {
    "blosc": {"compressors": BLOSC},
    "blosc-2": {
        "zarr_format": 2,
        "compressors": {"id": "blosc", "cname": "zstd"},
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
    "blosc-filtered": {
        "zarr_format": 2,
        "compressors": {"id": "blosc", "cname": "zstd"},
        "filters": numcodecs.Delta("u2"),
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
    "zstd": {},
    "raw": {"compressors": None},
    "checked": {"compressors": [BLOSC, zarr.codecs.Crc32cCodec()]},
    "sharded": {"compressors": [BLOSC, zarr.codecs.Crc32cCodec()], "shards": (128, 128)},
}


@pytest.mark.parametrize(
    ("form", "damage"),
    [
        *((form, damage) for form in FORMS for damage in ("cut", "empty")),
        ("checked", "flipped"),
        ("sharded", "flipped"),
    ],
)
def test_a_damaged_chunk_is_named_and_the_job_goes_on_once_it_is_mended(client, rng, form, damage):
    x = rng.integers(1, 99, (1280, 1280), np.uint16)
    make_zarr("in.zarr", x, (64, 64) if form == "sharded" else (128, 128), **FORMS[form])
    chunk = next(Path("in.zarr").glob("**/7/3"))
    content = chunk.read_bytes()
    chunk.write_bytes(
        {"cut": content[:2000], "empty": b"", "flipped": content[:2000] + bytes([content[2000] ^ 4]) + content[2001:]}[
            damage
        ]
    )
    workers = set(client.nthreads())
    with pytest.raises(hc.RunError, match="7/3 is damaged"):
        run(client, IDENTITY, block=640)
    assert set(client.nthreads()) == workers
    chunk.write_bytes(content)
    run(client, IDENTITY)
    np.testing.assert_array_equal(read("out.zarr"), x)


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_an_input_that_vanishes_is_not_read_as_fill(client, rng, halos):
    make_zarr("in.zarr", x := rng.random((96, 96)), (8, 8))

    def unmount(report):
        if report.done and Path("in.zarr").exists():
            Path("in.zarr").rename("away.zarr")

    with pytest.raises(hc.RunError, match="doesn't find .*in.zarr"):
        execute(hc.Job.load(job(IDENTITY, block=8, halos=halos)), client, None, unmount)
    wait_until_idle(client)
    Path("away.zarr").rename("in.zarr")
    run(client, IDENTITY)
    np.testing.assert_array_equal(read("out.zarr"), x)


@pytest.mark.parametrize("shards", [None, (16, 16)])
def test_passing_store_errors_are_retried_and_never_read_as_fill(client, web, rng, shards):
    x = rng.random((160, 80))
    x[:16, :16] = 0
    make_zarr("in.zarr", x, (8, 16), shards=shards)
    web.failures = {f"/in.zarr/{name}": 2 for name in snapshot("in.zarr") if name.endswith(("3/3", "4/1", ".json"))}
    run(client, IDENTITY, f"{web.url}/in.zarr?token=secret", block=80)
    np.testing.assert_array_equal(read("out.zarr"), x)
    assert b"secret" not in b"".join(snapshot("out.zarr").values())


def test_a_store_that_keeps_failing_ends_the_job(web, monkeypatch):
    make_zarr("in.zarr", np.ones(8))
    monkeypatch.setattr("haloconv.stores.store._DELAYS", (0, 0))
    web.failures = {"/in.zarr/zarr.json": 99}
    with pytest.raises(hc.JobError, match="503") as caught:
        hc.plan(job(IDENTITY, f"{web.url}/in.zarr?token=secret"))
    assert len(web.requests) == 3
    assert "secret" not in str(caught.value)


def test_a_web_server_is_not_an_output(web):
    make_zarr("in.zarr", np.ones(8))
    with pytest.raises(hc.JobError, match="can only be read"):
        hc.plan(job(IDENTITY, output={"path": f"{web.url}/out.zarr"}))


def test_running_out_of_host_memory_is_a_clear_error():
    with pytest.raises(hc.RunError, match="CPU ran out of memory on a block"):
        CpuRuntime().with_memory_retries(lambda: np.empty(1 << 60, np.uint8), "a block")


@pytest.mark.gpu
def test_a_full_gpu_gets_smaller_batches_and_then_an_error(rng, monkeypatch):
    import cupy

    from haloconv_workers.runtimes import get_runtime

    runtime, pool = get_runtime("cuda"), cupy.get_default_memory_pool()
    monkeypatch.setattr(runtime, "device", runtime.device)
    x, weights, roomy = rng.random((3000, 3000), np.float32), rng.random((2, 21)), runtime.device.scratch
    runtime.plans.clear()
    pool.free_all_blocks()
    try:
        pool.set_limit(pool.total_bytes() + 2 * x.nbytes + (30 << 20))
        assert_close(hc.convolve(x, weights, method="patch_fft"), reference.convolve(x, weights))
        assert runtime.device.scratch < roomy
        with pytest.raises(hc.RunError, match="ran out of memory"):
            hc.convolve(np.tile(x, (3, 1)), weights)
    finally:
        pool.set_limit(0)


@pytest.mark.gpu
def test_a_worker_whose_gpu_fails_for_good_is_restarted(rng):
    from distributed import Client, LocalCluster

    def break_the_context():
        import cupy

        cupy.RawKernel('extern "C" __global__ void fail() { __trap(); }', "fail")((1,), (1,), ())

    x, weights = rng.random((64, 64), np.float32), rng.random((3, 3))
    make_zarr("in.zarr", x, (16, 16))
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60, "threads_per_worker": 2}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster, set_as_default=False) as own:
        before = set(own.run(break_the_context))
        run(own, convolution(weights), device="cuda", block=16)
        assert not before & set(own.nthreads())
    assert_close(read("out.zarr"), reference.convolve(x, weights))


BOMBS = {
    "zstd": ({}, numcodecs.Zstd()),
    "gzip": ({"compressors": zarr.codecs.GzipCodec()}, numcodecs.GZip(1)),
    "blosc": (FORMS["blosc"], numcodecs.Blosc()),
    "filtered": ({"zarr_format": 2, "compressors": {"id": "zstd"}, "filters": numcodecs.Delta("u2")}, numcodecs.Zstd()),
}


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak memory")
@pytest.mark.parametrize("form", BOMBS)
def test_a_chunk_that_expands_far_beyond_its_size_is_rejected_at_that_size(form):
    def peak():
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    options, codec = BOMBS[form]
    make_zarr("in.zarr", np.ones((64, 64), np.uint16), **options)
    hc.preview(job(IDENTITY))
    Path("in.zarr", "0.0" if form == "filtered" else "c/0/0").write_bytes(codec.encode(np.zeros(300 << 20, np.uint8)))
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    with pytest.raises(hc.RunError, match="is damaged"):
        hc.preview(job(IDENTITY))
    assert peak() - before < 100 << 20
