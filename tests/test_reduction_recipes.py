"""The recipes that end in a table, a moment map or errors give what NumPy, SciPy and astropy give."""

import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.ndimage
import tifffile
from astropy import units
from astropy.convolution import convolve
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS

import haloconv as hc
from tests.conftest import ROOT
from tests.helpers import make_zarr
from tests.steps.test_peaks import by_scipy

pytestmark = pytest.mark.usefixtures("folder")
SIGMA_A_FWHM = 1 / np.sqrt(8 * np.log(2))


def run_example(name, client):
    hc.run(shutil.copy(ROOT / f"configs/{name}.yaml", "."), client)


def spots(rng, shape, count, sigma):
    points = np.zeros(shape)
    points[tuple(rng.integers(0, shape, (count, len(shape))).T)] = rng.uniform(0.2, 1, count)
    return scipy.ndimage.gaussian_filter(points, sigma) * np.prod(np.sqrt(2 * np.pi) * np.array(sigma))


def sky(arcseconds):
    cards = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CRVAL1": 150.1, "CRVAL2": 2.2, "CRPIX1": 9, "CRPIX2": 30}
    return fits.Header(cards | {"CDELT1": -arcseconds / 3600, "CDELT2": arcseconds / 3600})


def test_the_sources_of_a_field(client, rng):
    shape = (256, 320)
    image = (rng.normal(50 + np.linspace(0, 3, shape[1]), 1, shape) + 8 * spots(rng, shape, 60, (1.4, 1.4))).astype(
        "f4"
    )
    image[rng.random(shape) < 0.01] = image[100:130, :40] = np.nan
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(image, sky(0.06), name="SCI")]).writeto("field.fits")
    run_example("sources", client)

    boxes = scipy.ndimage.median_filter(np.nanmedian(image.astype(float).reshape(4, 64, 5, 64), (1, 3)), 3)
    flat = image - scipy.ndimage.zoom(boxes, 64, order=1, mode="nearest", grid_mode=True)
    is_valid = np.isfinite(flat)
    sums, weights = (
        scipy.ndimage.gaussian_filter(np.where(is_valid, term, 0), 0.2 / 0.06 * SIGMA_A_FWHM) for term in (flat, 1.0)
    )
    filtered = np.divide(sums, weights, out=np.full(shape, np.nan), where=is_valid)
    significance = filtered / (1.4826 * np.nanmedian(np.abs(filtered - np.nanmedian(filtered))))
    y, x = by_scipy(significance, 5, 5).T
    rows = Table.read("sources.csv")
    assert len(rows) > 40 and rows.colnames == ["y", "x", "value", "filtered", "ra", "dec"]
    np.testing.assert_array_equal([rows["y"], rows["x"]], [y, x])
    np.testing.assert_allclose([rows["value"], rows["filtered"]], [significance[y, x], filtered[y, x]], rtol=1e-4)
    np.testing.assert_allclose([rows["ra"], rows["dec"]], WCS(sky(0.06)).pixel_to_world_values(x, y), rtol=1e-14)


def test_a_blank_box_hides_no_sources_beside_it(client, rng):
    image = rng.normal(50, 1, (192, 192))
    image[:64, :64] = image[:, :20] = np.nan
    image[[80, 10, 150], [90, 66, 22]] += 100
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(image, sky(0.06), name="SCI")]).writeto("field.fits")
    run_example("sources", client)
    assert pd.read_csv("sources.csv")[["y", "x"]].to_numpy().tolist() == [[10, 66], [80, 90], [150, 22]]


def test_a_matched_image_scatters_as_its_errors_say(client, rng):
    error = rng.uniform(1, 3, (300, 320))
    flags = rng.choice(np.array([0, 1, 2**31], "u4"), error.shape, p=[0.8, 0.1, 0.1])
    good = np.where(flags == 1, np.nan, rng.normal(0, error))
    arrays = {"SCI": np.nan_to_num(good, nan=1e4), "ERR": error, "DQ": flags}
    hdus = [fits.ImageHDU(values, sky(0.06), name=name) for name, values in arrays.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("cal.fits")
    fits.writeto("kernel.fits", kernel := rng.random((3, 5)))
    run_example("psf_matching", client)

    image, errors, stored_flags = (fits.getdata("matched.fits", name) for name in arrays)
    np.testing.assert_allclose(image, convolve(good, kernel, fill_value=np.nan, preserve_nan=True), atol=1e-5)
    assert np.nanstd(image / errors) == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(stored_flags, flags)


def test_the_cells_within_a_coarse_mask(client, rng):
    shape = (16, 64, 80)
    brain = rng.poisson(100 + 500 * spots(rng, shape, 120, (0.8, 1.6, 1.6))).astype("u2")
    make_zarr("brain.zarr", brain, (8, 32, 32), dimension_names=list("zyx"))
    tissue = rng.integers(0, 2, (2, 8, 10), np.uint8)
    tifffile.imwrite("tissue.tif", tissue, photometric="minisblack")
    run_example("cells", client)

    narrow, wide = (scipy.ndimage.gaussian_filter(brain * 1.0, sigma / np.array([4, 2, 2])) for sigma in (3, 6))
    found = by_scipy(narrow - wide, 30, (3, 7, 7))
    inside = found[tissue[tuple(found.T // 8)] > 0]
    rows = pd.read_csv("cells.csv")
    assert 20 < len(inside) < len(found) - 20
    np.testing.assert_array_equal(rows[["z_um", "y_um", "x_um"]], inside * [4, 2, 2])
    np.testing.assert_array_equal(rows.input, brain[tuple(inside.T)])


def test_a_moment_map_keeps_a_point_sources_flux_and_place(client):
    widths = np.linspace(6, 8, 70)
    spectrum = np.exp(-0.5 * ((np.arange(70) - 30) / 9) ** 2)
    squared_radii = np.add.outer((np.arange(48) - 20.5) ** 2, (np.arange(40) - 22.5) ** 2)
    cube = spectrum[:, None, None] * np.exp(-0.5 * squared_radii / (SIGMA_A_FWHM * widths[:, None, None]) ** 2)
    cube[:, :2, :2] = np.nan
    header = sky(1)
    header.update(CTYPE3="VRAD", CUNIT3="km/s", CDELT3=2.5, BUNIT="Jy/beam", CASAMBM=True)
    columns = {"BMAJ": widths, "BMIN": widths, "BPA": 0 * widths, "CHAN": np.arange(70), "POL": np.zeros(70, int)}
    beams = fits.BinTableHDU(Table(columns, units=["arcsec", "arcsec", "deg", None, None]), name="BEAMS")
    fits.HDUList([fits.PrimaryHDU(cube.astype("f4"), header), beams]).writeto("cube.fits")
    run_example("moment_map", client)

    smooth, smooth_header = fits.getdata("smooth.fits", header=True)
    moment, moment_header = fits.getdata("moment0.fits", header=True)
    np.testing.assert_allclose(moment[0], 2.5 * smooth.sum(0, float), atol=1e-5)
    np.testing.assert_array_equal(fits.getdata("peak.fits")[0], smooth.max(0))
    assert np.isnan(moment).sum() == 1 and smooth_header["BUNIT"] == "Jy/beam"
    assert units.Unit(moment_header["BUNIT"]) == units.Jy / units.beam * units.km / units.s
    assert moment_header["BMAJ"] == smooth_header["BMAJ"] == pytest.approx(8 / 3600, rel=1e-3)
    pixels_a_beam = 2 * np.pi * (SIGMA_A_FWHM * moment_header["BMAJ"] / moment_header["CDELT2"]) ** 2
    assert np.nansum(moment) / pixels_a_beam == pytest.approx(2.5 * spectrum.sum(), rel=1e-3)
    _, y, x = np.unravel_index(np.nanargmax(moment), moment.shape)
    place = WCS(moment_header).celestial.pixel_to_world_values(x, y)
    np.testing.assert_allclose(place, WCS(header).celestial.pixel_to_world_values(22.5, 20.5), rtol=1e-13)
