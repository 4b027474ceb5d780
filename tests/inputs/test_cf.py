"""The CF conventions, which mean the same in netCDF, in Zarr and in a DataArray."""

import os

import h5py
import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr

import haloconv as hc
from haloconv.inputs.selection.regridding import follow_selection
from tests import reference
from tests.helpers import IDENTITY, convolution, make_zarr, plan, read, run
from tests.inputs.reading import WEIGHTS, assert_filters, axes, meant, notes, opened
from tests.reference import assert_close

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type"),
]
BLUR = [{"gaussian": {"sigma": 1}}]
CONTAINERS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4", "zarr2", "zarr3"]


def saved(dataset, container, **options):
    if container.startswith("zarr"):
        dataset.to_zarr("in.zarr", zarr_format=int(container[-1]), mode="w", **options)
        return "in.zarr"
    dataset.to_netcdf("in.nc", format=container, engine="netcdf4", **options)
    return "in.nc"


def netcdf(values, container="NETCDF4", fill=None, **attributes):
    """The values as they are, with no attribute that xarray would add."""
    with netCDF4.Dataset("in.nc", "w", format=container) as file:
        for name, length in zip("yx", values.shape):
            file.createDimension(name, length)
        variable = file.createVariable("v", values.dtype, ("y", "x"), fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable[...] = values
        variable.setncatts(attributes)
    return "in.nc"


def as_netcdf4_reads_it():
    with netCDF4.Dataset("in.nc") as file:
        return file["v"][...].astype(float).filled(np.nan)


@pytest.mark.parametrize("container", CONTAINERS)
def test_unsigned_values(client, rng, container):
    values = rng.integers(0, 65535, (20, 30), np.uint16)
    values[3, 4], values[9, 9] = 40000, 65535
    attributes = {"_Unsigned": "true", "scale_factor": 0.0025, "add_offset": 190.0, "_FillValue": np.int16(-1)}
    raw = xr.DataArray(values.view(np.int16), dims=("y", "x"), attrs=attributes)
    path = saved(raw.to_dataset(name="v"), container)
    expected = np.where(values == 65535, np.nan, values * 0.0025 + 190)
    assert meant(path)[3, 4] == 290
    run(client, convolution(WEIGHTS), path)
    result = xr.open_zarr("out.zarr").v.values if "zarr" in container else read("out.zarr")
    assert_close(result, reference.convolve(expected, WEIGHTS))


@pytest.mark.parametrize("container", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "hole", "attributes"),
    [
        ("f4", netCDF4.default_fillvals["f4"], {}),
        ("f8", netCDF4.default_fillvals["f8"], {}),
        ("i2", -32767, {"scale_factor": 0.5}),
        ("f4", -1e9, {"valid_range": np.float32([0.1, 100])}),
        ("f4", 1e9, {"valid_max": np.float32(100)}),
        ("i2", 3000, {"valid_range": np.int16([0, 100]), "scale_factor": 0.1, "add_offset": 5.0}),
        ("i2", -5, {"valid_min": np.int16(0)}),
        ("i2", -8, {"missing_value": np.int16([-9, -8])}),
    ],
)
def test_holes_are_those_of_netcdf4(rng, container, dtype, hole, attributes):
    values = rng.integers(1, 101, (6, 7)).astype(dtype)
    values[2, 3] = hole
    path = netcdf(values, container, **attributes)
    expected = as_netcdf4_reads_it()
    assert np.isnan(expected).sum() == 1
    np.testing.assert_allclose(meant(path), expected)
    assert np.isfinite(meant({"path": path, "nodata": "none"})).all()


def test_workers_apply_a_valid_range(client, rng):
    values = rng.uniform(-1, 100, (20, 30)).astype(np.float32)
    assert_filters(client, netcdf(values, valid_range=np.float32([0, 99])), as_netcdf4_reads_it())
    assert "valid_range" not in zarr.open_array("out.zarr").attrs


def test_a_valid_range_in_unpacked_values():
    path = netcdf(np.int16([[0, 500, 1000, 1001]]), valid_range=[250.0, 260.0], scale_factor=0.01, add_offset=250.0)
    np.testing.assert_allclose(meant(path), [[250, 255, 260, np.nan]])


def test_a_valid_range_that_rules_out_most_values_is_reported():
    assert "input.nodata: none" in notes(netcdf(np.float32([[5, 6, 7, 0.5]]), valid_range=np.float32([0, 1])))


def test_a_zarr_fill_value_of_zero_is_reported(client):
    group = zarr.open_group("in.zarr", zarr_format=2)
    array = group.create_array("v", data=np.arange(6.0).reshape(2, 3), attributes={"_ARRAY_DIMENSIONS": ["y", "x"]})
    np.testing.assert_array_equal(meant("in.zarr"), xr.open_zarr("in.zarr", consolidated=False).v)
    assert "input.nodata: none" in " ".join(plan(IDENTITY)["warnings"])
    kept = {"path": "in.zarr", "nodata": "none"}
    assert not notes(kept)
    run(client, IDENTITY, kept)
    np.testing.assert_array_equal(xr.open_zarr("out.zarr").v, array[...])


@pytest.mark.parametrize("container", CONTAINERS)
def test_packed_coordinates_give_the_voxel_size(container):
    x = ("x", np.arange(30) * 2.0, {"units": "km"})
    dataset = xr.Dataset({"v": (("y", "x"), np.ones((4, 30)))}, {"x": x})
    path = saved(dataset, container, encoding={"x": {"dtype": "int16", "scale_factor": 0.1, "_FillValue": -1}})
    assert plan([{"gaussian": {"sigma": {"x": "4km"}}}], path)["halo"] == [0, 8]


NOT_SPACE = {
    "valid_time": ("valid_time", np.arange(3), {"units": "seconds since 1970-01-01"}),
    "when": xr.date_range("2000", periods=3, calendar="360_day", use_cftime=True),
    "lead": np.arange(3) * np.timedelta64(6, "h"),
    "k": ("k", [400.0, 500, 600], {"units": "nm", "standard_name": "radiation_wavelength"}),
    "sensor": ["a", "bb", "ccc"],
    "member": None,
    "month": None,
    "wavelength": None,
}


@pytest.mark.parametrize("name", NOT_SPACE)
def test_axes_that_are_not_space(rng, name):
    coordinates = {} if NOT_SPACE[name] is None else {name: NOT_SPACE[name]}
    x = xr.DataArray(rng.random((3, 9, 9)), coordinates, (name, "y", "x"), "v")
    for container in ("NETCDF3_CLASSIC", "NETCDF4", "zarr3"):
        planned = plan(BLUR, saved(x.to_dataset(), container))
        assert planned["halo"] == [0, 4, 4], container
        assert not any("space" in warning for warning in planned["warnings"])


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", ["level", "depth"])
def test_levels_beside_a_map_are_kept_apart_with_a_warning(container, name):
    coordinates = {"lat": np.arange(9.0), "lon": np.arange(9.0) * 2}
    path = saved(xr.Dataset({"v": ((name, "lat", "lon"), np.ones((5, 9, 9)))}, coordinates), container)
    planned = plan([{"gaussian": {"sigma": "2deg"}}], path)
    assert planned["halo"] == [0, 8, 4]
    assert f"axes: [{name}, lat, lon]" in " ".join(planned["warnings"])
    assert plan([{"gaussian": {"sigma": 1, "axes": [name, "lat", "lon"]}}], path)["halo"] == [4, 4, 4]
    assert plan(BLUR, {"path": path, "axes": "zyx"})["halo"] == [4, 4, 4]


def test_ilastik_s_axis_tags():
    tags = '{"axes": [{"key": "t"}, {"key": "y"}, {"key": "x"}, {"key": "c"}]}'
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("exported_data", data=np.ones((3, 9, 9, 2))).attrs["axistags"] = tags
    make_zarr("in.zarr", np.ones((3, 9, 9, 2)), attributes={"axistags": tags})
    assert plan(BLUR, "in.h5")["halo"] == plan(BLUR)["halo"] == [0, 4, 4, 0]


@pytest.mark.parametrize("mode", ["r", "a"])
def test_an_hdf5_file_that_this_process_has_open(client, rng, mode):
    values = rng.random((20, 30))
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("v", data=values, chunks=(8, 8))
    with h5py.File("in.h5", mode) as file:
        if mode == "a":
            file["v"][...] = values = values + 1
        assert_filters(client, "in.h5", values)


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_description_is_the_same_in_every_container(container):
    dataset = xr.Dataset(
        {
            "v": (("time", "y", "x"), np.ones((2, 3, 4)), {"grid_mapping": "crs", "units": "K"}),
            "time_bounds": (("time", "two"), [[0.0, 1], [1, 2]]),
            "crs": ((), 0, {"crs_wkt": rasterio.CRS.from_epsg(32633).to_wkt()}),
        },
        {
            "time": ("time", [0.5, 1.5], {"units": "days since 2000-01-01", "bounds": "time_bounds"}),
            "y": 5000 - 30.0 * np.arange(3),
            "x": 100 + 10.0 * np.arange(4),
            "label": ("time", ["first", "second"]),
        },
        {"history": "made"},
    )
    path = saved(dataset, container)
    assert axes(path) == ["time time 1 days", "y space 30 m", "x space 10 m"]
    description = follow_selection(opened({"path": path, "select": {"x": "1:", "time": 1}}).images[0]).description
    assert (description.name, description.file_attributes["history"]) == ("v", "made")
    assert description.georeference.transform == (10, 0, 105, 0, -30, 5015)
    assert {coordinate.name: coordinate.read().tolist() for coordinate in description.coordinates} == {
        "time": [1.5],
        "time_bounds": [[1, 2]],
        "label": ["second"],
        "y": [5000, 4970, 4940],
        "x": [110, 120, 130],
        "crs": 0,
    }


def test_a_variable_in_a_group_finds_the_coordinates_above_it():
    with netCDF4.Dataset("in.nc", "w") as file:
        for name in ("lat", "lon"):
            file.createDimension(name, 9)
            file.createVariable(name, "f4", (name,))[:] = 40 + np.arange(9) / 4
        file.createGroup("model").createVariable("v", "f4", ("lat", "lon"))[:] = 1
    assert axes("in.nc") == ["lat space 0.25 degree", "lon space 0.25 degree"]


def test_netcdf3_with_records(client, rng):
    values = rng.random((3, 20, 30)).astype(np.float32)
    dataset = xr.Dataset({name: (("time", "y", "x"), values * k) for k, name in enumerate("ab", 1)})
    dataset.to_netcdf("in.nc", engine="scipy", unlimited_dims=["time"])
    source = {"path": "in.nc", "variable": "b"}
    assert_filters(client, source, 2 * values)
    os.truncate("in.nc", os.path.getsize("in.nc") - 8)
    with pytest.raises(hc.JobError, match="cut short"):
        plan(IDENTITY, source)


@pytest.mark.parametrize(("name", "variable"), [("MODIS_ARRAY", None), ("PLANET_SCOPE_3D", "green")])
def test_real_netcdf_files(data, name, variable):
    source = {"path": str(data / f"geo/{name}.nc"), "variable": variable}
    with xr.open_dataset(source["path"]) as dataset:
        expected = dataset[variable or "__xarray_dataarray_variable__"].load()
    np.testing.assert_array_equal(meant(source), expected)
    a, _, c, _, e, f = opened(source).images[0].description.georeference.transform
    np.testing.assert_allclose([c + a / 2, f + e / 2], [expected.x[0], expected.y[0]])


def test_spectra_are_filtered_along_their_only_other_axis():
    make_zarr("in.zarr", np.ones((5, 30)), dimension_names=["time", "wavelength"])
    assert plan(BLUR)["halo"] == [0, 4]
