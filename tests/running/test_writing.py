"""Blocks are written behind the next ones, and make a pyramid's levels from their own results."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr

import haloconv as hc
from haloconv.array_io.zarr.writer import ZarrWriter
from haloconv.inspecting.status import read_status
from haloconv.running.runner import execute
from tests import reference
from tests.helpers import IDENTITY, convolution, interrupt, job, make_zarr, plan, read, run
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")

WEIGHTS = np.random.default_rng(5).random((3, 4))
STEPS = convolution(WEIGHTS)


def halved(x, shape):
    """Means of the values that aren't NaN, in pairs along each axis that is shorter in `shape`."""
    sums, counts = np.nan_to_num(x).astype(float), (x == x).astype(float)
    for axis, length in enumerate(shape):
        if length < x.shape[axis]:
            sums, counts = (np.add.reduceat(a, np.arange(length) * 2, axis) for a in (sums, counts))
    with np.errstate(invalid="ignore"):
        return sums / counts


def assert_pyramid(full, count):
    assert_close(finer := read("out.zarr/0"), full)
    assert sorted(zarr.open_group("out.zarr", mode="r")) == [str(number) for number in range(count)]
    for number in range(1, count):
        level = read(f"out.zarr/{number}")
        assert level.size < finer.size
        np.testing.assert_allclose(level, halved(finer, level.shape), rtol=1e-5, atol=1e-6)
        finer = level


def test_other_blocks_go_on_while_one_waits_for_the_disk_and_it_is_not_recorded(rng, monkeypatch):
    from distributed import Client

    make_zarr("in.zarr", x := rng.random((32, 32), np.float32), (8, 8))
    stalled, go_on, write = threading.Event(), threading.Event(), ZarrWriter.write

    def stall_once(*arguments):
        if not stalled.is_set():
            stalled.set()
            assert go_on.wait(120)
        return write(*arguments)

    def watch(report):
        recorded = read_status("out.zarr").to_dict().get("blocks_done", 0)
        if not go_on.is_set() and recorded >= 8:
            assert recorded <= report.done <= len(list(Path("out.zarr/c").glob("*/*"))) < 16
            go_on.set()

    monkeypatch.setattr(ZarrWriter, "write", stall_once)
    monkeypatch.setattr("haloconv.running.feeds._TASKS_A_SECOND", 1e9)
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, protocol="tcp://", set_as_default=False, **options) as own:
        try:
            execute(hc.Job.load(job(STEPS, block=8, halos="read")), own, None, watch)
        finally:
            go_on.set()
    assert_close(read("out.zarr"), reference.convolve(x, WEIGHTS))


@pytest.mark.parametrize(
    ("shape", "output", "options", "read_back"),
    [
        ((61, 99), {}, {"block": 32}, 0),
        ((61, 99), {}, {"block": 32, "halos": "overlap"}, 0),
        ((61, 99), {}, {"block": 16}, 1),
        ((61, 99), {}, {"block": 24}, 2),
        ((77, 130), {"shards": 16}, {"block": 64}, 0),
        ((19, 33, 70), {}, {"block": 32}, 0),
        ((61, 99), {}, {}, 0),
    ],
)
def test_levels_are_the_same_from_a_block_and_from_the_store(client, device, rng, shape, output, options, read_back):
    make_zarr("in.zarr", x := rng.random(shape, np.float32), (8,) * len(shape))
    keys = {"output": {"pyramid": 3, **output}, "device": device, **options}
    weights = rng.random((3,) * len(shape))
    found = plan(convolution(weights), **keys)
    assert found["output"]["levels_read_back"] == read_back
    assert run(client, convolution(weights), **keys)["blocks_computed"] == found["blocks"]
    assert_pyramid(reference.convolve(x, weights), 3)


def test_a_bank_has_its_levels_made_from_the_block(client, rng):
    make_zarr("in.zarr", x := rng.random((45, 70), np.float32), (8, 8))
    weights = rng.random((3, 3, 4))
    steps = [{"bank": {name: convolution(some) for name, some in zip("abc", weights)}}]
    assert plan(steps, output={"pyramid": 3}, block=32)["output"]["levels_read_back"] == 0
    run(client, steps, output={"pyramid": 3}, block=32)
    assert_pyramid(np.stack([reference.convolve(x, some) for some in weights]), 3)


def test_holes_are_left_out_of_levels_from_the_block(client, rng):
    x = rng.random((45, 70), np.float32)
    x[rng.random(x.shape) < 0.6] = np.nan
    make_zarr("in.zarr", x, (8, 8))
    run(client, convolution([1], nan="preserve"), output={"pyramid": 3}, block=32)
    assert_pyramid(x, 3)


def test_empty_blocks_store_nothing_at_any_level(client, rng):
    x = np.zeros((128, 128), np.float32)
    x[4:20, 4:20] = rng.random((16, 16))
    make_zarr("in.zarr", x, (8, 8))
    assert run(client, STEPS, output={"pyramid": 3}, block=32)["blocks_skipped"] >= 3 * 12
    assert_pyramid(reference.convolve(x, WEIGHTS), 3)
    assert len(list(Path("out.zarr/2/c").glob("*/*"))) == 1


@pytest.mark.parametrize("stop", ["interrupt", "part", "lost level"])
def test_a_pyramid_is_continued(client, rng, stop):
    make_zarr("in.zarr", x := rng.random((190, 250), np.float32), (8, 8))
    description = job(STEPS, output={"pyramid": 3}, block=32)
    if stop == "interrupt":
        interrupt(client, description)
    else:
        hc.run(description, client, part="1/2")
    if stop == "lost level":
        os.remove(next(Path("out.zarr/1/c").glob("*/*")))
    assert hc.run(description, client).to_dict()["blocks_earlier"] > 0
    assert_pyramid(reference.convolve(x, WEIGHTS), 3)


def test_a_gpu_makes_the_largest_levels_from_the_block(as_if_on_an_h100):
    zarr.create_array("in.zarr", shape=(2048,) * 3, chunks=(128,) * 3, dtype="u2")
    found = plan(IDENTITY, output={"pyramid": 4}, device="cuda", memory="64GB")
    assert found["output"]["levels_read_back"] <= 2
