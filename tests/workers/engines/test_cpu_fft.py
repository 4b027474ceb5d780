"""All of the CPU's FFT schemes, whichever of them the estimates would choose."""

import numpy as np
import pytest

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.formula import record_formula
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.problem import Finish, Problem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.cpu.helpers import using_cores
from haloconv_workers.engines.choice import offers
from haloconv_workers.engines.cpu import patch_fft, vector_fft
from haloconv_workers.engines.cpu.volume_fft import correlator, patches, workspace
from haloconv_workers.engines.cpu.volume_fft import scheme as volume_fft
from haloconv_workers.engines.rounding import are_rules_off, iterating_on
from haloconv_workers.runtimes import get_runtime
from tests import reference
from tests.reference import MODES, assert_close


@pytest.fixture
def small_patches(monkeypatch):
    """Small arrays take our own 3-D FFT, in several patches, which several cores may share."""
    monkeypatch.setattr(patch_fft, "PATCH_BYTES", 30_000)
    monkeypatch.setattr(patches, "_SECONDS_PER_PATCH", 0)
    monkeypatch.setattr(volume_fft, "_LEAST_SAMPLES", 1)
    monkeypatch.setattr(correlator, "_COPIED_SAMPLES", 2000)
    monkeypatch.setattr(workspace, "_SAMPLES_A_CORE", 100)


def problem_of(x, weights, mode, cval, origin, axes):
    stencil = Stencil.convolution(weights, axes, origin)
    target = Layout.contiguous(x.shape, np.result_type(x.dtype, np.float32))
    return Problem(stencil, Boundary.everywhere(mode, x.ndim, cval), Layout.of(x), target, (0,) * x.ndim)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("mode", "hole"), [*((mode, False) for mode in MODES), ("reflect", True)])
def test_scipy_s_patches_and_our_three_sweeps(rng, small_patches, dtype, mode, hole):
    x, weights, axes = rng.random((45, 2, 31, 23, 1)).astype(dtype), rng.random((7, 4, 5)), (0, 2, 3)
    x[40, 1, 20, 3, 0] = np.nan if hole else 2
    runtime = get_runtime("cpu")
    schemes = list(offers(runtime.device, problem_of(x, weights, mode, 1.5, (1, 0, -2), axes), "fft"))
    assert [scheme.detail.split()[0] for scheme in schemes] == ["patches", "three"]
    for scheme in schemes:
        scheme.bind(runtime)(x, out := np.full_like(x, -1))
        assert_close(out, reference.convolve(x, weights, mode, 1.5, (1, 0, -2), axes))


@pytest.mark.parametrize("axis", range(3))
def test_three_sweeps_with_every_radix_along_every_axis(rng, axis):
    weights = rng.random((3, 3, 3))
    for groups in (*patches.RADICES, 35, 96):
        patch = [patches.LANES, 2 * patches.LANES, patches.LANES]
        patch[axis] *= groups
        x = rng.random([length - 2 for length in patch], np.float32)
        problem = problem_of(x, weights, "wrap", 0.0, (0, 0, 0), (0, 1, 2))
        bound = correlator.Correlator(get_runtime("cpu"), problem, patches.Patches(tuple(patch), x.shape, 0.0))
        bound.attempt(x, out := np.full_like(x, -1))
        assert_close(out, reference.convolve(x, weights, "wrap"))


@pytest.mark.parametrize(("mode", "cval"), [*((mode, 1.5) for mode in MODES), ("constant", 0.0)])
@pytest.mark.parametrize(
    ("shape", "size", "origin"), [((2, 30, 41, 52), (6, 4, 5), (1, 0, -2)), ((1, 3, 9, 5), (15, 27, 14), (0, 3, -1))]
)
def test_three_sweeps_that_store_through_a_formula(rng, small_patches, shape, size, origin, mode, cval):
    """The second weights are larger than the array. Beside zeros, a patch is then shorter than its footprint."""
    x, weights = rng.random(shape, np.float32)[..., 1:], rng.random(size)
    problem = problem_of(x, weights, mode, cval, origin, (1, 2, 3))._replace(is_finite=True)
    by_row = np.broadcast_to(rng.random((shape[2], 1), np.float32), x.shape)
    formula = record_formula(3, lambda blurred, own, factor: [own + blurred * factor])
    finish = Finish(formula, (problem.target, Layout.of(by_row)), (problem.target,))
    runtime = get_runtime("cpu")
    (scheme,) = volume_fft.schemes(problem, patch_fft.scheme(problem))
    results = [np.ones(x.shape, np.float32) for _ in range(2)]
    for cores, result in zip((1, 3), results):
        with iterating_on(runtime, x), using_cores(lambda cores=cores: cores):
            assert are_rules_off()
            scheme.bind_finished(runtime, finish)(x, result, by_row, result)
    assert_close(results[0], 1 + by_row * reference.convolve(x, weights, mode, cval, origin, (1, 2, 3)))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("shape", "axes", "size", "mode", "dtype", "hole"),
    [
        ((600, 1300), (0, 1), (14, 9), "reflect", "f4", False),
        ((2, 301, 3, 277), (1, 3), (6, 40), "constant", "f4", False),
        ((30, 20, 2), (0, 1), (200, 5), "wrap", "f8", False),
        ((600, 500), (0, 1), (3, 4), "nearest", "f4", True),
    ],
)
def test_the_fft_in_vector_registers(rng, monkeypatch, shape, axes, size, mode, dtype, hole):
    monkeypatch.setattr(vector_fft, "_LEAST_VALUES", 1)
    x, weights = rng.random(shape).astype(dtype), rng.random(size)
    x.flat[-999] = np.inf if hole else 2
    stencil, layout, runtime = Stencil.convolution(weights, axes, (1, -1)), Layout.of(x), get_runtime("cpu")
    problem = Problem(stencil, Boundary.everywhere(mode, x.ndim, 1.5), layout, layout, (0,) * x.ndim)
    (scheme,) = vector_fft.schemes(problem, patch_fft.scheme(problem))
    scheme.bind(runtime)(x, out := np.full_like(x, -1))
    assert_close(out, reference.convolve(x, weights, mode, 1.5, (1, -1), axes))
