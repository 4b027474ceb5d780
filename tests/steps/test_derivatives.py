"""Derivatives against calculus: on polynomials, on backgrounds, and at and beside holes."""

import math

import numpy as np
import pytest
import scipy.ndimage
import xarray as xr

import haloconv as hc
from haloconv.design import fingerprint
from haloconv.inspecting.verify import verify_job
from tests.helpers import job, make_zarr, plan, read
from tests.reference import MODES, assert_close

pytestmark = pytest.mark.usefixtures("folder")
UNKNOWN_BEYOND = {"mode": "constant", "cval": math.nan}


@pytest.mark.parametrize("sigma", [1e-6, 0.1, 0.3, 0.5, 0.8, 0.99])
def test_narrow_derivatives_are_exact_on_a_quadric(device, sigma):
    y, x = np.ix_(np.arange(20.0), np.arange(24.0))
    field = 1000 + 3 * y - 2 * x + 0.5 * y * y + 0.3 * x * y - 0.2 * x * x
    slopes = 3 + y + 0.3 * x, -2 + 0.3 * y - 0.4 * x
    cases = [
        ("gaussian", {"order": [0, 1]}, slopes[1]),
        ("gaussian", {"order": [1, 1]}, 0.3),
        ("gradient_magnitude", {}, np.hypot(*slopes)),
        ("log", {}, 0.6),
        ("log", {"truncate": 0}, 0.6),
        ("hessian", {}, np.linalg.eigvalsh([[1, 0.3], [0.3, -0.4]])[::-1, None, None]),
    ]
    for kind, settings, expected in cases:
        errors = hc.apply(field, {kind: {"sigma": sigma, **settings}}, device=device) - expected
        assert np.abs(errors[..., 4:-4, 4:-4]).max() < 1e-10, kind


@pytest.mark.parametrize("order", [3, 4, 7])
@pytest.mark.parametrize("sigma", [0.05, 0.6, 0.9])
def test_narrow_derivatives_of_higher_orders_are_exact(rng, sigma, order):
    polynomial, x = np.polynomial.Polynomial(rng.normal(size=order + 2)), np.arange(-6.0, 7)
    result = hc.gaussian_filter(polynomial(x), sigma, order=order, device="cpu")
    np.testing.assert_allclose(result[4:-4], polynomial.deriv(order)(x[4:-4]), 1e-8)


@pytest.mark.parametrize("order", [1, 2])
def test_narrow_derivatives_meet_scipys_at_one_voxel(rng, order):
    x = rng.normal(size=60)
    expected = scipy.ndimage.gaussian_filter(x, 1, order)
    assert_close(hc.gaussian_filter(x, 0.9999, order=order, device="cpu"), expected, 2e-3)
    assert_close(hc.gaussian_filter(x, 0.3 / (3 * 0.1), order=order, device="cpu"), expected)


@pytest.mark.parametrize("sigma", [[0.5, 2, 2], 1, 3])
def test_vesselness_does_not_depend_on_the_background(device, sigma):
    z, y, _ = np.ix_(np.arange(-8, 9) * 2, np.arange(-16, 17) / 2, range(4))
    vessel = np.broadcast_to(100 * np.exp(-(z**2 + y**2) / 4), (17, 33, 4)).astype("u2")
    step = {"frangi": {"sigmas": [sigma], "gamma": 20}}
    alone = hc.apply(vessel, step, device=device)
    assert alone.max() > 0.03
    for background in (100, 1000, 60_000):
        np.testing.assert_allclose(hc.apply(vessel + background, step, device=device), alone, atol=1e-3)


@pytest.mark.parametrize("step", [{"gradient_magnitude": {"sigma": 1.5}}, {"gaussian": {"sigma": 1.5, "order": 1}}])
def test_a_gradient_at_a_hole_is_a_hole(engine, rng, step):
    x = rng.normal(size=(30, 33)).astype("f4")
    x[14, 17] = np.nan
    ((kind, settings),) = step.items()
    result = hc.apply(x, {kind: {**settings, "method": engine["method"]}}, device=engine["device"])
    np.testing.assert_array_equal(np.isnan(result), np.isnan(scipy.ndimage.gaussian_filter(x, 1.5)))


def plane_and_holes(rng, shape):
    """The holes are lone voxels, a ball, and a corner."""
    positions = np.indices(shape)
    plane = 1500 + np.tensordot([3.0, -4.0, 12.0][: len(shape)], positions, 1)
    distances = np.linalg.norm(np.moveaxis(positions, 0, -1) - np.divide(shape, 2), axis=-1)
    holes = (distances < min(shape) / 3) | (positions.sum(0) < 6) | (rng.random(shape) < 0.05)
    return plane, holes


@pytest.mark.parametrize("mode", sorted(set(MODES) - {"wrap"}))
@pytest.mark.parametrize(("shape", "sigma"), [((40, 45), 0.1), ((40, 45), 0.6), ((40, 45), 2), ((18, 20, 22), 1)])
def test_holes_change_no_derivative_of_a_plane(device, rng, shape, sigma, mode):
    plane, holes = plane_and_holes(rng, shape)
    settings = {"sigma": sigma, "mode": mode}
    bank = {kind: {kind: settings} for kind in ("gradient_magnitude", "log", "hessian")}
    expected = np.where(holes, np.nan, hc.apply(plane, {"bank": bank}, device="cpu"))
    bank = {kind: {kind: {**settings, "nan": "preserve"}} for kind in bank}
    result = hc.apply(np.where(holes, np.nan, plane).astype("f4"), {"bank": bank}, device=device)
    np.testing.assert_allclose(result, expected, atol=3e-3)


@pytest.mark.parametrize("halos", ["read", "overlap"])
def test_a_plane_stays_a_plane_up_to_holes_and_faces(client, device, rng, halos):
    plane, holes = plane_and_holes(rng, (50, 60))
    make_zarr("in.zarr", np.where(holes, np.nan, plane).astype("f4"), (25, 20))
    settings = {"sigma": 1.5, "nan": "preserve", **UNKNOWN_BEYOND}
    bank = {
        "slope": {"gradient_magnitude": settings},
        "height": {"gaussian": {**settings, "keep_slopes": True}},
        "grain": [{"structure_tensor": {**settings, "outer": 2}}, {"compute": "sqrt(x[0])"}],
    }
    description = job([{"bank": bank}], halos=halos, block=[25, 20], device=device)
    hc.run(description, client)
    for result, expected in zip(read("out.zarr"), [5, plane, 5], strict=True):
        np.testing.assert_allclose(result, np.where(holes, np.nan, expected), atol=5e-3)
    assert verify_job(hc.Job.load(description), None).ok


def test_holes_do_not_change_sobels_slope_of_a_plane(device, rng):
    plane, holes = plane_and_holes(rng, (40, 45))
    sobel = np.outer([1, 2, 1], [-1, 0, 1]) / 8
    result = hc.correlate(np.where(holes, np.nan, plane), sobel, nan="preserve", device=device)
    assert_close(result[:, 1:-1], np.where(holes, np.nan, -4)[:, 1:-1], 1e-10)


@pytest.mark.parametrize(
    ("dtype", "step", "is_corrected"),
    [
        ("u2", {"gradient_magnitude": {"sigma": 1}}, False),
        ("f4", {"gradient_magnitude": {"sigma": 1}}, True),
        ("u2", {"gradient_magnitude": {"sigma": 1, "nan": "preserve"}}, True),
        ("f4", {"log": {"sigma": {"y": 1, "x": 1}}}, False),
        ("f4", {"log": {"sigma": 1}}, True),
        ("f4", {"gaussian": {"sigma": 0.5}}, False),
        ("f4", {"gaussian": {"sigma": 0.5, "order": {"x": 2}}}, True),
    ],
)
def test_only_the_affected_jobs_count_as_corrected(monkeypatch, dtype, step, is_corrected):
    found, recipe = [], fingerprint.Recipe
    monkeypatch.setattr(fingerprint, "Recipe", lambda **parts: found.extend(parts["corrections"]) or recipe(**parts))
    make_zarr("in.zarr", np.ones((1, 9, 9), dtype), dimension_names=list("zyx"))
    plan([step])
    assert bool(found) == is_corrected


def test_holes_add_little_noise_to_a_slope(rng):
    x = rng.normal(size=(150, 150))
    holes = rng.random(x.shape) < 0.2
    results = [
        hc.gaussian_filter(values, 3, order=[0, 1], nan="interpolate", device="cpu")
        for values in (x, np.where(holes, np.nan, x))
    ]
    assert results[1].std() < 1.25 * results[0].std()


def test_keep_slopes_keeps_the_units(client):
    xr.Dataset({"height": (("y", "x"), np.ones((9, 9)), {"units": "m"})}).to_netcdf("in.nc")
    steps = [{"gaussian": {"sigma": 1, "nan": "preserve", "keep_slopes": True, **UNKNOWN_BEYOND}}]
    hc.run(job(steps, "in.nc", {"path": "out.nc"}), client)
    assert xr.load_dataset("out.nc").height.units == "m"


def test_keep_slopes_needs_a_rule_for_holes():
    with pytest.raises(hc.JobError, match="keep_slopes: .*nan: preserve"):
        hc.apply(np.ones((5, 5)), {"gaussian": {"sigma": 1, "keep_slopes": True}})
