"""Jobs as a microscopist, an astronomer and an ocean scientist would type them, read back with their own libraries."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests.conftest import ROOT
from tests.steps.test_deskew import PIXEL, beads_in, in_sample

pytestmark = pytest.mark.usefixtures("folder")

LIGHT_SHEET = """
input: {path: lattice/, voxel_size: {z: 0.3um, y: 108nm, x: 108nm}, skew: {angle: 32.45deg, along: x}}
steps:
  - deconvolve: {psf: {path: beads.tif, beads: true}, offset: 100, iterations: auto}
  - {deskew: {to: coverslip}, name: volume}
  - reduce: {statistic: max, axes: [z]}
output:
  - {path: cells.ome.zarr, of: volume, dtype: uint16, pyramid: auto}
  - {path: mip.ome.tif}
"""
SOURCES = """
input: {path: field.fits, hdu: SCI}
steps:
  - bin: {factor: 64, statistic: median}
  - median: {size: 3}
  - resample: {like: input}
  - compute: input - x
  - {gaussian: {fwhm: 0.2arcsec, nan: preserve}, name: filtered}
  - {reduce: {statistic: mad}, name: mad}
  - compute: filtered / (1.4826 * mad)
  - peaks: {above: 5, size: 5, measure: [filtered]}
output: sources.csv
"""
OCEAN = """
input: {path: "ssh/*.nc", variable: adt, join: time}
steps:
  - {gaussian: {sigma: 100km, nan: preserve}, name: large}
  - {compute: input - large, name: eddies}
output: {path: scales.nc, of: [large, eddies]}
"""


def run_and_verify(client, text):
    Path("job.yaml").write_text(text)
    job = hc.Job.load("job.yaml", ["run.device=cpu"])
    hc.run(job, client)
    verdict = verify_job(job, 2)
    assert verdict.ok, verdict.problems


def camera_image(rng, shape, centres):
    """Small spots over the camera's offset of 100."""
    indices = np.indices(shape)
    spots = sum(np.exp(-sum((own - at) ** 2 for own, at in zip(indices, centre)) / 2) for centre in centres)
    return (100 + rng.poisson(1 + 3000 * spots)).astype(np.uint16)


def test_a_light_sheet_stack_gives_a_deskewed_volume_and_its_projection(client, rng):
    os.mkdir("lattice")
    for number, plane in enumerate(camera_image(rng, (24, 30, 40), [(6, 8, 12), (16, 20, 25)])):
        tifffile.imwrite(f"lattice/cell_z{number:03}.tif", plane)
    points = in_sample((25, 31, 61), 0.3 * PIXEL / 0.108, 32.45, "x")
    bead = beads_in(points, [[axis[12, 15, 30] for axis in points]], (0.2, 0.1, 0.1))
    tifffile.imwrite("beads.tif", (100 + rng.poisson(1 + 3000 * bead)).astype(np.uint16))
    run_and_verify(client, LIGHT_SHEET)
    assert sorted(os.listdir()) == ["beads.tif", "cells.ome.zarr", "job.yaml", "lattice", "mip.ome.tif"]

    volume = zarr.open_array("cells.ome.zarr/0")[...]
    assert volume.dtype == np.uint16
    # The corners that no plane covered are 0, and nothing else is.
    assert 0.05 < (volume == 0).mean() < 0.6
    with tifffile.TiffFile("mip.ome.tif") as file:
        projection = file.asarray()
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    np.testing.assert_allclose(np.nan_to_num(projection), volume.max(0), atol=1)

    # Seen from above, the spots are apart by ten steps of the stage and the level share of 13 pixels.
    halves = projection[:14], projection[14:]
    first, second = (np.unravel_index(np.nanargmax(half), half.shape)[1] for half in halves)
    expected = 10 * 0.3 + 13 * 0.108 * np.cos(np.radians(32.45))
    assert (second - first) * pixels["PhysicalSizeX"] == pytest.approx(expected, abs=0.15)


def test_the_stars_of_a_mosaic_are_listed_with_their_places_on_the_sky(client, rng):
    y, x = np.indices((192, 256))
    stars = np.array([(30, 120), (96, 40), (100, 128), (160, 140)])
    image = rng.normal(50 + x / 1000, 1) + sum(30 * np.exp(-((y - a) ** 2 + (x - b) ** 2) / 4) for a, b in stars)
    image[abs(y - 96) + abs(x - 128) > 110] = np.nan
    sky = WCS({"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 150.1, "CRVAL2": 2.2})
    sky.wcs.pc = np.array([[-0.8, 0.6], [0.6, 0.8]]) * 0.06 / 3600
    science = fits.ImageHDU(image.astype(np.float32), sky.to_header(), "SCI")
    fits.HDUList([fits.PrimaryHDU(), science, fits.ImageHDU(np.ones_like(image), name="ERR")]).writeto("field.fits")
    run_and_verify(client, SOURCES)

    rows = Table.read("sources.csv")
    np.testing.assert_array_equal([rows["y"], rows["x"]], stars.T)
    np.testing.assert_allclose([rows["ra"], rows["dec"]], sky.pixel_to_world_values(*stars.T[::-1]), atol=1e-9, rtol=0)
    # A Gaussian as wide as a star halves its height.
    np.testing.assert_allclose(rows["filtered"], 15, atol=1)


def test_daily_maps_of_the_sea_are_split_into_two_scales(client, rng):
    latitudes, longitudes = np.arange(30, 42, 0.25), np.arange(0, 360, 0.25)
    height = rng.normal(size=(2, len(latitudes), len(longitudes))).round(4)
    height[:, 20:26, 2:20] = np.nan
    coordinates = {
        "time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"),
        "latitude": ("latitude", latitudes, {"units": "degrees_north"}),
        "longitude": ("longitude", longitudes, {"units": "degrees_east"}),
    }
    attributes = {"units": "m", "standard_name": "sea_surface_height_above_geoid"}
    adt = xr.DataArray(height, coordinates, list(coordinates), "adt", attributes)
    adt.encoding = {"dtype": "int32", "scale_factor": 1e-4, "_FillValue": -2147483647}
    os.mkdir("ssh")
    for day in range(2):
        adt[day : day + 1].to_netcdf(f"ssh/{day}.nc")
    run_and_verify(client, OCEAN)

    scales = xr.load_dataset("scales.nc")
    xr.testing.assert_allclose(scales.large + scales.eddies, adt, atol=1e-6)
    assert (scales.large.attrs, scales.eddies.attrs) == (attributes, {"units": "m"})
    # Beside the island, the large scale is the mean of the sea under a Gaussian of the distance on the Earth.
    # That reaches across the stored ends of the longitudes.
    lat, lon = np.radians(np.meshgrid(latitudes, longitudes, indexing="ij"))
    at = 24, 1
    haversine = np.sin((lat - lat[at]) / 2) ** 2 + np.cos(lat) * np.cos(lat[at]) * np.sin((lon - lon[at]) / 2) ** 2
    kilometres = 2 * 6371 * np.arcsin(np.sqrt(haversine))
    weights = np.exp(-0.5 * (kilometres / 100) ** 2) * np.cos(lat) * np.isfinite(height)
    expected = np.nansum(weights * height, (1, 2)) / weights.sum((1, 2))
    np.testing.assert_allclose(scales.large[:, *at], expected, atol=2e-3)


@pytest.mark.parametrize("flag_dtype", ["uint32", "int32"])
def test_an_image_is_stored_with_its_errors_and_its_flags(client, rng, flag_dtype):
    """The file is laid out as JWST's calibrated ones are, and the job is the manual's."""
    error = rng.uniform(1, 3, (160, 150)).astype(np.float32)
    image = (50 + error * rng.normal(size=error.shape)).astype(np.float32)
    limits = np.iinfo(flag_dtype)
    flags = rng.choice(np.array([0, 0, 0, 4, 1, limits.min, limits.max], flag_dtype), image.shape)
    image[flags & 1 == 1] = 1e6
    sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 80.0, "CDELT1": -1e-5, "CDELT2": 1e-5}
    unit = {"BUNIT": "MJy/sr"}
    hdus = [("SCI", image, sky | unit), ("ERR", error, unit), ("DQ", flags, {})]
    extensions = (fits.ImageHDU(values, fits.Header(cards), name) for name, values, cards in hdus)
    fits.HDUList([fits.PrimaryHDU(header=fits.Header({"TELESCOP": "JWST"})), *extensions]).writeto("cal.fits")
    (text,) = re.findall(r"```yaml\n(input: \{path: cal\.fits.*?)```", (ROOT / "docs/jobs.md").read_text(), re.DOTALL)
    run_and_verify(client, text)

    with fits.open("smooth.fits") as found:
        found.verify("exception")
        assert [hdu.name for hdu in found] == ["PRIMARY", "SCI", "ERR", "DQ"]
        assert found[0].header["TELESCOP"] == "JWST"
        assert [hdu.header.get("BUNIT") for hdu in found[1:]] == ["MJy/sr", "MJy/sr", None]
        assert WCS(found["SCI"].header).wcs.compare(WCS(fits.Header(sky)).wcs, cmp=1)
        assert found["DQ"].data.dtype.name == flag_dtype
        np.testing.assert_array_equal(found["DQ"].data, flags)
        deviations = (found["SCI"].data - 50) / found["ERR"].data
    assert deviations.std() == pytest.approx(1, abs=0.05)
