"""Holes in a deconvolution: they are unknown, and stay holes."""

import numpy as np
import pytest
import scipy.ndimage

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from scripts import stacks
from tests import reference
from tests.helpers import job, make_zarr, read
from tests.planning.test_measured_memory import assert_holds, sizing_of
from tests.reference import MODES
from tests.steps.test_filters import blocked

ALGORITHMS = ["accelerated", "wiener_butterworth", "plain", "richardson_lucy"]


def step(psf, algorithm, **options):
    if algorithm == "richardson_lucy":
        return {algorithm: {"psf": psf, **options}}
    return {"deconvolve": {"psf": psf, "algorithm": algorithm, **options}}


def with_holes(x, rng, share=0.05):
    """The values with a wedge of holes in a corner, a band of them, and scattered ones."""
    y, columns = np.indices(x.shape[-2:])
    holes = (y + 2 * columns < 0.8 * x.shape[-2]) | (np.abs(columns - 0.6 * x.shape[-1]) < 2)
    return np.where(holes | (rng.random(x.shape) < share), np.nan, x).astype(np.float32)


def bell(sigma=1.5):
    return scipy.ndimage.gaussian_filter(np.pad([[1.0]], 6), sigma)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_flat_image_stays_flat_beside_holes(device, rng, algorithm):
    x = with_holes(np.full((60, 50), 500), rng)
    x[3, 3] = 500
    np.testing.assert_allclose(hc.apply(x, step(rng.random((5, 4)), algorithm), device=device), x, 1e-3)
    assert np.isnan(hc.apply(x * np.nan, step(bell(), algorithm), device=device)).all()


def test_a_flat_stack_stays_flat_under_a_widefield_psf(engine, rng):
    x = with_holes(np.full((10, 40, 40), 500), rng)
    psf = stacks.psf_of("widefield")[13:-13, 12:-12, 12:-12]
    psf = psf.max((1, 2))[:, None, None] * np.ones(psf.shape) if engine["method"] == "separable" else psf
    steps = step(psf, "accelerated", iterations=4, method=engine["method"])
    np.testing.assert_allclose(hc.apply(x, steps, device=engine["device"]), x, 1e-3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_holes_cost_little_accuracy(device, rng, algorithm):
    truth = 20 + 3e4 * scipy.ndimage.gaussian_filter(1.0 * (rng.random((90, 90)) < 0.02), 1)
    x = rng.poisson(reference.convolve(truth, bell())).astype(np.float32)
    holed = with_holes(x, rng, 0.1)
    valid = ~np.isnan(holed)
    whole, result = (hc.apply(values, step(bell(), algorithm), device=device) for values in (x, holed))
    assert np.array_equal(np.isnan(result), ~valid)
    assert stacks.error(result[valid], truth[valid]) < 1.35 * stacks.error(whole[valid], truth[valid])


@pytest.mark.parametrize("algorithm", ["plain", "richardson_lucy"])
def test_the_limit_fits_the_observed_values_alone(rng, algorithm):
    psf = np.array([1.0, 6, 2]) / 9
    truth = np.pad(100 + 100 * rng.random(20), 8, constant_values=150)
    truth[14:21] = 150
    x = reference.convolve(truth, psf)
    x[17] = np.nan
    result = hc.apply(x, step(psf, algorithm, iterations=300), device="cpu")
    np.testing.assert_allclose(result, np.where(np.isnan(x), np.nan, truth), 0.01)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("accelerated", {"tv": 0.01}), ("wiener_butterworth", {}), *(("richardson_lucy", {"mode": m}) for m in MODES)],
)
def test_the_exact_halo_hides_the_blocks(device, rng, algorithm, options):
    x = with_holes(1 + rng.random((45, 50)), rng, 0.002)
    steps = step(rng.random((3, 4)), algorithm, iterations=2, halo="exact", **options)
    np.testing.assert_allclose(blocked(x, steps, device, 15), hc.apply(x, steps, device="cpu"), 1e-4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("share", [0.05, 0.6])
def test_seams_stay_bounded_on_layers_with_holes(rng, algorithm, share):
    psf = stacks.psf_of("widefield").sum((1, 2))[None]
    scene = np.concatenate([rng.random((20, 500)) ** 8 + 0.02, np.repeat(rng.random((20, 20)), 25, 1)])
    x = reference.convolve(scene, psf).astype(np.float32)
    x[(rng.random(x.shape) < share) | np.repeat(rng.random((40, 25)) < 0.15, 20, 1)] = np.nan
    steps = step(psf, algorithm, halo="auto")
    whole = hc.apply(x, steps, device="cpu")
    assert 0 < np.nanmax(np.abs(blocked(x, steps, "cpu", (40, 250)) - whole)) < 0.001 * np.nanmax(whole)


@pytest.mark.parametrize("algorithm", ["accelerated", "wiener_butterworth", "richardson_lucy", "varying"])
def test_verify_agrees_on_a_job_with_nodata(folder, client, rng, device, algorithm):
    x = with_holes(rng.poisson(150, (60, 40)), rng)
    make_zarr("in.zarr", np.nan_to_num(x).astype("u2"), (20, 20))
    psf = rng.random((5, 4))
    if algorithm == "varying":
        algorithm, psf = "plain", {"positions": {0: [10, 50]}, "sets": [psf, psf**3]}
    steps = [step(psf, algorithm, iterations=4, halo="exact")]
    description = job(steps, {"path": "in.zarr", "nodata": 0}, block=20, device=device)
    hc.run(description, client)
    assert np.array_equal(np.isnan(read("out.zarr")), np.isnan(x))
    assert verify_job(hc.Job.load(description), None).problems == []


@pytest.mark.parametrize("algorithm", ["accelerated", "wiener_butterworth", "richardson_lucy"])
def test_a_block_with_holes_takes_what_the_plan_says(folder, rng, algorithm):
    steps = [{"compute": "x + 0 * x"}, step(rng.random((5, 9, 9)), algorithm, iterations=3)]
    assert_holds(sizing_of(steps, (48, 128, 128), "f4", block=[48, 128, 128]))


def test_wiener_refuses_holes(device):
    x = np.ones((9, 9), np.float32)
    x[7, 2] = np.nan
    with pytest.raises(hc.JobError, match=r"\[7, 2\] is missing, and wiener .* accelerated"):
        hc.apply(x, step([1, 2], "wiener"), device=device)
