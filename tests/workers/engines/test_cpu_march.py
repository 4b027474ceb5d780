"""The CPU's one-pass separable engine, which only large arrays choose by themselves."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.device import Cpu
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.cpu import march
from tests import reference
from tests.reference import assert_close


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(march, "_LEAST_VALUES", 1)
    monkeypatch.setattr(march, "_CACHE_BYTES", 1)
    monkeypatch.setattr(march, "_WIDTHS", (70,))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    mode=st.sampled_from(["reflect", "mirror", "nearest", "wrap", "constant"]),
    axes=st.sampled_from([(0, 1), (0, 1, 2), (1, 2), (0, 2), (1, 2, 3)]),
    dtypes=st.sampled_from([("f4", "f4"), ("u2", "f4"), ("f8", "f8")]),
)
def test_any_part_of_any_view_matches_the_reference(seed, mode, axes, dtypes):
    rng = np.random.default_rng(seed)
    shape = [int(rng.integers(2, most)) for most in (4, 9, 20, 160)[-1 - axes[-1] :]]
    x = (rng.random(np.add(shape, 2)) * 99).astype(dtypes[0])[(slice(1, -1),) * len(shape)]
    factors = [rng.random(rng.integers(3, 9)) + 0.1 for _ in axes]
    factors[0][1] = 0
    if x.dtype.kind == "f":
        x[tuple(rng.integers(shape))] = np.nan
    weights = np.einsum(",".join("ijk"[: len(axes)]), *factors)
    offset = tuple(int(rng.integers(n)) if axis in axes else 0 for axis, n in enumerate(shape))
    around = np.full(np.subtract(shape, offset) + 2, 7, dtypes[1])
    out = around[(slice(1, -1),) * len(shape)]
    stencil = Stencil.correlation(weights, axes, [0] * len(axes))
    problem = Problem(stencil, Boundary.everywhere(mode, len(shape), 0.5), Layout.of(x), Layout.of(out), offset)
    (scheme,) = march.schemes(Cpu(), problem)
    scheme.bind(None)(x, out)
    spread = np.expand_dims(weights, [axis for axis in range(len(shape)) if axis not in axes])
    assert_close(out, reference.correlate(x, spread, mode, 0.5)[tuple(slice(start, None) for start in offset)])
    out[...] = 7
    assert (around == 7).all()
