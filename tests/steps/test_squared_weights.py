"""Weights with `squared: true`, against the variance that follows from the filter's response to each voxel."""

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests.helpers import job, make_zarr

pytestmark = pytest.mark.usefixtures("folder")

RNG = np.random.default_rng(0)
DENSE = RNG.random((3, 4))
VARIANCE = 0.5 + RNG.random((7, 9))
HOLES = RNG.random(VARIANCE.shape) < 0.2
HOLES[:4, :5] = True
SQUARED = {"values": DENSE, "squared": True}


def applied(x, weights, kind="convolve", device="cpu", **keys):
    return np.asarray(hc.apply(x, [{kind: {"weights": weights, "axes": [-2, -1], **keys}}], device=device))


def true_variance(variance, weights, **keys):
    """The filter is linear, so its result's variance is the sum of its squared responses to each voxel's sigma."""
    impulses = np.eye(variance.size).reshape(-1, *variance.shape) * np.sqrt(variance)
    return (np.abs(applied(impulses, weights, **keys)) ** 2).sum(0)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.parametrize(
    ("weights", "keys"),
    [
        ({"values": DENSE - 0.5}, {"origin": [1, -1]}),
        ({"values": DENSE, "normalize": True}, {"kind": "correlate"}),
        ({"values": np.outer([1, -2, 4], [3, 1, 2, 5])}, {"method": "separable"}),
        ({"values": DENSE + 1j * DENSE[::-1]}, {}),
        ({"values": RNG.random((7, 7)), "crop": 3, "normalize": True}, {}),
        ({"disk": 2}, {}),
        ({"gaussian": {"fwhm": [1.5, 1], "angle": "30deg"}}, {}),
    ],
)
def test_squared_weights_give_the_variance_of_the_filtered_image(weights, keys, mode):
    found = applied(VARIANCE, weights | {"squared": True}, mode=mode, **keys)
    np.testing.assert_allclose(found, true_variance(VARIANCE, weights, mode=mode, **keys), 1e-5)


@pytest.mark.parametrize("nan", ["interpolate", "preserve"])
@pytest.mark.parametrize("keys", [{"mode": "wrap"}, {"mode": "constant"}, {"mode": "constant", "cval": np.nan}])
def test_the_variance_across_holes_is_that_of_the_rescaled_mean(nan, keys, device):
    variance = np.where(HOLES, np.nan, VARIANCE)
    weights = DENSE - 0.1
    found = applied(variance, {"values": weights, "squared": True}, device=device, nan=nan, **keys)
    np.testing.assert_allclose(found, true_variance(variance, weights, nan=nan, **keys), 1e-4)


@pytest.mark.parametrize("nan", ["propagate", "interpolate"])
def test_each_channel_squares_its_own_weights(nan):
    variance = VARIANCE if nan == "propagate" else np.where(HOLES, np.nan, VARIANCE)
    sets = [DENSE, 3 * DENSE[::-1, :3]]
    x = xr.DataArray([variance, variance], dims=list("cyx"))
    found = applied(x, {"channels": sets, "squared": True}, mode="constant", nan=nan)
    np.testing.assert_allclose(found, [true_variance(variance, own, mode="constant", nan=nan) for own in sets], 1e-4)


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_a_job_across_holes_passes_verify(method, client):
    make_zarr("in.zarr", np.tile(np.where(HOLES, np.nan, VARIANCE), (3, 3)).astype("f4"))
    keys = {"mode": "constant", "nan": "interpolate", "method": method}
    description = job([{"convolve": {"weights": SQUARED, **keys}}])
    hc.run(description, client=client)
    assert verify_job(hc.Job.load(description), None).ok


def test_a_variance_states_neither_the_beam_nor_the_unit_per_beam_of_its_source(client):
    cards = {"BUNIT": "Jy2/beam2", "BMAJ": 1e-3, "BMIN": 1e-3, "BPA": 0.0, "CDELT1": -2e-4, "CDELT2": 2e-4}
    fits.writeto("in.fits", VARIANCE, fits.Header(cards | {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN"}))
    steps = [{"convolve": {"weights": {"disk": 2, "squared": True}, "mode": "constant"}}]
    description = job(steps) | {"input": "in.fits", "output": "out.fits"}
    assert "correlates the noise" in str(hc.plan(description))
    hc.run(description, client=client)
    assert not {"BMAJ", "BUNIT"} & set(fits.getheader("out.fits"))


VARYING = {"positions": {"y": [0, 6]}, "sets": [DENSE, DENSE[::-1]], "squared": True}


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("convolve", {"weights": SQUARED}, "mode: reflect repeats voxels"),
        ("convolve", {"weights": {"disk": 4, "squared": True}, "mode": "wrap"}, "mode: the kernel is longer"),
        (
            "convolve",
            {"weights": {"values": [[1, -1]], "squared": True}, "mode": "constant", "nan": "interpolate"},
            "nan: under a kernel that cancels",
        ),
        ("convolve", {"weights": VARYING, "mode": "constant"}, "squared: kernels that vary are blended"),
        ("convolve", {"weights": {"channels": [SQUARED, DENSE]}}, "applies to all channels"),
        ("deconvolve", {"psf": SQUARED}, "psf.squared: a squared kernel gives a variance only"),
        ("richardson_lucy", {"psf": SQUARED}, "psf.squared: a squared kernel gives a variance only"),
        ("match_template", {"template": SQUARED}, "template.squared: a squared kernel gives a variance only"),
    ],
)
def test_what_would_give_a_wrong_variance_is_refused(kind, keys, message):
    with pytest.raises(hc.JobError, match=message):
        hc.apply(xr.DataArray(VARIANCE, dims=list("yx")), [{kind: keys}], device="cpu")
