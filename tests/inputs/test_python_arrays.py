"""Zarr, Dask, xarray and NumPy arrays as a job's input."""

import os
import shutil
import threading

import dask
import dask.array as da
import numpy as np
import pytest
import tensorstore as ts
import xarray as xr
import zarr

import haloconv as hc
from haloconv.base import limits
from haloconv.running.runner import execute
from tests import reference
from tests.helpers import IDENTITY, convolution, interrupt, job, make_zarr, plan, read, run, snapshot, wait_until_idle
from tests.inputs.reading import WEIGHTS, assert_filters, assert_holds, axes, notes, opened
from tests.reference import assert_close

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:Consolidated metadata")]


@pytest.fixture
def values(rng):
    return rng.random((40, 36))


@pytest.fixture
def netcdf(rng):
    """A packed variable with a hole, and another."""
    values = rng.random((4, 20, 30)) * 50
    values[1, 7, 9] = np.nan
    coordinates = {
        "valid_time": np.arange("2020-01-01", "2020-01-05", dtype="datetime64[D]").astype("datetime64[ns]"),
        "y": ("y", np.arange(20) * 2.0, {"units": "km"}),
        "x": ("x", np.arange(30) * 1.0, {"units": "km"}),
    }
    dims = tuple(coordinates)
    packing = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -999, "chunksizes": (1, 10, 30)}
    xr.Dataset({"sst": (dims, values), "wind": (dims, -values)}, coordinates).to_netcdf(
        "in.nc", encoding={"sst": packing}
    )
    return "in.nc"


def test_a_zarr_array_is_the_same_job_as_its_path(client, values, web):
    array = make_zarr("in.zarr", values, (8, 8))
    assert_filters(client, array, values)
    assert plan(convolution(WEIGHTS), "in.zarr", {"chunks": 8})["action"] == "nothing"
    shutil.make_archive("in", "zip", "in.zarr")
    with zarr.storage.ZipStore("in.zip") as store:
        for other in (zarr.open(store, mode="r"), zarr.open(f"{web.url}/in.zarr", mode="r")):
            assert opened(other).kind == "Zarr array"
            assert_holds(other, values)


def test_arrays_in_memory_and_of_other_libraries(client, values):
    assert_filters(client, values.astype(">f8"), values)
    named = zarr.create_array({}, data=values, chunks=(16, 16), dimension_names=["time", "x"])
    assert axes(named) == ["time time", "x space"]
    assert_holds(named, values)
    assert_holds(np.ma.masked_less(values, 0.1), np.where(values < 0.1, np.nan, values))
    make_zarr("in.zarr", values, (8, 8))
    tensor = ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": os.path.abspath("in.zarr")}}).result()
    assert_holds(tensor, values)
    with pytest.raises(hc.JobError, match="overlaps the input"):
        plan(IDENTITY, tensor, {"path": "in.zarr", "overwrite": True})


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_a_dask_array_with_uneven_chunks(client, values, halos):
    """The store's path is relative, and the workers are in another folder."""
    make_zarr("in.zarr", values, (8, 8))
    x = da.from_zarr("in.zarr")[3:, 5:].map_blocks(lambda block: block**2).rechunk({0: (7, 0, 1, 29)})
    source = {"array": x, "axes": "yx", "select": {"y": "2:30"}}
    description = job(convolution(WEIGHTS), source, {"chunks": 8}, block=16, halos=halos)
    expected = reference.convolve(values[3:, 5:] ** 2, WEIGHTS)
    assert_close(hc.preview(description, {"x": "4:9"}).after, expected[2:30, 4:9])
    hc.start(hc.Job.load(hc.Job.load(description), ["run.fsync=false"]), client).result()
    assert_close(read("out.zarr"), expected[2:30])
    assert zarr.open("out.zarr").attrs["haloconv"]["job"]["input"]["path"] == "<dask Array>"


def test_an_extra_input_from_python(client, values):
    hc.run(job([{"compute": "x / flat"}], da.from_array(values, 16)) | {"extra_inputs": {"flat": values[0]}}, client)
    assert_close(read("out.zarr"), values / values[0])


@pytest.mark.parametrize("options", [{}, {"chunks": {}}, {"mask_and_scale": False}])
def test_a_data_array_means_what_its_file_does(client, netcdf, options):
    blur = [{"gaussian": {"sigma": "2km"}}]
    run(client, blur, {"path": netcdf, "variable": "sst"}, {"path": "file.zarr"})
    with xr.open_dataset(netcdf, **options) as dataset:
        assert plan(blur, dataset.sst)["halo"] == [0, 4, 8]
        run(client, blur, {"array": dataset, "variable": "sst"})
        with pytest.raises(hc.JobError, match=r"Choose one:\n  variable: sst"):
            plan(blur, dataset)
    result = zarr.open("out.zarr", mode="r")
    assert_close((result["sst"] if isinstance(result, zarr.Group) else result)[...].astype("f4"), read("file.zarr"))


@pytest.mark.parametrize("options", [{}, {"chunks": {}}])
def test_a_file_that_is_opened_again_is_the_same_input(client, netcdf, options):
    with xr.open_dataset(netcdf, **options) as dataset:
        run(client, IDENTITY, dataset.sst)
    with xr.open_dataset(netcdf, **options) as dataset:
        assert plan(IDENTITY, dataset.sst)["action"] == "nothing"
        with pytest.raises(hc.JobError, match="its input"):
            plan(IDENTITY, dataset.sst[::-1])


def test_resuming_notices_what_the_sample_does_not_cover(client, values):
    stored = make_zarr("in.zarr", values, (4, 4))

    def description(x):
        return job(convolution(WEIGHTS), x, {"chunks": 4}, block=4)

    interrupt(client, description(da.from_zarr("in.zarr") + 1), 10)
    assert hc.plan(description(da.from_zarr("in.zarr") + 1)).to_dict()["action"] == "resume"
    edited = da.from_zarr("in.zarr") + 1
    edited[1, 5] = 7
    with pytest.raises(hc.JobError, match="its input"):
        hc.plan(description(edited))

    stored[1, 5] = values[1, 5] = 7
    hc.run(description(da.from_zarr("in.zarr") + 1), client)
    assert_close(read("out.zarr"), reference.convolve(values + 1, WEIGHTS))


def test_the_output_never_replaces_what_the_array_reads(client, values):
    make_zarr("in.zarr", values, (8, 8))
    xr.Dataset({"a": (("y", "x"), values)}).to_zarr("cube.zarr")
    os.symlink("in.zarr", "link.zarr")
    later = da.from_delayed(dask.delayed(zarr.load)("in.zarr"), values.shape, values.dtype)
    before = snapshot(".")
    for x, output in [
        (zarr.open("in.zarr"), "in.zarr"),
        (da.from_zarr("in.zarr") * 2, "in.zarr"),
        (da.from_zarr("link.zarr")[::2], "in.zarr"),
        (later, "in.zarr"),
        (xr.open_zarr("cube.zarr").a + 1, "cube.zarr"),
        (xr.open_zarr("cube.zarr", chunks=None).a, "cube.zarr/a"),
    ]:
        with pytest.raises(hc.JobError, match="overlaps the input"):
            run(client, IDENTITY, x, {"path": output, "overwrite": True})
    assert snapshot(".") == before


def test_arrays_that_can_not_be_an_input(client, values, monkeypatch):
    x = da.from_array(values, 8)
    lock = threading.Lock()
    monkeypatch.setattr(limits, "SENT_BYTES", 1 << 20)
    for source, message in [
        (x[x[:, 0] > 0.5], "compute_chunk_sizes"),
        (x.astype(str), "not numbers"),
        (x[:0], "nothing to filter"),
        (x.map_blocks(np.sqrt, dtype="int16"), "it is 8x8 float64, and the array says 8x8 int16"),
        (x.map_blocks(lambda block: block[1:], dtype=float), "it is 7x8"),
        (x.map_blocks(lambda block: lock and block, dtype=float), "can't be sent to workers"),
        (client.persist(x + 1), r"before persist\(\)"),
        (np.zeros((1000, 1000)), "holds over 1.* in memory"),
        ({"array": x, "path": "in.zarr"}, "Give one of the two"),
        ({"array": "in.zarr"}, "takes an array from Python"),
        ({"array": x, "level": 1}, "has no level"),
    ]:
        with pytest.raises(hc.JobError, match=message):
            plan(IDENTITY, source)


def test_a_reduction_that_every_chunk_repeats_is_noted(values):
    x = da.from_array(values, 2)
    assert "Compute reductions first" in notes(x - x.mean())
    assert not notes(x.map_overlap(np.negative, depth=1, boundary="reflect"))


@pytest.mark.parametrize("pure", [False, True])
def test_an_array_that_no_new_process_could_continue_is_noted(pure):
    rows = [da.from_delayed(dask.delayed(np.full, pure=pure)(5, row), (5,), int) for row in range(4)]
    assert ("pure=True" in notes(da.stack(rows))) != pure


def test_a_chunk_that_fails_in_a_run_is_named(client, values):
    def fail_once(block, block_id=None):
        return block[99] if block_id == (0, 1) else block

    with pytest.raises(hc.RunError, match=r"chunk \[0, 1\] of <dask Array> can't be computed \(IndexError"):
        run(client, IDENTITY, da.from_array(values, 8).map_blocks(fail_once, dtype=float))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_part_keeps_no_block_from_chunks_that_were_gone_for_a_while(client, rng, is_sparse):
    x = rng.random((32, 32))
    x[24:, 24:] *= not is_sparse
    make_zarr("in.zarr", x, (8, 8))

    def description():
        return job(convolution([2]), da.from_zarr("in.zarr") + 1, {"chunks": 8}, block=8)

    def hide_chunks(report):
        if report.plan and not os.path.exists("away"):
            os.rename("in.zarr/c", "away")

    with pytest.raises(hc.RunError, match="was there when the run began, and is gone"):
        execute(hc.Job.load(description()), client, "1/2", hide_chunks)
    wait_until_idle(client)
    os.rename("away", "in.zarr/c")
    hc.run(description(), client)
    assert_close(read("out.zarr"), 2 * (x + 1))
