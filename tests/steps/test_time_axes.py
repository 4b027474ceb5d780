"""Filters along a time axis: sizes in days, and files that hold one time each."""

import numpy as np
import pytest
import xarray as xr
from scipy import ndimage

import haloconv as hc
from tests.helpers import plan, read, run
from tests.inputs.test_cf import saved

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:Consolidated metadata")]


def series(rng, count, step="D", **options):
    times = xr.date_range("2001-01-01", periods=count, freq=step, **options)
    return xr.DataArray(rng.random((count, 3, 4)), {"time": times}, ("time", "y", "x"), "v")


@pytest.mark.parametrize(
    ("container", "step", "calendar", "size"),
    [
        ("NETCDF4", "D", "standard", 31),
        ("zarr3", "12h", "noleap", 62),
        (None, "D", "standard", 31),
        (None, "D", "360_day", 31),
    ],
)
def test_a_size_in_days(client, rng, container, step, calendar, size):
    values = series(rng, 70, step, calendar=calendar)
    source = saved(values.to_dataset(), container) if container else values
    run(client, [{"uniform": {"size": {"time": "31d"}}}], source, {"format": "xarray"})
    np.testing.assert_allclose(read("out.zarr/v"), ndimage.uniform_filter1d(values.values, size, 0), rtol=1e-6)


def test_months_have_no_step_in_days(rng):
    with pytest.raises(hc.JobError, match="needs a voxel size"):
        plan([{"uniform": {"size": {"time": "90d"}}}], saved(series(rng, 12, "MS").to_dataset(), "NETCDF4"))


@pytest.mark.parametrize(
    "step",
    [
        {"uniform": {"size": {"time": 5}}},
        {"uniform": {"size": {"time": "5d"}}},
        {"gaussian": {"sigma": 2, "axes": ["time"]}},
        {"convolve": {"weights": [1, 2, 4], "axes": ["time"]}},
    ],
    ids=str,
)
def test_a_filter_along_one_time_is_refused(rng, step):
    for day, values in enumerate(series(rng, 2).groupby("time")):
        values[1].to_netcdf(f"day{day}.nc")
    with pytest.raises(hc.JobError, match=r"only one entry along time.*input\.join"):
        plan([step], "day*.nc", {"path": "out/{name}.nc"})


def test_daily_files_are_filtered_as_the_refusal_advises(client, rng):
    values = series(rng, 6)
    for day in range(6):
        values[day : day + 1].to_netcdf(f"day{day}.nc")
    steps = [{"uniform": {"size": {"time": 5}}}]
    with pytest.raises(hc.JobError, match=r"input\.join"):
        plan(steps, "day*.nc")
    run(client, steps, {"path": "day*.nc", "join": "time"}, {"format": "xarray"})
    np.testing.assert_allclose(read("out.zarr/v"), ndimage.uniform_filter1d(values.values, 5, 0), rtol=1e-6)
