"""Workers stay within run.memory and run.device_memory."""

import dataclasses
import platform
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.planning.sizing import CUDA_CONTEXT
from haloconv_workers import executor
from tests import reference
from tests.helpers import IDENTITY, cli_json, convolution, job, make_zarr, plan, read, run, save
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
BLOSC = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")

SCRIPT = """
import psutil
from haloconv.running.memory_monitor import MemoryMonitor
from haloconv_workers.runtimes import get_runtime

runtime = get_runtime("cpu")
size = lambda: psutil.Process().memory_info().rss
start = size()
pieces = [bytes([1]) * 50_000 for _ in range(4000)]
kept = pieces[::100]
del pieces
roomy = MemoryMonitor(runtime, start + 400_000_000)
roomy.note()
assert roomy.host_peak > start + 150_000_000
tight = MemoryMonitor(runtime, start + 100_000_000)
tight.note()
assert tight.host_peak < start + 50_000_000
bytes([1]) * 300_000_000 == b""
tight.note()
assert tight.host_peak > start + 250_000_000
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep memory in their own ways")
def test_freed_memory_is_given_back_only_beyond_what_is_allowed_and_a_brief_peak_is_seen():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


@pytest.mark.parametrize(("kind", "memory", "share"), [("cuda", "2GB", 0.5), ("cuda", "96GB", 0.5), ("cpu", "2GB", 0)])
def test_only_a_gpu_worker_keeps_freed_memory_and_at_most_half_of_the_spare(request, kind, memory, share):
    if kind == "cuda":
        request.getfixturevalue("as_if_on_an_h100")
    zarr.create_array("in.zarr", shape=(1024,) * 3, chunks=(128,) * 3, dtype="u2", compressors=BLOSC)
    found = hc.plan(job(IDENTITY, device=kind, memory=memory))
    spare = found.to_dict()["host_limit"] - found.host_bytes
    assert spare > 0
    assert found.resources.reusable(found.host_bytes) == int(share * spare)


def test_a_block_that_runs_out_of_memory_is_done_again_alone(rng, monkeypatch):
    from distributed import Client

    compute, room = executor.compute_together, threading.Lock()

    def one_at_a_time(*arguments):
        if not room.acquire(blocking=False):
            raise MemoryError("there is room for one block")
        try:
            time.sleep(0.1)
            return compute(*arguments)
        finally:
            room.release()

    monkeypatch.setattr(executor, "compute_together", one_at_a_time)
    x, weights = rng.random((40, 60), np.float32), rng.random((3, 4))
    make_zarr("in.zarr", x, (20, 20))
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, protocol="tcp://", set_as_default=False, **options) as own:
        report = run(own, convolution(weights), block=20, halos="read", threads=2)
    assert report["counters"]["blocks_done_alone"] > 0
    assert_close(read("out.zarr"), reference.convolve(x, weights))


def test_tiny_chunks_in_large_shards_stay_within_run_memory_or_are_refused(rng):
    make_zarr("in.zarr", rng.integers(1, 999, (128, 128, 256), np.uint16), (64,) * 3)
    with pytest.raises(hc.JobError, match="run.memory: .* larger output chunks"):
        plan(IDENTITY, output={"chunks": 4, "shards": 256}, memory="700MB")
    report = cli_json("run", save(job(IDENTITY, output={"chunks": 4, "shards": 128}, memory="500MB")))
    assert report["peak_host_bytes"] <= 500_000_000


def test_a_worker_holds_no_more_than_planned_where_a_later_channel_has_large_weights(rng):
    values = rng.random((2, 1536, 1536), np.float32)
    values[:, 700, 700] = np.nan
    make_zarr("in.zarr", values, (1, 512, 512), dimension_names=list("cyx"))
    np.save("small.npy", rng.random((3, 3)))
    np.save("large.npy", rng.random((1201, 1201)))
    steps = convolution({"channels": ["small.npy", "large.npy"]})
    with pytest.raises(hc.JobError, match="run.memory: one block"):
        plan(steps, memory="400MB", block=[1, 1536, 1536])
    report = cli_json("run", save(job(steps, memory="750MB", block=[1, 1536, 1536])))
    assert report["peak_host_bytes"] <= report["plan"]["host_bytes"]


def planned_bytes(steps, source, output, **run):
    return hc.plan(job(steps, source, {"path": output}, workers=1, **run)).host_bytes


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_images_that_differ_only_in_dtype_are_planned_for_the_costlier(order):
    for name, dtype in zip(order, ("u1", "f8")):
        np.save(f"{name}.npy", np.zeros((1500, 1500), dtype))
    steps = convolution(np.arange(9.0).reshape(3, 3))
    options = {"block": 1500, "threads": 1, "halos": "read"}
    light, heavy = (planned_bytes(steps, f"{name}.npy", "alone.zarr", **options) for name in order)
    assert light < heavy <= planned_bytes(steps, "?.npy", "out/{name}.zarr", **options)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_images_that_differ_only_in_their_weights_are_planned_for_the_costlier(order):
    """The box gives both images one halo, but only the smaller beam needs weights that are worth an FFT."""
    sky = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CDELT1": -1 / 3600, "CDELT2": 1 / 3600, "BUNIT": "Jy/beam"}
    for name, (major, minor, angle) in zip(order, ((8, 8, 0), (4.1, 3.9, 45))):
        beam = {"BMAJ": major / 3600, "BMIN": minor / 3600, "BPA": angle}
        fits.writeto(f"{name}.fits", np.zeros((1500, 1500), "f4"), fits.Header(sky | beam))
    steps = [{"bank": {"common": {"beam": {"major": "8arcsec"}}, "box": {"uniform": {"size": 41}}}}]
    options = {"block": 1500, "threads": 1, "halos": "read"}
    light, heavy = (planned_bytes(steps, f"{name}.fits", "alone.fits", **options) for name in order)
    assert light < heavy <= planned_bytes(steps, "?.fits", "out/{name}.fits", **options)


def test_one_image_s_cache_leaves_room_for_another_s_blocks():
    """One image wants a large cache, and the other needs that memory to decode its one chunk."""
    zarr.create_array("a.zarr", shape=(2048,) * 3, chunks=(128,) * 3, dtype="u2")
    zarr.create_array("b.zarr", shape=(512,) * 3, chunks=(512,) * 3, dtype="u2")
    options = {"workers": 1, "threads": 1, "memory": "1.1GB", "halos": "read"}
    steps = [{"gaussian": {"sigma": 2}}]
    cached, cube = (hc.plan(job(steps, f"{name}.zarr", **options)).sizings[0] for name in "ab")
    cube_without_cache = dataclasses.replace(cube, queued_writes=0).host_bytes - cube.cache_bytes
    assert cached.cache_bytes + cube_without_cache > 1.1e9
    both = hc.plan(job(steps, "?.zarr", {"path": "out/{name}.zarr"}, **options))
    cache = max(sizing.cache_bytes for sizing in both.sizings)
    assert 0 < cache <= 1.1e9 - cube_without_cache


def test_the_plan_leaves_room_for_nvcomp(as_if_on_an_h100):
    zarr.create_array("in.zarr", shape=(2048,) * 3, chunks=(128,) * 3, dtype="u2", compressors=BLOSC)
    with pytest.raises(hc.JobError, match=r"run\.device_memory: .* or set run\.codecs to auto"):
        plan(IDENTITY, device="cuda", codecs="gpu", device_memory="1.5GB")
    assert "would not fit" in plan(IDENTITY, device="cuda", device_memory="1.5GB")["codecs"]["output"]["reason"]
    cramped = plan(IDENTITY, device="cuda", codecs="gpu", device_memory="5GB")
    assert np.prod(cramped["block"]) >= 16 << 20


@pytest.mark.gpu
def test_a_run_s_limit_binds_its_own_arrays_only():
    from haloconv_workers.runtimes import get_runtime

    runtime, byte = get_runtime("cuda"), np.dtype(np.uint8)
    runtime.keep_within(runtime.device.scratch, 0, 0)
    with runtime.limited(runtime.reserved_bytes() + (300 << 20)), runtime.own_stream():
        for megabytes in (100, 200, 250):
            runtime.empty((megabytes << 20,), byte)
        with pytest.raises(MemoryError):
            runtime.empty((400 << 20,), byte)
    assert runtime.empty((400 << 20,), byte).size == 400 << 20


@pytest.mark.gpu
@pytest.mark.parametrize(("codecs", "device_memory"), [("cpu", "1.5GB"), ("gpu", "3GB")])
def test_a_gpu_job_stays_within_tight_budgets(rng, codecs, device_memory):
    x, weights = np.tile(rng.poisson(300, (64, 96, 80)).astype("u2"), (6, 8, 12)), rng.random((9, 10, 11)) / 500
    make_zarr("in.zarr", x, (64, 128, 128), compressors=BLOSC)
    options = {"device": "cuda", "codecs": codecs, "halos": "read", "memory": "1.4GB", "device_memory": device_memory}
    report = cli_json("run", save(job(convolution(weights, mode="wrap"), **options)))
    assert report["peak_host_bytes"] <= report["plan"]["host_limit"]
    assert 0 < report["peak_device_bytes"] <= report["plan"]["device_limit"] - CUDA_CONTEXT
    period = reference.convolve(x[:64, :96, :80], weights, "wrap")
    assert_close(read("out.zarr")[::3, ::5], np.tile(period.astype("f4"), (6, 8, 12))[::3, ::5])


def test_a_large_gpu_s_memory_spares_a_large_volume_repeated_decoding(as_if_on_an_h100):
    zarr.create_array("in.zarr", shape=(8192,) * 3, chunks=(128,) * 3, dtype="u2", compressors=BLOSC)
    found = plan([{"gaussian": {"sigma": 2}}], output={"dtype": "uint16"}, device="cuda", memory="16GB")
    assert found["decodes"] <= 1.3
