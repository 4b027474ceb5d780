"""Formulas on the CPU, which run in strips and write over their own temporaries."""

import numpy as np
import pytest

from haloconv_workers.core.formula import call, record_formula
from haloconv_workers.cpu.pointwise import bind_formula

NUMPY = {"max": np.maximum, "min": np.minimum, "less": np.less, "isnan": np.isnan, "where": np.where, "exp": np.exp}


def clipped(call, a, b):
    return [b / call("max", call("min", a, 0.5), b * 0.25 + 0.125)]


def shared(call, a, b):
    total = a + b
    chosen = call("where", call("isnan", total * 2), call("exp", a), total)
    return [call("less", chosen * total, 0.5) + chosen, total]


@pytest.mark.parametrize("shape", [(), (5,), (3, 211, 307), (300_001,)])
@pytest.mark.parametrize("terms", [clipped, shared])
def test_a_formula_gives_numpys_values_and_leaves_its_sources_alone(terms, shape):
    a, b = (np.array(part) for part in np.random.default_rng(0).normal(size=(2, *shape)))
    a[a > 2] = np.nan
    expected = terms(lambda name, *operands: NUMPY[name](*operands), a, b)
    sources = a.copy(), b.copy()
    targets = [np.empty(shape) for _ in expected]
    bind_formula(record_formula(2, lambda *given: terms(call, *given)), 2, shape, a.dtype)(*sources, *targets)
    np.testing.assert_array_equal(targets, expected)
    np.testing.assert_array_equal(sources, [a, b])
