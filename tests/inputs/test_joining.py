"""`input.join`: many netCDF, Zarr or FITS files as one array, against xarray's and astropy's own reading."""

import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.io import fits
from astropy.wcs import WCS
from scipy import ndimage

import haloconv as hc
from tests.helpers import IDENTITY, interrupt, job, read, run, write
from tests.inputs.reading import axes, meant, notes, opened

pytestmark = pytest.mark.usefixtures("folder")

DAYS = {"path": "days/*.nc", "variable": "adt", "join": "time"}
ALONG_TIME = [{"gaussian": {"sigma": {"time": "1d", "lat": 1, "lon": 1.5}}}]


def series(rng, times=None):
    times = pd.date_range("2020-02-26", periods=8) if times is None else pd.to_datetime(times)
    values = rng.normal(size=(len(times), 9, 12)).astype("f4")
    coordinates = {"time": times, "lat": 10 + 0.25 * np.arange(9), "lon": 0.25 * np.arange(12)}
    return xr.Dataset({"adt": (("time", "lat", "lon"), values, {"units": "m"})}, coordinates, {"title": "heights"})


def save(parts, suffix=".nc", **options):
    """Each file counts time from its own start, and the names are in the reverse order of the parts."""
    os.makedirs("days", exist_ok=True)
    for number, part in enumerate(parts):
        part = part.assign_attrs(part=number)
        (part.to_netcdf if suffix == ".nc" else part.to_zarr)(f"days/{len(parts) - number}{suffix}", **options)


def cut(whole, *edges, along="time"):
    return [whole.isel({along: slice(a, b)}) for a, b in zip((0, *edges), (*edges, None))]


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", "zarr"])
def test_a_filter_crosses_the_files(client, rng, kind):
    whole = series(rng)
    suffix, options = (".zarr", {"consolidated": False}) if kind == "zarr" else (".nc", {"format": kind})
    save(cut(whole, 1, 4, 5), suffix, **options)
    write(client, ALONG_TIME, DAYS | {"path": f"days/*{suffix}"}, "out.nc")
    with xr.open_dataset("out.nc") as result:
        np.testing.assert_allclose(result.adt, ndimage.gaussian_filter(whole.adt.values, (1, 1, 1.5)), atol=1e-6)
        np.testing.assert_array_equal(result.time, whole.time)
        assert (result.adt.units, result.title, "part" in result.attrs) == ("m", "heights", False)


def test_each_file_is_unpacked_in_its_own_way(rng):
    whole = series(rng)
    whole.adt[::3, 2, 5] = np.nan
    parts = cut(whole, 2, 5)
    for number, part in enumerate(parts):
        packing = {
            "dtype": "i2",
            "scale_factor": 0.001 * (1 + number),
            "add_offset": number,
            "_FillValue": -9000 - number,
        }
        part.adt.encoding = packing
    save(parts)
    with xr.open_mfdataset("days/*.nc", combine_attrs="drop") as expected:
        np.testing.assert_allclose(meant(DAYS), expected.adt, atol=1e-6)
    # The job's nodata is a stored value, in each file.
    with xr.open_dataset("days/1.nc", mask_and_scale=False) as last:
        stored = int(last.adt[1, 0, 0])
    assert np.isnan(meant(DAYS | {"nodata": stored})[6, 0, 0])


def test_a_scalar_time_becomes_an_axis_with_its_bounds(client, rng):
    whole = series(rng)
    whole["time_bnds"] = xr.concat([whole.time, whole.time + np.timedelta64(1, "D")], "nv").T
    whole.time.attrs["bounds"] = "time_bnds"
    days = [whole.isel(time=day) for day in range(8)]
    for number, day in enumerate(days):
        day.time.encoding = {"units": f"{('hours', 'days')[number % 2]} since 2020-02-{20 + number}"}
    save(days)
    write(client, IDENTITY, DAYS, "out.nc")
    with xr.open_dataset("out.nc") as result:
        for name in ("adt", "time", "time_bnds"):
            np.testing.assert_array_equal(result[name], whole[name])


def test_strips_of_a_map_join_along_a_falling_latitude(rng):
    whole = series(rng).isel(lat=slice(None, None, -1))
    save(cut(whole, 3, 4, along="lat"))
    np.testing.assert_array_equal(meant(DAYS | {"join": "lat"}), whole.adt)
    assert opened(DAYS | {"join": "lat"}).images[0].axes[1].falls


def test_months_are_no_gaps(rng):
    whole = series(rng, pd.date_range("2021-01-01", periods=5, freq="MS"))
    save(cut(whole, 1, 2, 3, 4))
    assert axes(DAYS)[0] == "time time"
    np.testing.assert_array_equal(meant(DAYS), whole.adt)


def test_a_gap_is_refused_unless_the_job_accepts_it(rng):
    whole = series(rng)
    save(cut(whole, 2, 4, 6))
    os.remove("days/3.nc")
    with pytest.raises(hc.JobError, match=r"jumps from 2020-02-27 in .*4\.nc to 2020-03-01 in .*2\.nc"):
        opened(DAYS)
    skipping = DAYS | {"missing_files": "skip"}
    assert "without this gap" in notes(skipping) and axes(skipping)[0] == "time time"
    np.testing.assert_array_equal(meant(skipping), whole.adt[[0, 1, 4, 5, 6, 7]])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda part: part.assign_coords(time=part.time - np.timedelta64(1, "D")), "time repeats"),
        (lambda part: part.assign_coords(lon=part.lon + 0.125), "coordinate lon differs"),
        (lambda part: part.isel(lat=slice(None, None, -1)), "coordinate lat differs"),
        (lambda part: part.isel(lat=slice(1, None)), "4x8x12"),
        (lambda part: part.transpose("time", "lon", "lat"), "lon, lat"),
        (lambda part: part.assign(adt=part.adt.assign_attrs(units="cm")), '"cm"'),
        (lambda part: part.convert_calendar("noleap"), "calendars"),
        (lambda part: part.drop_vars("lon"), "coordinate lon"),
    ],
)
def test_files_that_disagree_are_both_named(rng, changed, message):
    early, late = cut(series(rng), 4)
    save([changed(late), early])
    with pytest.raises(hc.JobError, match=message) as refusal:
        opened(DAYS)
    assert "1.nc" in refusal.value.cause and "2.nc" in refusal.value.cause


def test_refusals_lead_to_join(rng):
    save(cut(series(rng), 1))
    with pytest.raises(hc.JobError, match=r"input\.join"):
        opened("days/*.nc")
    with pytest.raises(hc.JobError, match=r"input\.join to time"):
        hc.plan(job([{"uniform": {"size": {"time": 3}}}], "days/2.nc"))
    with pytest.raises(hc.JobError, match="are time, lat, lon"):
        opened(DAYS | {"join": "day"})


def test_every_file_is_protected_and_a_change_to_any_is_noticed(client, rng):
    whole = series(rng, pd.date_range("2020-01-01", periods=24))
    save(cut(whole, *range(2, 24, 2)))
    for path in ("days/7.nc", "days/new.nc"):
        with pytest.raises(hc.JobError, match="the input"):
            hc.plan(job(IDENTITY, DAYS, {"path": path, "overwrite": True}))
    description = job(ALONG_TIME, DAYS, {"chunks": [2, 9, 12]}, block=[2, 9, 12])
    interrupt(client, description, 10)
    # The new file has the old one's size, and an older date.
    whole.adt[2:4] += 1
    whole.isel(time=slice(2, 4)).assign_attrs(part=1).to_netcdf("days/11.nc")
    os.utime("days/11.nc", (1e9, 1e9))
    try:
        hc.run(description, client)
    except hc.JobError:
        run(client, ALONG_TIME, DAYS, {"overwrite": True})
    expected = ndimage.gaussian_filter(whole.adt.values, (1, 1, 1.5))
    np.testing.assert_allclose(read("out.zarr"), expected, atol=1e-6)


SKY = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 83.6, "CRVAL2": 22.0, "CRPIX1": 5, "CRPIX2": 4}
SKY |= {"CDELT1": -1e-3, "CDELT2": 1e-3, "BUNIT": "Jy/beam", "BMAJ": 4e-3, "BMIN": 3e-3, "BPA": 10.0}


def save_fits(values, headers):
    Path("sky").mkdir()
    for number, (plane, header) in enumerate(zip(values, headers)):
        fits.writeto(f"sky/{len(values) - number}.fits", plane, fits.Header(SKY | header))


@pytest.mark.parametrize("width", [2e6, 1e3])
def test_channels_become_a_cube(client, rng, width):
    values = rng.normal(size=(5, 1, 8, 10)).astype("f4")
    frequencies = 1.4e9 + 2e6 * np.arange(5)
    save_fits(values, [{"CTYPE3": "FREQ", "CRVAL3": own, "CRPIX3": 1, "CDELT3": width} for own in frequencies])
    write(client, IDENTITY, {"path": "sky/*.fits", "join": "freq"}, "cube.fits")
    np.testing.assert_array_equal(fits.getdata("cube.fits"), values[:, 0])
    with warnings.catch_warnings(action="ignore"):
        world = WCS(fits.getheader("cube.fits")).wcs_pix2world(4, 3, np.arange(5), 0)
    np.testing.assert_allclose(world, [[83.6] * 5, [22] * 5, frequencies], rtol=1e-12)


def test_frames_follow_their_times(client, rng):
    values = rng.integers(0, 60000, (4, 8, 10)).astype("u2")
    # Each frame has an astrometric solution of its own, which agrees with the others to a hundredth of a pixel.
    save_fits(values, [{"DATE-OBS": f"2021-03-04T05:06:{10 * n:02}", "CRVAL2": 22 + 1e-5 * n} for n in range(4)])
    write(client, IDENTITY, {"path": "sky/*.fits", "join": "time"}, "cube.fits")
    np.testing.assert_array_equal(fits.getdata("cube.fits"), values)
    with warnings.catch_warnings(action="ignore"):
        _, times = WCS(fits.getheader("cube.fits")).pixel_to_world(0, 0, np.arange(4))
    assert list(times.isot) == [f"2021-03-04T05:06:{10 * n:02}.000" for n in range(4)]


@pytest.mark.parametrize("card", [{"CRPIX1": 6}, {"CRVAL1": 120.0}, {"BMAJ": 5e-3}, {"BUNIT": "K"}])
def test_frames_that_disagree_are_both_named(rng, card):
    save_fits(rng.normal(size=(2, 8, 10)), [{"MJD-OBS": 59000.0}, {"MJD-OBS": 59001.0} | card])
    source = {"path": "sky/*.fits", "join": "time"}
    with pytest.raises(hc.JobError, match=rf"1\.fits and .*2\.fits.*{next(iter(card))}"):
        opened(source)
    if next(iter(card)).startswith("CR"):
        assert opened(source | {"pair_by": "index"}).images[0].array.shape == (2, 8, 10)


def test_the_summary_of_the_times_stays_true(client, rng):
    coverage = {"time_coverage_duration": "P1D", "time_coverage_resolution": "P1D"}
    save(cut(series(rng).assign_attrs(coverage), *range(1, 8)))
    for name, steps, source, kept in [
        ("joined.nc", [], DAYS, {"time_coverage_resolution"}),
        ("pairs.nc", [{"bin": {"factor": {"time": 2}}}], DAYS, set()),
        ("day.nc", [{"bin": {"factor": 3}}], "days/1.nc", set(coverage)),
    ]:
        assert xr.load_dataset(write(client, steps, source, name)).attrs.keys() & coverage.keys() == kept


def test_a_folder_is_refused_with_the_pattern_for_its_files(rng):
    save(cut(series(rng), 4))
    with pytest.raises(hc.JobError, match=r"a folder of netCDF files.*days/\*\.nc"):
        opened(DAYS | {"path": "days"})
