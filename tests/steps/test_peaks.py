"""A job's `peaks` gives a table that other libraries agree with, in its positions and its coordinates in the world."""

import csv

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import tifffile
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS

import haloconv as hc
from tests.helpers import job, make_zarr, run

pytestmark = pytest.mark.usefixtures("folder")


def table(client, steps, source, path="out.csv", **keys):
    run(client, steps, source, {"path": path}, **keys)
    return pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path)


def by_scipy(x, above, size, mode="constant"):
    """The positions of the peaks of values that have no ties."""
    x = np.nan_to_num(x, nan=-np.inf)
    return np.argwhere((x == scipy.ndimage.maximum_filter(x, size, mode=mode, cval=-np.inf)) & (x > above))


def test_cells_of_each_channel_have_their_place_in_micrometres(client, rng, monkeypatch, device):
    monkeypatch.setattr("haloconv.design.tables._CELL_VOXELS", 4096)
    x = rng.permutation(2 * 12 * 50 * 40).astype(np.uint16).reshape(2, 12, 50, 40)
    sizes = {"PhysicalSizeZ": 2.0, "PhysicalSizeY": 500.0, "PhysicalSizeYUnit": "nm", "PhysicalSizeX": 0.4}
    tifffile.imwrite("in.ome.tif", x, metadata={"axes": "CZYX", "Channel": {"Name": ["=DAPI", "GFP"]}, **sizes})
    steps = [
        {"compute": "x / 2", "name": "half"},
        {"peaks": {"above": 40000, "size": "4um", "measure": "half"}, "of": "input"},
    ]
    source = {"path": "in.ome.tif", "select": {"y": "5:45"}}
    rows = table(client, steps, source, device=device, block=[1, 8, 16, 16])
    expected = by_scipy(x * 1.0, 40000, (1, 3, 9, 11))
    expected = expected[(expected[:, 2] >= 5) & (expected[:, 2] < 45)]
    assert list(rows) == ["c", "z", "y", "x", "value", "half", "c_label", "z_um", "y_um", "x_um"]
    np.testing.assert_array_equal(rows[list("czyx")], expected)
    assert rows.value.dtype.kind == "i"
    np.testing.assert_array_equal(rows[["value", "half"]], x[tuple(expected.T)][:, None] / [1, 2])
    np.testing.assert_allclose(rows[["z_um", "y_um", "x_um"]], expected[:, 1:] * [2, 0.5, 0.4], rtol=1e-12)
    assert list(rows.c_label) == [["'=DAPI", "GFP"][channel] for channel in expected[:, 0]]


def test_sources_in_a_binned_selection_lie_where_astropy_puts_them(client, rng):
    pytest.importorskip("pyarrow")
    cards = {
        "CTYPE1": "RA---TAN-SIP",
        "CTYPE2": "DEC--TAN-SIP",
        "CRVAL1": 0.001,
        "CRVAL2": -60,
        "CRPIX1": 20,
        "CRPIX2": 9,
    }
    cards |= {"CD1_1": -1e-4, "CD1_2": 3e-5, "CD2_1": 3e-5, "CD2_2": 1e-4, "BUNIT": "MJy/sr"}
    cards |= {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-3, "B_1_1": -2e-3}
    fits.writeto("in.fits", x := rng.normal(0, 1, (60, 70)), fits.Header(cards))
    steps = [{"bin": {"factor": 2}}, {"peaks": {"above": 0.5}}]
    rows = table(client, steps, {"path": "in.fits", "select": {"x": "7:67"}}, "out.parquet")
    expected = by_scipy(x[:, 7:67].reshape(30, 2, 30, 2).mean((1, 3)), 0.5, 3)
    assert list(rows) == ["y", "x", "value", "ra", "dec"]
    np.testing.assert_array_equal(rows[["y", "x"]], expected)
    sky = WCS(fits.Header(cards)).pixel_to_world_values(7.5 + 2 * expected[:, 1], 0.5 + 2 * expected[:, 0])
    np.testing.assert_allclose(rows[["ra", "dec"]].T, sky, rtol=0, atol=1e-11)


@pytest.mark.parametrize(("kinds", "names"), [(["LINEAR"] * 2, ["linear1", "linear2"]), (["RA---XYZ", "DEC--XYZ"], [])])
def test_a_header_with_odd_axes_still_gives_a_table(client, caplog, kinds, names):
    fits.writeto("in.fits", np.eye(4), fits.Header({"CTYPE1": kinds[0], "CTYPE2": kinds[1]}))
    assert list(table(client, [{"peaks": {"above": 0}}], "in.fits")) == ["y", "x", "value", *names]
    assert ("no world coordinates" in caplog.text) == (not names)


def test_summits_have_the_map_coordinates_that_rasterio_gives(client, rng):
    rasterio = pytest.importorskip("rasterio")
    x = rng.permutation(30 * 40).astype(np.int16).reshape(30, 40)
    transform = rasterio.Affine(30, 0, 400_000, 0, -30, 5_200_000)
    with rasterio.open("in.tif", "w", "GTiff", 40, 30, 1, "EPSG:32632", transform, "int16", nodata=1199) as file:
        file.write(x, 1)
    rows = table(client, [{"peaks": {"above": 0, "size": "150m"}}], "in.tif")
    expected = by_scipy(np.where(x == 1199, np.nan, x), 0, 5)
    np.testing.assert_array_equal(rows[["y", "x"]], expected)
    np.testing.assert_array_equal(rows[["map_x", "map_y"]].T, rasterio.transform.xy(transform, *expected.T))


@pytest.mark.parametrize("columns", [36, 37])
def test_highs_on_the_globe_have_dates_and_windows_that_wrap_and_widen(client, rng, columns):
    times = np.array(["2020-01-01T00", "2020-01-01T06"], "M8[ns]")
    coordinates = {"time": times, "lat": np.arange(-70.0, 71, 10), "lon": np.arange(columns) * 10.0}
    x = rng.normal(0, 1, (2, 15, 36))
    x[0, 7, [0, 35]] = x[1, 7, 35] = 9
    xr.DataArray(x[..., np.arange(columns) % 36], coordinates, list(coordinates), "height").to_netcdf("in.nc")
    rows = table(client, [{"peaks": {"above": 0, "size": "2500km"}}], "in.nc")
    x[0, 7, 0] = 10
    expected = []
    for row, latitude in enumerate(coordinates["lat"]):
        width = 2 * int(1250 / (1113 * np.cos(np.radians(latitude)))) + 1
        found = by_scipy(x, 0, (1, 3, width), ["constant", "constant", "wrap"])
        expected += found[found[:, 1] == row].tolist()
    expected = np.array(sorted(expected))
    np.testing.assert_array_equal(rows[["time", "lat", "lon"]], expected)
    np.testing.assert_array_equal(rows[["lat_deg", "lon_deg"]], expected[:, 1:] * 10 - [70, 0])
    np.testing.assert_array_equal(pd.to_datetime(rows.time_label), times[expected[:, 0]])


def test_a_bead_has_the_same_place_in_a_skewed_stack_and_in_the_deskewed_one(client):
    x = np.zeros((12, 9, 20), np.uint16)
    x[8, 4, 5] = 1000
    make_zarr("in.zarr", x, dimension_names=list("zyx"))
    source = {"path": "in.zarr", "voxel_size": ["0.4um", "100nm", "100nm"], "skew": {"angle": "60deg", "along": "x"}}
    for number, before in enumerate([[], [{"deskew": {}}]]):
        rows = table(client, [*before, {"peaks": {"above": 500}}], source, f"{number}.csv")
        place = rows.iloc[:, -3:] / [1000 if name.endswith("nm") else 1 for name in rows.columns[-3:]]
        np.testing.assert_allclose(place, [[3.2 * np.sin(np.pi / 3), 0.4, 0.5 + 1.6]], atol=0.05 if before else 1e-9)


def test_no_peak_gives_a_table_of_names_alone(client):
    make_zarr("in.zarr", np.ones((8, 8), np.uint8), dimension_names=["=y", "x"])
    run(client, [{"peaks": {"above": 1}}], output={"path": "out.csv"})
    with open("out.csv") as file:
        assert list(csv.reader(file)) == [["'=y", "x", "value"]]


@pytest.mark.parametrize(
    ("steps", "path", "message"),
    [
        ([{"peaks": {"size": 3}}], "out.csv", r"peaks\.above"),
        ([{"peaks": {"above": 1, "size": 2.5}}], "out.csv", "whole number"),
        ([{"peaks": {"above": 1, "measure": ["flux"]}}], "out.csv", r'measure: "flux" is neither'),
        ([{"bin": {"factor": 2}}, {"peaks": {"above": 1, "measure": "input"}}], "out.csv", "resample"),
        (
            [{"reduce": {"statistic": "max", "axes": 0}}, {"peaks": {"above": 1, "measure": "input"}}],
            "out.csv",
            "Reduce it",
        ),
        ([{"peaks": {"above": 1}}, {"compute": "x"}], "out.csv", "is a table"),
        ([{"peaks": {"above": 1}}], "out.zarr", r"\.csv or \.parquet"),
    ],
)
def test_faults_are_named(steps, path, message):
    make_zarr("in.zarr", np.ones((8, 8), np.uint8))
    with pytest.raises(hc.JobError, match=message):
        hc.plan(job(steps, output={"path": path}))
