"""Further arrays that a job's steps read beside its input."""

import numpy as np
import pytest
import tifffile
import xarray as xr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests.helpers import cli, interrupt, job, make_zarr, read, save, snapshot
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def x(rng):
    make_zarr("in.zarr", values := rng.random((3, 6, 40, 40)), (1, 3, 8, 8), dimension_names=list("czyx"))
    return values


def dividing(flat, *arguments, **keywords):
    return job([{"compute": "x / flat"}], *arguments, **keywords) | {"extra_inputs": {"flat": flat}}


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_it_is_matched_by_axis_names_and_follows_select(client, device, x, rng, halos):
    make_zarr("flat.zarr", flat := rng.random((40, 3, 40)) + 1, (7, 1, 9), dimension_names=list("xcy"))
    source = {"path": "in.zarr", "select": {"c": [2, 0], "y": "5:33"}}
    description = dividing("flat.zarr", source, halos=halos, block=16, device=device)
    hc.run(description, client)
    assert_close(read("out.zarr"), (x / flat.transpose(1, 2, 0)[:, None])[[2, 0], :, 5:33])
    assert verify_job(hc.Job.load(description), None).ok


def test_a_tiff_with_its_own_keys_and_a_preview(client, x, rng):
    flat = rng.integers(0, 9, (40, 40), np.uint16)
    tifffile.imwrite("flat.tif", flat)
    description = dividing({"path": "flat.tif", "nodata": 0})
    hc.run(description, client)
    expected = x / np.where(flat, flat, np.nan)
    assert_close(read("out.zarr"), expected)
    assert_close(hc.preview(description, {"c": 1, "z": 2}).after.squeeze(), expected[1, 2])


def test_absent_chunks_of_the_input_alone_are_not_skipped(client, rng):
    make_zarr("in.zarr", np.zeros((32, 32)), (8, 8))
    make_zarr("dark.zarr", dark := rng.random((32, 32)), (8, 8))
    hc.run(job([{"compute": "x - dark"}], block=8) | {"extra_inputs": {"dark": "dark.zarr"}}, client)
    assert_close(read("out.zarr"), -dark)


def test_a_changed_extra_input_is_not_mixed_in(client, x, rng):
    flat = make_zarr("flat.zarr", rng.random((40, 40)) + 1, (8, 8))
    interrupt(client, dividing("flat.zarr", block=8))
    flat[...] = 5
    with pytest.raises(hc.JobError, match="changed"):
        hc.run(dividing("flat.zarr"), client)


def test_it_is_protected_from_the_output(x):
    make_zarr("out.zarr", np.ones((40, 40)))
    before = snapshot("out.zarr")
    result = cli("run", save(dividing("out.zarr", output={"overwrite": True})), status=2)
    assert "overlaps" in result.stderr
    assert snapshot("out.zarr") == before


@pytest.mark.parametrize(
    ("shape", "names", "message"),
    [((40, 41), None, "41"), ((40, 40), ["y", "row"], "row"), ((2, 3, 6, 40, 40), None, "axes")],
)
def test_a_mismatch_is_named(x, shape, names, message):
    make_zarr("flat.zarr", np.ones(shape), dimension_names=names)
    with pytest.raises(hc.JobError, match=f"extra_inputs.flat: .*{message}"):
        hc.plan(dividing("flat.zarr"))


def test_a_missing_or_unread_one_is_named(x):
    with pytest.raises(hc.JobError, match="extra_inputs.flat.*absent.tif"):
        hc.plan(dividing("absent.tif"))
    with pytest.raises(hc.JobError, match="extra_inputs.flat: no step reads it"):
        hc.plan(dividing("in.zarr") | {"steps": [{"compute": "2 * x"}]})


def test_xarray_objects_are_matched_by_name_and_their_coordinates_compared(rng):
    coordinates = {"lat": np.arange(5.0), "lon": np.arange(5.0)}
    x = xr.DataArray(rng.random((5, 5)), coordinates, ["lat", "lon"])
    weight = xr.DataArray(rng.random((5, 5)), coordinates, ["lon", "lat"])
    assert_close(hc.apply(x, {"compute": "x * w"}, extra_inputs={"w": weight}), x * weight)
    with pytest.raises(hc.JobError, match="lat"):
        hc.apply(x, {"compute": "x * w"}, extra_inputs={"w": weight.isel(lat=slice(None, None, -1))})
