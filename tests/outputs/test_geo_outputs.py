"""GDAL, netCDF4, xarray and pyproj find the values, holes, colours and places in our GeoTIFF and CF outputs."""

import netCDF4
import numpy as np
import pyproj
import pytest
import rasterio
import tifffile
import xarray as xr

import haloconv as hc
from tests.helpers import plan, run, write
from tests.inputs.test_tiff import TRANSFORM, geotiff

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:Consolidated metadata")]
ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lon_p=0 +o_lat_p=39.25 +lon_0=18 +R=6371229"
DEGREES = rasterio.Affine(0.5, 0, 3, 0, -0.25, 20)


def colours_of(file):
    return [colour.name for colour in file.colorinterp]


def test_a_masked_picture_keeps_its_holes_and_colours(client, rng):
    values = rng.integers(0, 255, (3, 20, 30), np.uint8)
    mask = rng.random((20, 30)) > 0.2
    write(client, [], geotiff(values, mask, photometric="RGB"), "out.tif", dtype="uint8", compressor="deflate")
    with rasterio.open("out.tif") as file:
        assert (colours_of(file), file.compression.name) == (["red", "green", "blue"], "deflate")
        np.testing.assert_array_equal(file.read_masks() > 0, [mask] * 3)
        np.testing.assert_array_equal(file.read()[:, mask], values[:, mask])
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.photometric.name == "RGB"


@pytest.mark.filterwarnings("ignore:The dataset's nodata attribute is shadowing")
def test_transparent_pixels_stay_transparent_and_the_others_opaque(client, rng):
    values = rng.integers(0, 256, (4, 20, 30), np.uint8)
    values[3] = np.where(rng.random((20, 30)) > 0.2, 255, 0)
    source = geotiff(values, photometric="RGB", alpha="YES")
    write(client, [{"gaussian": {"sigma": 1, "nan": "preserve"}}], source, "out.tif", dtype="uint8")
    with rasterio.open("out.tif") as file:
        assert colours_of(file) == ["red", "green", "blue", "alpha"]
        np.testing.assert_array_equal(file.read(4), values[3])
        np.testing.assert_array_equal(file.read_masks(), [values[3]] * 4)


def test_colours_follow_the_bands_and_alpha_needs_the_inputs_values(client, rng):
    source = geotiff(np.full((4, 5, 6), 255, np.uint8), photometric="RGB", alpha="YES")
    write(client, [{"compute": "x / 255"}], {"path": source, "select": {"c": [2, 0, 3]}}, "out.tif", dtype="uint8")
    with rasterio.open("out.tif") as file:
        assert colours_of(file) == ["blue", "red", "undefined"]


@pytest.mark.parametrize("palette", ["indices", "colours"])
def test_a_palette(client, rng, palette):
    table = {index: (*rng.integers(0, 256, 3).tolist(), 255) for index in range(256)}
    with rasterio.open(geotiff(rng.integers(0, 9, (1, 5, 6), np.uint8), photometric="palette"), "r+") as file:
        file.write_colormap(1, table)
    write(client, [], {"path": "in.tif", "palette": palette}, "out.tif", dtype="uint8")
    with rasterio.open("out.tif") as file:
        assert file.colormap(1) == table if palette == "indices" else colours_of(file) == ["red", "green", "blue"]


@pytest.mark.parametrize(
    ("path", "dtype", "options"),
    [
        ("out.tif", "int16", {"compressor": "zstd"}),
        ("out.tif", "float64", {}),
        ("out.nc", "uint8", {"compressor": "deflate"}),
        ("out.nc", "float32", {}),
        ("out.zarr", "uint16", {"format": "xarray", "zarr_format": 2, "compressor": "gzip"}),
        ("out.zarr", "int32", {"format": "xarray"}),
    ],
)
def test_the_fields_libraries_find_our_values_and_holes(client, rng, path, dtype, options):
    values = rng.integers(0, 200, (1, 20, 30)).astype(np.float32)
    values[rng.random(values.shape) < 0.1] = np.nan
    source = geotiff(values, nodata=np.nan, settings={"descriptions": ("height",), "units": ("m",)})
    run(client, [], source, {"path": path, "dtype": dtype, **options})
    if path != "out.zarr" or "zarr_format" in options:
        with rasterio.open(path) as file:
            assert (file.crs.to_epsg(), file.transform, file.units) == (32633, TRANSFORM, ("m",))
            np.testing.assert_array_equal(file.read(masked=True).astype(float).filled(np.nan), values)
            assert path != "out.tif" or file.descriptions == ("height",)
    if path != "out.tif":
        with xr.open_dataset(path) as dataset:
            np.testing.assert_array_equal(dataset.height, values[0])
            assert (dataset.x[0], dataset.y[0], dataset.Conventions[:3]) == (500015, 3999995, "CF-")
            assert dataset[dataset.height.grid_mapping].grid_mapping_name == "transverse_mercator"


@pytest.mark.parametrize("container", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_nan_as_xarray_declares_it_becomes_an_integers_fill_value(client, container):
    xr.Dataset({"v": (("y", "x"), [[1, np.nan, 3]])}).to_netcdf("in.nc", format=container)
    run(client, [], "in.nc", {"path": "out.nc", "dtype": "int16"})
    with netCDF4.Dataset("out.nc") as file:
        assert file["v"][...].tolist() == [[1, None, 3]]


def on_the_globe(crs, x, y):
    return pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(x, y)


@pytest.mark.parametrize(
    ("crs", "transform", "name", "standard_name"),
    [
        ("EPSG:4326", DEGREES, "latitude_longitude", "longitude"),
        ("EPSG:3857", TRANSFORM, "mercator", "projection_x_coordinate"),
        ("EPSG:2263", TRANSFORM, "lambert_conformal_conic", "projection_x_coordinate"),
        (ROTATED_POLE, DEGREES, "rotated_latitude_longitude", "grid_longitude"),
    ],
)
def test_cf_s_own_attributes_place_a_netcdf_output(client, crs, transform, name, standard_name):
    run(client, [], geotiff(np.ones((1, 4, 5)), crs=crs, transform=transform), {"path": "out.nc"})
    expected = on_the_globe(crs, *rasterio.transform.xy(transform, 0, 0))
    with netCDF4.Dataset("out.nc") as file:
        mapping = file[file["data"].grid_mapping].__dict__
        assert (mapping["grid_mapping_name"], file["x"].standard_name) == (name, standard_name)
        factor, *_ = file["x"].units.split()
        metres = float(factor) if " " in file["x"].units else 1
        stated = {key: value for key, value in mapping.items() if key not in ("crs_wkt", "spatial_ref")}
        stated |= {key: stated[key] * metres for key in ("false_easting", "false_northing") if key in stated}
        found = on_the_globe(pyproj.CRS.from_cf(stated), file["x"][0] * metres, file["y"][0] * metres)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    run(client, [], "out.nc", {"path": "back.tif"})
    for path in ("out.nc", "back.tif"):
        with rasterio.open(path) as file:
            np.testing.assert_allclose(on_the_globe(file.crs.to_wkt(), *file.xy(0, 0)), expected, atol=1e-6)


SPHERE = {"earth_radius": 6371229.0}
GRID_MAPPINGS = {
    "rotated_latitude_longitude": (
        {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0},
        ("degrees", 2.0),
        (ROTATED_POLE, 1),
    ),
    "lambert_conformal_conic": (
        {
            "standard_parallel": [30.0, 60.0],
            "longitude_of_central_meridian": 10.0,
            "latitude_of_projection_origin": 45.0,
            "false_easting": 400.0,
        },
        ("km", 12.0),
        ("+proj=lcc +lat_1=30 +lat_2=60 +lon_0=10 +lat_0=45 +x_0=400000 +R=6371229", 1000),
    ),
    "geostationary": (
        {"perspective_point_height": 35786023.0, "longitude_of_projection_origin": -75.0, "sweep_angle_axis": "x"},
        ("rad", 0.01),
        ("+proj=geos +h=35786023 +lon_0=-75 +sweep=x +R=6371229", 35786023),
    ),
}
"""By name: the parameters, the coordinates' unit and step, and the same map in PROJ's words with its units in one."""


def projected(name, parameters, unit, step):
    axes = {axis: (axis, step * np.arange(1, 5), {"units": unit, "axis": axis.upper()}) for axis in "yx"}
    variables = {"v": (("y", "x"), np.ones((4, 4)), {"grid_mapping": "map"})}
    xr.Dataset(variables | {"map": ((), 0, {"grid_mapping_name": name, **parameters})}, axes).to_netcdf("in.nc")
    return "in.nc"


@pytest.mark.parametrize("name", GRID_MAPPINGS)
def test_a_grid_mapping_without_wkt_gives_a_geotiff_its_crs(client, name):
    parameters, (unit, step), (crs, factor) = GRID_MAPPINGS[name]
    run(client, [], projected(name, parameters | SPHERE, unit, step), {"path": "out.tif"})
    with rasterio.open("out.tif") as file:
        found = on_the_globe(file.crs.to_wkt(), *file.xy(1, 2))
    np.testing.assert_allclose(found, on_the_globe(crs, 3 * step * factor, 2 * step * factor), atol=1e-6)


def test_a_grid_mapping_that_gives_no_crs_is_refused():
    with pytest.raises(hc.JobError, match='grid mapping "homemade" gives no CRS'):
        plan([], projected("homemade", {}, "m", 1), {"path": "out.tif"})


@pytest.mark.parametrize(
    ("container", "path"), [("NETCDF3_CLASSIC", "out.nc"), ("NETCDF4", "out.nc"), ("NETCDF4", "out.zarr")]
)
def test_references_lead_somewhere_and_time_stays_unlimited(client, rng, container, path):
    dimensions = ("time", "lev", "lat", "lon")
    references = {"cell_measures": "area: area volume: absent", "ancillary_variables": "error"}
    xr.Dataset(
        {
            "v": (dimensions, rng.random((3, 2, 4, 5)), references),
            "error": (dimensions, np.ones((3, 2, 4, 5))),
            "area": (dimensions[2:], area := rng.random((4, 5))),
            "seasons": (("time", "two"), np.ones((3, 2))),
            "top": ((), 100.0),
        },
        {
            "time": ("time", [0.0, 1, 2], {"units": "days since 2000-01-01", "climatology": "seasons"}),
            "lev": ("lev", [0.1, 0.9], {"formula_terms": "sigma: lev ptop: top"}),
            "lat": ("lat", np.arange(4, dtype="f4"), {"valid_range": np.float32([-90, 90])}),
        },
    ).to_netcdf("in.nc", format=container, unlimited_dims=["time"])
    source = {"path": "in.nc", "variable": "v", "select": {"lon": "1:"}}
    output = {"path": path} | ({"format": "xarray"} if path == "out.zarr" else {})
    assert "formula_terms of lev" in " ".join(plan([], source, output)["warnings"])
    run(client, [], source, output)
    with xr.open_dataset(path, decode_times=False) as after:
        assert (after.v.attrs, after.lev.attrs) == ({"cell_measures": "area: area"}, {})
        assert after[after.time.climatology].shape == (3, 2)
        np.testing.assert_array_equal(after.area, area[:, 1:])
        if path == "out.nc":
            assert (after.encoding["unlimited_dims"], after.lat.valid_range.dtype) == ({"time"}, "f4")


def test_cell_areas_may_be_results_or_lie_in_another_file(client):
    attributes = {"cell_measures": "area: area volume: volcello"}
    variables = {"v": (("time", "x"), np.ones((2, 3)), attributes), "area": ("x", np.ones(3))}
    xr.Dataset(variables, attrs={"external_variables": "volcello"}).to_netcdf("in.nc", unlimited_dims=["time"])
    run(client, [], {"path": "in.nc", "variable": ["v", "area"]}, {"path": "out.nc"})
    with netCDF4.Dataset("out.nc") as file:
        assert (set(file.variables), file["v"].cell_measures) == ({"v", "area"}, attributes["cell_measures"])
        assert (file.dimensions["time"].isunlimited(), file["v"].shape) == (True, (2, 3))
