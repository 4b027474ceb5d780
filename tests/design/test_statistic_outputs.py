"""A job whose last result is a statistic stores it as an array with axes of length 1, or as a table."""

import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
from astropy.io import fits

import haloconv as hc
from tests.helpers import job, read

pytestmark = pytest.mark.usefixtures("folder")
DAYS = np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "M8[ns]")
PEAKS = {"peaks": {"above": 0}, "name": "found"}


@pytest.fixture
def x(rng):
    values = rng.integers(0, 60_000, (3, 20, 30), np.uint16)
    xr.DataArray(values, {"time": DAYS}, ["time", "y", "x"], "counts", {"units": "K"}).to_netcdf("in.nc")
    return values


def test_a_statistic_goes_into_any_format(client, x):
    steps = [
        {"reduce": {"statistic": "sum"}, "name": "total"},
        {"reduce": {"statistic": "mean"}, "of": "input", "name": "mean"},
    ]
    outputs = ["a.zarr", "a.fits", "a.nc", "a.ome.tif", "a.csv", {"path": "both.csv", "of": ["total", "mean"]}]
    hc.run(job(steps, "in.nc") | {"output": outputs}, client)
    means = x.mean((1, 2), keepdims=True)
    for found in (read("a.zarr"), fits.getdata("a.fits"), xr.load_dataset("a.nc").counts):
        np.testing.assert_allclose(found, means, rtol=1e-6)
    np.testing.assert_allclose(tifffile.imread("a.ome.tif").ravel(), means.ravel(), rtol=1e-6)
    np.testing.assert_allclose(pd.read_csv("a.csv").value, means.ravel(), rtol=1e-6)
    table = pd.read_csv("both.csv", parse_dates=["time_label"])
    assert table.total.tolist() == x.sum((1, 2)).tolist()
    np.testing.assert_allclose(table["mean"], means.ravel(), rtol=1e-6)
    np.testing.assert_array_equal(table.time_label, DAYS)


def test_a_masked_profile_has_rows_only_inside(client, x):
    steps = [{"reduce": {"statistic": "max", "axes": ["y"]}, "name": "top"}, {"compute": "x > 58000", "name": "high"}]
    hc.run(job(steps, "in.nc", {"path": "out.csv", "of": "top", "where": "high"}), client)
    table, top = pd.read_csv("out.csv"), x.max(1)
    np.testing.assert_array_equal(table[["time", "x"]], np.argwhere(top > 58000))
    assert table.top.tolist() == top[top > 58000].tolist()


@pytest.mark.parametrize(
    ("steps", "output", "message"),
    [
        ([], {"path": "a.csv"}, r"^output: .* the result is an image"),
        ([PEAKS], {"path": "a.zarr"}, r"^output: the result is a table, .* \.csv"),
        ([PEAKS], {"path": "a.csv", "of": ["found", "input"]}, r"^output\.of: found is a table"),
        ([PEAKS, {"compute": "input"}], {"path": "a.zarr", "where": "found"}, r"^output\.where: found is a table"),
        ([PEAKS, {"gaussian": {"sigma": 1}}], {"path": "a.zarr"}, r"^steps\[1\]\.gaussian: .* table"),
        ([{"reduce": {"statistic": "max"}}, {"compute": "x * 1j"}], {"path": "a.csv"}, r"^output: .* complex"),
    ],
)
def test_images_and_tables_are_not_mistaken_for_each_other(x, steps, output, message):
    with pytest.raises(hc.JobError, match=message):
        hc.plan(job(steps, "in.nc", output))
