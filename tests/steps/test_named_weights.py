"""Disks, annuli and rotated Gaussians, other ways to give a size, and holes under signed weights."""

import astropy.convolution
import astropy.units
import numpy as np
import pint
import pytest
import scipy.ndimage
import skimage.morphology

import haloconv as hc
from tests.helpers import make_zarr, read, run
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
FWHM = np.sqrt(8 * np.log(2))


def test_a_disk_a_ball_and_an_annulus(rng):
    x = rng.random((9, 20, 21))
    ring = skimage.morphology.disk(5) - np.pad(skimage.morphology.disk(2), 3)
    for settings, weights in [
        ({"weights": {"disk": 3}}, skimage.morphology.disk(3)[None]),
        ({"weights": {"disk": 2}, "axes": [0, 1, 2]}, skimage.morphology.ball(2)),
        ({"weights": {"annulus": [2, 5]}}, ring[None]),
    ]:
        assert_close(hc.apply(x, {"convolve": settings}), scipy.ndimage.convolve(x, weights / weights.sum()))


def test_a_rotated_gaussian_equals_astropys():
    point = np.pad([[1.0]], 20)
    beam = astropy.convolution.Gaussian2DKernel(7 / FWHM, 3 / FWHM, np.radians(30), x_size=41, y_size=41).array
    result = hc.apply(point, {"convolve": {"weights": {"gaussian": {"fwhm": [7, 3], "angle": "30deg"}}}})
    assert_close(result, beam, 1e-3)


def test_fwhm_and_radius(rng):
    x = rng.random((30, 31))
    result = hc.apply(x, {"gaussian": {"fwhm": [2 * FWHM, 3 * FWHM], "radius": [3, 14]}})
    assert_close(result, scipy.ndimage.gaussian_filter(x, [2, 3], radius=[3, 14]))
    with pytest.raises(hc.JobError, match="Keep one"):
        hc.apply(x, {"gaussian": {"fwhm": 1, "sigma": 1}})


@pytest.mark.parametrize("sigma", ["200mas", 0.2 * astropy.units.arcsec, [200, 200] * astropy.units.mas])
def test_sizes_in_mas_and_as_quantities(client, rng, sigma):
    make_zarr("in.zarr", x := rng.random((30, 31)), dimension_names=["y", "x"])
    run(client, [{"gaussian": {"sigma": sigma}}], {"path": "in.zarr", "voxel_size": ["0.1arcsec", "50mas"]})
    assert_close(read("out.zarr"), scipy.ndimage.gaussian_filter(x, [2, 4]))


def test_a_pint_quantity(client, rng):
    units = pint.UnitRegistry()
    make_zarr("in.zarr", x := rng.random((30, 31)), dimension_names=["y", "x"])
    run(client, [{"gaussian": {"sigma": 0.4 * units.um}}], {"path": "in.zarr", "voxel_size": ["200nm", "100nm"]})
    assert_close(read("out.zarr"), scipy.ndimage.gaussian_filter(x, [2, 4]))


def test_holes_under_weights_with_a_few_negative_values(device, rng):
    x, weights = rng.random((30, 31)), rng.random((5, 7))
    weights[0, :2] = -1e-9, -0.3
    weights /= weights.sum()
    x[rng.random(x.shape) < 0.1] = np.nan
    expected = astropy.convolution.convolve(x, weights, "wrap")
    assert_close(hc.convolve(x, weights, mode="wrap", nan="interpolate", device=device), expected)


@pytest.mark.parametrize("nan", ["interpolate", "preserve"])
def test_a_hole_in_a_slope_does_not_show_in_its_gradient(device, nan):
    x = 1000 + np.add.outer(3.0 * np.arange(40), 4.0 * np.arange(40))
    x[20, 20] = np.nan
    expected = np.full((20, 20), 5.0)
    expected[10, 10] = np.nan if nan == "preserve" else 5
    step = {"gradient_magnitude": {"sigma": 1.5, "truncate": 6, "nan": nan}}
    assert_close(hc.apply(x, step, device=device)[10:30, 10:30], expected, 1e-6)
