"""DataArrays, Datasets and other arrays that say more than their values."""

import h5py
import netCDF4
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from astropy.nddata import CCDData, NDData

import haloconv as hc
from tests import reference
from tests.helpers import convolution, plan, read, run
from tests.reference import assert_close

WEIGHTS = np.array([[1.0, 2, 4], [3, 0, 7]])


@pytest.mark.parametrize("decoded", [True, False])
@pytest.mark.parametrize(
    ("dtype", "hole", "attributes"),
    [
        ("i2", -9, {"_FillValue": np.int16(-9), "scale_factor": 0.5, "add_offset": 3.0}),
        ("i2", -1, {"_FillValue": np.int16(-1), "_Unsigned": "true", "scale_factor": 0.0025}),
        ("i2", 101, {"valid_range": np.int16([1, 100]), "scale_factor": 0.1}),
        ("f4", -1e9, {"valid_min": np.float32(0)}),
        ("f4", netCDF4.default_fillvals["f4"], {}),
    ],
)
def test_a_data_array_has_the_holes_of_its_file(folder, rng, dtype, hole, attributes, decoded):
    values = rng.integers(1, 101, (8, 9)).astype(dtype)
    values[0, :3] = hole, 100, -25536 if "_Unsigned" in attributes else 1
    with netCDF4.Dataset("in.nc", "w") as file:
        for name, length in zip("yx", values.shape):
            file.createDimension(name, length)
        variable = file.createVariable("v", dtype, ("y", "x"), fill_value=attributes.get("_FillValue"))
        variable[...] = values
        variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})
        expected = reference.convolve(variable[...].astype(float).filled(np.nan), WEIGHTS)
        assert_close(hc.convolve(variable, WEIGHTS), expected, 1e-5)
    assert np.isnan(expected).any()
    with xr.open_dataarray("in.nc", mask_and_scale=decoded) as x:
        for result in (hc.convolve(x, WEIGHTS), hc.convolve(x.chunk(4), WEIGHTS)):
            assert_close(result.values, expected, 1e-5)
            assert not result.attrs


def test_fill_values_in_attributes_are_holes(rng):
    values = rng.random((8, 9))
    values[3, 4] = -999
    expected = np.where(values < 0, np.nan, values)
    x = xr.DataArray(values, dims=("y", "x"), attrs={"_FillValue": -999})
    for array in (x, zarr.create_array({}, data=values, attributes=x.attrs)):
        assert_close(np.asarray(hc.convolve(array, WEIGHTS)), reference.convolve(expected, WEIGHTS))
    assert_close(hc.apply(np.ones((8, 9)), {"compute": "x * flat"}, extra_inputs={"flat": x}), expected)


def test_a_valid_range_that_arithmetic_may_have_made_untrue_is_not_applied():
    x = xr.DataArray([20.0, 21], dims="x", attrs={"valid_range": [200, 330]})
    with pytest.warns(UserWarning, match="range is not applied"):
        assert hc.convolve(x, [1]).values.tolist() == [20, 21]


@pytest.mark.parametrize("kind", [CCDData, NDData])
def test_astropy_s_masks_are_holes(rng, kind):
    values = rng.integers(0, 99, (8, 9), np.uint16)
    mask = rng.random((8, 9)) < 0.05
    expected = reference.convolve(np.where(mask, np.nan, values), WEIGHTS)
    assert_close(hc.convolve(kind(values, mask=mask, unit="adu"), WEIGHTS), expected)


def test_dates_and_levels_are_not_blurred(rng):
    dates = xr.date_range("2000", periods=3, calendar="noleap", use_cftime=True)
    x = xr.DataArray(rng.random((3, 4, 9, 9)), {"when": dates}, ("when", "level", "lat", "lon"))
    expected = hc.gaussian_filter(x.values, [0, 0, 1, 1])
    with pytest.warns(UserWarning, match=r"axes: \[level, lat, lon\]") as caught:
        assert_close(hc.gaussian_filter(x, 1).values, expected)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_dataset_gives_a_dataset(rng):
    variables = {
        "a": (("time", "y", "x"), rng.random((4, 8, 9)), {"units": "K"}),
        "b": (("x", "y"), rng.random((9, 8))),
        "mean": ("time", rng.random(4)),
        "x_bounds": (("x", "two"), rng.random((9, 2))),
        "name": (("y", "x"), np.full((8, 9), "text")),
        "crs": 0,
    }
    dataset = xr.Dataset(variables, {"x": ("x", np.arange(9), {"bounds": "x_bounds"})}, {"title": "sea"})
    blurred = {name: hc.gaussian_filter(dataset[name], 1) for name in "ab"}
    xr.testing.assert_identical(hc.gaussian_filter(dataset, 1), dataset.assign(blurred))
    smoothed = {name: hc.gaussian_filter(dataset[name], {"time": 1}) for name in ("a", "mean")}
    xr.testing.assert_identical(hc.gaussian_filter(dataset, {"time": 1}), dataset.assign(smoothed))
    assert hc.gaussian_filter(dataset.chunk(), 1).a.chunks

    with pytest.warns(UserWarning, match="zonal lacks some"):
        result = hc.gaussian_filter(dataset.assign(zonal=dataset.a.mean("x")), {"y": 1, "x": 1})
    xr.testing.assert_equal(result.zonal, dataset.a.mean("x"))
    with pytest.raises(hc.JobError, match='variable a: .*no axis "z"'):
        hc.gaussian_filter(dataset, {"z": 1})


def test_named_weights_are_matched_by_name(rng):
    x = xr.DataArray(rng.random((8, 9, 3)), dims=("y", "x", "z"))
    weights = xr.DataArray(WEIGHTS.T, dims=("x", "y"))
    expected = reference.convolve(x.values, WEIGHTS, axes=(0, 1))
    for options in ({}, {"axes": ["y", "x"]}, {"axes": ["x", "y"]}):
        assert_close(hc.convolve(x, weights, **options).values, expected)
    assert_close(hc.convolve(x, weights.expand_dims("band")).values, expected)
    assert_close(hc.convolve(x, xr.DataArray(WEIGHTS)).values, reference.convolve(x.values, WEIGHTS))
    with pytest.raises(hc.JobError, match="only some of those"):
        hc.convolve(x, weights.rename(x="dx", y="x"))


def test_a_job_matches_named_weights_too(client, folder, rng):
    x = xr.DataArray(rng.random((8, 9)), dims=("y", "x"), name="v")
    x.to_netcdf("in.nc")
    weights = xr.DataArray(WEIGHTS.T, dims=("x", "y"), name="w")
    weights.to_netcdf("w.nc")
    run(client, convolution("w.nc"), "in.nc")
    assert_close(read("out.zarr"), reference.convolve(x.values, WEIGHTS))
    for same in (weights, {"values": WEIGHTS.T, "dims": ["x", "y"]}, WEIGHTS):
        assert run(client, convolution(same), "in.nc")["state"] == "already finished"


def test_weights_whose_customary_names_are_in_another_order_are_refused(folder):
    xr.DataArray(np.ones((8, 9)), dims=("x", "y"), name="v").to_netcdf("in.nc")
    tifffile.imwrite("w.tif", np.ones((3, 5)))
    with pytest.raises(hc.JobError, match=r"dims: \[y, x\]"):
        plan(convolution("w.tif"), "in.nc")
    assert plan(convolution("w.tif", axes=["x", "y"]), "in.nc")["halo"] == [1, 2]
    assert plan(convolution({"path": "w.tif", "dims": ["y", "x"]}), "in.nc")["halo"] == [2, 1]


def test_what_is_no_array_is_named(folder):
    group = zarr.open_group({})
    group.create_array("raw", shape=(4,), dtype="f4")
    with h5py.File("in.h5", "w") as file:
        file["raw"] = np.ones(4)
        for x, message in [
            ("in.h5", "is a path"),
            (folder, "is a path"),
            (group, r"x\['raw'\]"),
            (file, r"x\['raw'\]"),
        ]:
            with pytest.raises(hc.JobError, match=message):
                hc.gaussian_filter(x, 1)
