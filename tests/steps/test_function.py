"""The user's own function as a step."""

from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests.helpers import cli, interrupt, job, make_zarr, plan, read, run, save
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
MODULE = """
import scipy.ndimage

GAIN = {gain}

def scaled(values):
    return values * GAIN

def widen(values, size):
    return scaled(scipy.ndimage.maximum_filter(values, size, mode="nearest"))

def fail(values):
    raise KeyError("no such model")

def crop(values):
    return values[1:]
"""


@pytest.fixture
def x(rng):
    Path("mine.py").write_text(MODULE.format(gain=2))
    make_zarr("in.zarr", values := rng.random((50, 61), np.float32), (8, 8))
    return values


def function(call, halo=0, **arguments):
    return {"function": {"call": call, "halo": halo, "arguments": arguments}}


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_a_library_function_between_filters(client, device, x, halos):
    blur = {"gaussian": {"sigma": 1, "mode": "wrap"}}
    steps = [blur, function("scipy.ndimage:median_filter", 2, size=5, mode="constant"), blur]
    description = job(steps, halos=halos, block=16, device=device)
    hc.run(description, client)
    median = scipy.ndimage.median_filter(scipy.ndimage.gaussian_filter(x, 1, mode="wrap"), 5, mode="constant")
    assert_close(read("out.zarr"), scipy.ndimage.gaussian_filter(median, 1, mode="wrap"))
    assert verify_job(hc.Job.load(description), None).ok


def test_a_module_beside_the_job_file_from_another_folder(x, folder):
    save(job([function("mine:widen", 1, size=3)], block=16))
    (folder / "elsewhere").mkdir()
    cli("run", "../job.yaml", cwd="elsewhere")
    assert_close(read("out.zarr"), 2 * scipy.ndimage.maximum_filter(x, 3))


def test_a_callable_from_python(client, device, x):
    def shifted(values):
        return np.pad(values, ((0, 0), (2, 0)))[:, :-2]

    steps = [function(shifted, [0, 2])]
    lazy = hc.apply(da.from_array(x, 9), steps, device=device)
    assert_close(lazy.compute(scheduler="sync"), shifted(x))
    run(client, steps, block=16, device=device)
    assert_close(read("out.zarr"), shifted(x))


def test_on_the_device_it_gets_the_workers_arrays(device, x):
    kinds = set()

    def double(values):
        kinds.add(type(values).__module__.partition(".")[0])
        return 2 * values

    assert_close(hc.apply(x, {"function": {"call": double, "halo": 0, "on": "device"}}, device=device), 2 * x)
    assert kinds == {"cupy" if device == "cuda" else "numpy"}


def test_changed_code_or_arguments_make_another_job(client, x):
    steps = [function("mine:widen", 2, size=3)]
    interrupt(client, job(steps, block=8))
    with pytest.raises(hc.JobError, match="another job"):
        plan([function("mine:widen", 2, size=5)])
    Path("mine.py").write_text(MODULE.format(gain=3))
    with pytest.raises(hc.JobError, match="another job"):
        plan(steps)
    Path("mine.py").write_text("# A remark changes nothing.\n" + MODULE.format(gain=2))
    assert run(client, steps)["blocks_earlier"] >= 3
    assert_close(read("out.zarr"), 2 * scipy.ndimage.maximum_filter(x, 3))


def test_verify_finds_a_halo_that_is_too_small(client, x):
    description = job([function("mine:widen", 1, size=7)], block=16)
    hc.run(description, client)
    assert not verify_job(hc.Job.load(description), None).ok


@pytest.mark.parametrize(("name", "message"), [("fail", "no such model"), ("crop", "shape")])
def test_plan_does_not_call_it_and_a_failure_names_the_block(client, x, name, message):
    steps = [function(f"mine:{name}")]
    assert plan(steps)["action"] == "start"
    with pytest.raises(hc.HaloconvError, match=rf"(?s)(?=.*\[\d+:\d+, \d+:\d+\]).*{message}"):
        run(client, steps, block=16)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (function("absent:widen"), "call: absent:widen can't be imported"),
        (function("mine:GAIN"), "call: .*not a function"),
        (function("mine.widen"), "call: .*module:"),
        ({"function": {"call": "mine:widen"}}, "halo"),
    ],
)
def test_faults_are_named(x, step, message):
    with pytest.raises(hc.JobError, match=rf"steps\[0\].function.{message}"):
        plan([step])


def test_absent_chunks_are_not_skipped(client):
    make_zarr("in.zarr", np.zeros((32, 32)), (8, 8))
    run(client, [function("numpy:cos")], block=8)
    assert (read("out.zarr") == 1).all()


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_what_a_function_masks_is_a_hole(client, device, rng, dtype):
    make_zarr("in.zarr", x := rng.integers(0, 99, (20, 30)).astype(dtype), (8, 8))
    step = {"function": {"call": "numpy.ma:masked_greater", "arguments": {"value": 90}, "halo": 0}}
    description = job([step], block=8, device=device)
    hc.run(description, client)
    np.testing.assert_array_equal(read("out.zarr"), np.where(x > 90, np.nan, x))
    assert verify_job(hc.Job.load(description), None).ok


@pytest.mark.parametrize("chunks", [36, 10])
def test_a_halo_goes_round_the_globe(chunks, rng):
    xr = pytest.importorskip("xarray")
    grid = {"lat": np.arange(-80, 81, 20.0), "lon": np.arange(0, 360, 10.0)}
    x = xr.DataArray(rng.random((9, 36)), grid, ("lat", "lon"))
    step = {"function": {"call": np.roll, "arguments": {"shift": 2, "axis": 1}, "halo": {"lon": 2}}}
    np.testing.assert_array_equal(hc.apply(x.chunk(lon=chunks), step, device="cpu"), np.roll(x.values, 2, 1))
    np.testing.assert_array_equal(hc.apply(x[:, :-1], step, device="cpu"), np.roll(x.values[:, :-1], 2, 1))
