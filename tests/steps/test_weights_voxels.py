"""Weights of another voxel size than the image's, and PSFs that would spoil a deconvolution."""

import numpy as np
import pytest
import tifffile
import xarray as xr
from astropy.io import fits

import haloconv as hc
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")


def bell(sigma, reach):
    weights = np.exp(-0.5 * np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) ** 2 / sigma**2)
    return weights / weights.sum()


def labelled(values, size, unit, dims="yx"):
    coordinates = {dim: (dim, size * np.arange(n), {"units": unit}) for dim, n in zip(dims, values.shape)}
    return xr.DataArray(values, coordinates, list(dims))


def response(weights, size=0.4, unit="arcsec"):
    return hc.convolve(labelled(np.pad([[1.0]], 40), size, unit), weights, mode="constant", device="cpu").values


@pytest.mark.parametrize(
    "cards",
    [
        {"CD1_1": -0.1 / 3600, "CD2_2": 0.1 / 3600},
        {"CD1_1": 0.1 / 3600},
        {"CDELT1": 0.1 / 3600, "CDELT2": 0.1 / 3600},
        {"CDELT1": 0.1, "CDELT2": 0.1, "CUNIT1": "arcsec", "CUNIT2": "arcsec"},
        {"PIXSCALE": 0.1},
        {"PIXELSCL": 0.1, "CDELT1": 1.0},
    ],
)
def test_an_oversampled_fits_kernel_is_resampled_unless_the_job_says_not_to(cards):
    fits.writeto("kernel.fits", bell(8, 40), fits.Header(cards))
    assert_close(response("kernel.fits"), bell(2, 40), 0.02)
    assert_close(response({"path": "kernel.fits", "resample": False}), bell(8, 40))


@pytest.mark.parametrize("cards", [{}, {"CDELT1": 1.0, "CDELT2": 1.0}, {"PIXSCALE": 0.403}])
def test_a_kernel_of_unknown_or_equal_scale_is_left_alone(cards):
    fits.writeto("kernel.fits", bell(8, 40), fits.Header(cards))
    assert_close(response("kernel.fits"), bell(8, 40))


def test_voxel_sizes_from_a_tiff_a_data_array_and_the_job_count():
    fine = bell(8, 40).astype("f4")
    tifffile.imwrite("psf.tif", fine, imagej=True, resolution=(10, 10), metadata={"unit": "um"})
    for weights in ("psf.tif", labelled(fine, 100, "nm"), {"values": fine, "voxel_size": "0.1um"}):
        assert_close(response(weights, unit="um"), bell(2, 40), 0.02)
    tifffile.imwrite("screen.tif", fine, resolution=(72, 72), resolutionunit="inch")
    assert_close(response("screen.tif", unit="um"), fine)


@pytest.mark.parametrize(
    ("values", "size", "message"),
    [
        (bell(2, 5), "0.1um", "don't convert to the image's 0.4 arcsec"),
        (bell(2, 5), "0.1deg", "factor of 900"),
        (np.array([[1.0, -2, 1]]), "0.1arcsec", "The kernel cancels"),
        (bell(2, 5) * 1j, "0.1arcsec", "complex"),
    ],
)
def test_weights_that_cannot_safely_be_resampled_are_refused(values, size, message):
    with pytest.raises(hc.JobError, match=f"{message}.*resample: false"):
        response({"values": values, "voxel_size": size})
    assert_close(response({"values": values, "voxel_size": size, "resample": False}), response(values))


def test_weights_with_the_images_axes_in_another_order_are_refused(rng):
    weights, x = rng.random((3, 5)), xr.DataArray(rng.random((9, 9)), dims=list("xy"))
    tifffile.imwrite("psf.tif", weights)
    with pytest.raises(hc.JobError, match=r"dims: \[y, x\].*axes: \[x, y\]"):
        hc.convolve(x, "psf.tif")
    assert_close(hc.convolve(x, {"path": "psf.tif", "dims": ["y", "x"]}), hc.convolve(x.values, weights.T))
    assert_close(hc.convolve(x, "psf.tif", axes=["x", "y"]), hc.convolve(x.values, weights))


@pytest.mark.parametrize("kind", ["deconvolve", "richardson_lucy"])
def test_a_psf_that_would_spoil_a_deconvolution_is_refused(rng, kind):
    x, psf = 1 + rng.random((30, 30)), bell(1, 12)

    def deconvolved(values, **treatments):
        return hc.apply(x, {kind: {"psf": {"values": values, **treatments}, "iterations": 2}}, device="cpu")

    shifted, lifted, noisy = np.roll(psf, 3, 1), psf + 0.01, psf + 0.01 + rng.normal(0, 0.003, psf.shape)
    for values, treatments, fault in (
        (shifted, {}, "off centre"),
        (lifted, {}, "mostly background"),
        (noisy, {"background": "median"}, "noise"),
    ):
        with pytest.raises(hc.JobError, match=f"psf: .*{fault}"):
            deconvolved(values, **treatments)
    assert_close(deconvolved(shifted, center="peak")[8:-8, 8:-8], deconvolved(psf)[8:-8, 8:-8], 1e-3)
    assert_close(deconvolved(lifted, background="median"), deconvolved(psf), 1e-3)
    assert_close(deconvolved(shifted, center="middle")[10:-10, 8:-14], deconvolved(psf)[10:-10, 11:-11], 1e-3)
    assert np.isfinite(deconvolved(lifted, background=0)).all()
    assert np.isfinite(deconvolved(shifted + np.roll(psf, -3, 1) * 0.99)).all()


@pytest.mark.parametrize("center", [None, "peak", "centroid"])
@pytest.mark.parametrize("middle", [39.5, 40])
def test_an_even_oversampled_psf_shifts_no_star(middle, center):
    profile = np.exp(-0.5 * ((np.arange(80) - middle) / 4) ** 2)
    fits.writeto("kernel.fits", np.outer(profile, profile), fits.Header({"PIXELSCL": 0.1}))
    star = response({"path": "kernel.fits", "center": center})
    assert_close(star, np.flip(star))


@pytest.mark.parametrize(
    "cards", [{"OVERSAMP": 4}, {"PSF_SAMP": 0.25}, {"OVERSAMP": 2, "DET_SAMP": 4}, {"OVERSAMP": 2, "PIXELSCL": 0.1}]
)
def test_a_kernel_may_state_its_scale_relative_to_the_image(cards):
    fits.writeto("kernel.fits", bell(8, 40), fits.Header(cards))
    assert_close(response("kernel.fits"), bell(2, 40), 0.02)
    if "PIXELSCL" not in cards:
        assert_close(hc.convolve(np.pad([[1.0]], 40), "kernel.fits", device="cpu"), bell(2, 40), 0.02)


@pytest.mark.parametrize(
    ("cards", "sigma"),
    [
        ({"EXTNAME": "OVERSAMP", "OVERSAMP": 4, "DET_SAMP": 4}, 2),
        ({"EXTNAME": "OVERDIST", "OVERSAMP": 1, "DET_SAMP": 4}, 2),
        ({"EXTNAME": "DET_SAMP", "OVERSAMP": 1, "DET_SAMP": 4, "CALCSAMP": 4}, 8),
        # A grid of PSFs has neither EXTNAME nor CALCSAMP.
        ({"OVERSAMP": 1, "DET_SAMP": 4}, 8),
    ],
)
def test_a_psf_that_stpsf_has_binned_to_the_detector_is_not_binned_again(cards, sigma):
    fits.writeto("kernel.fits", bell(8, 40), fits.Header(cards))
    assert_close(hc.convolve(np.pad([[1.0]], 40), "kernel.fits", device="cpu"), bell(sigma, 40), 0.02)


def test_the_terms_of_a_psfex_polynomial_are_not_taken_for_planes():
    fits.writeto("kernel.fits", np.stack([bell(2, 4)] * 3), fits.Header({"PSF_SAMP": 0.5, "POLNAXIS": 2}))
    with pytest.raises(hc.JobError, match=r"kernel\.fits: its planes are the terms of PSFEx's polynomial"):
        hc.convolve(np.ones((5, 9, 9)), "kernel.fits", device="cpu")
