"""Both of the CPU's FFT schemes, whichever of them the estimates would choose."""

import numpy as np
import pytest

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.cpu import patch_fft, plane_fft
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
