"""All of the CPU's FFT schemes, whichever of them the estimates would choose."""

import numpy as np
import pytest

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.cpu import patch_fft, plane_fft, vector_fft
from haloconv_workers.runtimes import get_runtime
from tests import reference
from tests.reference import MODES, assert_close


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("mode", "hole"), [*((mode, False) for mode in MODES), ("reflect", True)])
def test_patches_and_planes(rng, monkeypatch, dtype, mode, hole):
    monkeypatch.setattr(patch_fft, "PATCH_BYTES", 60_000)
    monkeypatch.setattr(plane_fft, "_BATCH_SAMPLES", 2000)
    x, weights, axes = rng.random((45, 2, 31, 23, 1)).astype(dtype), rng.random((7, 4, 5)), (0, 2, 3)
    x[40, 1, 20, 3, 0] = np.nan if hole else 2
    stencil, layout, runtime = Stencil.convolution(weights, axes, (1, 0, -2)), Layout.of(x), get_runtime("cpu")
    schemes = list(
        plane_fft.schemes(runtime.device, Problem(stencil, Boundary.everywhere(mode, 5, 1.5), layout, layout, (0,) * 5))
    )
    assert [scheme.detail.split()[0] for scheme in schemes] == ["patches", "planes"]
    for scheme in schemes:
        scheme.bind(runtime)(x, out := np.full_like(x, -1))
        assert_close(out, reference.convolve(x, weights, mode, 1.5, (1, 0, -2), axes))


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
