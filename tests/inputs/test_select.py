"""`select` by coordinates and dates, and what a selection leaves true."""

import datetime

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from astropy.io import fits
from astropy.wcs import WCS

import haloconv as hc
from haloconv.inputs.selection.regridding import follow_selection
from tests.helpers import convolution, make_zarr, run
from tests.inputs.reading import WEIGHTS, notes, opened
from tests.reference import assert_close

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type"),
]


def picked(path, axis, selection):
    return list(*opened({"path": path, "select": {axis: selection}}).images[0].selected.values())


def followed(path, **select):
    return follow_selection(opened({"path": path, "select": select}).images[0])


def weather(calendar="standard"):
    coordinates = {
        "time": xr.date_range("2019-12-30", periods=140, freq="6h", calendar=calendar),
        "level": ("level", [1000, 850, 500], {"units": "hPa"}),
        "lat": np.float32(50.3 - np.arange(6) / 10),
        "lon": np.arange(0, 360, 45.0),
    }
    values = np.random.default_rng(0).random((140, 3, 6, 8), np.float32)
    x = xr.DataArray(values, coordinates, tuple(coordinates), "v")
    x.to_netcdf("in.nc", encoding={"time": {"units": "days since 2019-01-01", "dtype": "float32"}})
    return x


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_dates_select_what_xarray_selects(calendar):
    x = weather(calendar)
    numbers = xr.DataArray(np.arange(140), {"time": x.time})
    for selection, key in [
        ("2020-01", "2020-01"),
        (datetime.date(2020, 1, 5), "2020-01-05"),
        ("2020-01-05T06:00", "2020-01-05T06:00"),
        ("2020-01-05T07:00+01:00", "2020-01-05T06:00"),
        ("2019-12-30T12..2020-01-02", slice("2019-12-30T12", "2020-01-02")),
        ("2020-01-02:2020-01-04", slice("2020-01-02", "2020-01-04")),
        (slice("2020-02", None), slice("2020-02", None)),
        ("..2019", slice(None, "2019")),
    ]:
        assert picked("in.nc", "time", selection) == np.ravel(numbers.sel(time=key)).tolist(), selection


@pytest.mark.parametrize(
    ("axis", "selection", "expected"),
    [
        ("level", "500hPa", [2]),
        ("level", ["85000 Pa", 0], [1, 0]),
        ("level", "500..850", [1, 2]),
        ("lat", "49.9deg..50.2deg", [1, 2, 3, 4]),
        ("lat", "50.2deg:49.9deg", [1, 2, 3, 4]),
        ("lat", slice(50.1, None), [0, 1, 2]),
        ("lat", 50.12, [2]),
        ("lon", "-50..50deg", [7, 0, 1]),
        ("lon", "-90deg", [6]),
    ],
)
def test_coordinates(axis, selection, expected):
    weather()
    assert picked("in.nc", axis, selection) == expected


@pytest.mark.parametrize(
    ("axis", "selection", "message"),
    [
        ("level", 500, "Whole numbers are indices"),
        ("level", "600hPa", "has 1000, 850, 500 hPa"),
        ("level", "5km", "are in hPa"),
        ("level", "2020-01-01", "is a date"),
        ("level", [], "the list is empty"),
        ("lat", "10deg..20deg", "nothing lies at"),
        ("time", "2021-01", "140 entries from 2019-12-30 to 2020-02-02T18"),
        ("time", "2020-02-30", "gregorian calendar"),
        ("time", "2020-02..2020-01", "earlier date first"),
        ("time", "1/5/2020", "is not a date"),
    ],
)
def test_what_can_t_be_selected(axis, selection, message):
    weather()
    with pytest.raises(hc.JobError, match=f"input.select.{axis}: .*{message}"):
        picked("in.nc", axis, selection)


def test_a_job_on_a_selection_equals_xarray_s(client):
    x = weather()
    x.to_dataset().to_zarr("in.zarr")
    select = {"time": "2020-01-31", "level": "850hPa", "lat": "49.95deg..50.25deg"}
    run(client, convolution(WEIGHTS), {"path": "in.zarr", "select": select})
    expected = hc.convolve(x, WEIGHTS).sel(time="2020-01-31", level=[850], lat=slice(50.25, 49.95))
    found = xr.open_zarr("out.zarr").v
    assert_close(found.values, expected.values)
    xr.testing.assert_equal(found.copy(data=expected.values), expected)


def test_positions_from_a_transform_a_header_or_a_voxel_size():
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -10, 4e6)}
    with rasterio.open("map.tif", "w", "GTiff", 40, 30, 1, dtype="uint8", **place) as target:
        row, column = target.index(500_100, 3_999_875)
    assert (picked("map.tif", "y", "3999.875km"), picked("map.tif", "x", "500100m")) == ([row], [column])

    cards = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CD1_1": -0.1, "CD2_2": 0.1}
    cards |= {"CTYPE3": "VRAD", "CUNIT3": "km/s", "CRVAL3": 10.0, "CRPIX3": 3.0, "CDELT3": -2.0}
    fits.writeto("in.fits", np.ones((9, 4, 4)), fits.Header(cards))
    assert picked("in.fits", "vrad", "4km/s..10km/s") == [2, 3, 4, 5]
    with pytest.raises(hc.JobError, match="Select by index"):
        picked("in.fits", "x", "0deg..1deg")

    tifffile.imwrite("in.tif", np.ones((9, 5, 5), "u1"), ome=True, metadata={"axes": "ZYX", "PhysicalSizeZ": 0.3})
    assert picked("in.tif", "z", "600nm..1.5um") == [2, 3, 4, 5]
    with pytest.raises(hc.JobError, match="no coordinates or voxel size"):
        picked("in.tif", "x", "1um")


def test_a_crop_of_geozarr_keeps_its_place():
    attributes = {"proj:code": "EPSG:32633", "spatial:dimensions": ["y", "x"], "spatial:shape": [20, 30]}
    attributes |= {"spatial:transform": [10, 0, 500, 0, -10, 900], "spatial:bbox": [500, 700, 800, 900]}
    make_zarr("in.zarr", np.ones((20, 30)), dimension_names=["y", "x"], attributes=attributes)
    found = followed("in.zarr", y="5:15", x="10:").attributes
    assert found["spatial:transform"] == [10, 0, 600, 0, -10, 850]
    assert (found["spatial:bbox"], found["spatial:shape"]) == ([600, 750, 800, 850], [10, 20])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "matrix",
    [
        {"CDELT1": -0.01, "CDELT2": 0.02, "PC1_1": 0.6, "PC1_2": -0.8, "PC2_1": 0.8, "PC2_2": 0.6},
        {"CD1_1": 0.006, "CD1_2": -0.008, "CD2_1": 0.016, "CD2_2": 0.012},
        {"CDELT1": -0.01, "CDELT2": 0.02, "CROTA2": 30.0},
    ],
)
def test_a_stride_under_a_rotated_matrix(matrix):
    header = fits.Header({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRPIX1": 4.0, "CRVAL2": 40.0, **matrix})
    fits.writeto("in.fits", np.ones((20, 30)), header)
    moved = WCS(followed("in.fits", x="2::3", y="5:").description.fits.by_keyword())
    np.testing.assert_allclose(moved.pixel_to_world_values(4, 7), WCS(header).pixel_to_world_values(14, 12))


def test_a_list_of_fits_channels():
    cards = {"CTYPE3": "FREQ", "CRPIX3": 4.0, "CRVAL3": 100.0, "CDELT3": 0.5}
    fits.writeto("in.fits", np.ones((9, 4, 4)), fits.Header(cards))
    even = followed("in.fits", freq=[1, 4, 7]).description.fits.by_keyword()
    assert even["CRVAL3"] + even["CDELT3"] * (np.arange(1, 4) - even["CRPIX3"]) == pytest.approx([99, 100.5, 102])
    assert "CRVAL3" not in followed("in.fits", freq=[1, 2, 7]).description.fits.by_keyword()
    assert "no world coordinates along freq" in notes({"path": "in.fits", "select": {"freq": [1, 2, 7]}})


@pytest.mark.parametrize("planes", [[2, 4, 6], "2:7:2"])
def test_an_even_list_of_planes_lies_where_their_range_does(client, planes):
    make_zarr("in.zarr", np.ones((8, 4, 4), np.float32), dimension_names=list("zyx"))
    source = {"path": "in.zarr", "voxel_size": {"z": "3um", "y": "1um", "x": "1um"}, "select": {"z": planes}}
    run(client, [], source, {"path": "out.ome.zarr"})
    scale, shift = zarr.open_group("out.ome.zarr").attrs["ome"]["multiscales"][0]["datasets"][0][
        "coordinateTransformations"
    ]
    assert (scale["scale"][0], shift["translation"][0]) == (6, 6)
    run(client, [], source, {"path": "out.fits"})
    assert list(WCS("out.fits").sub([3]).wcs_pix2world([0, 1, 2], 0)[0]) == pytest.approx([6, 12, 18])
