"""Formulas on the CPU, which are compiled, or run in strips and write over their own temporaries."""

import numpy as np
import pytest

from haloconv_workers.core.formula import OPERATIONS, call, record_formula
from haloconv_workers.core.layout import Layout
from haloconv_workers.cpu import formula_code, pointwise
from haloconv_workers.cpu.helpers import using_cores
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


@pytest.mark.parametrize(("source", "dtype"), [("f4", "f4"), ("f8", "f4"), ("f4", "f8"), ("u2", "f4"), ("i8", "f8")])
@pytest.mark.parametrize("step", [1, -2])
def test_every_compiled_operation_gives_numpys_values(rng, monkeypatch, source, dtype, step):
    for name in ("_LEAST_COMPILED", "_SHORTEST_STRIP", "_COMPILED_STRIP"):
        monkeypatch.setattr(pointwise, name, 100)
    monkeypatch.setattr(pointwise, "bind_formula", lambda *_: None)
    special = [0, 1, 2, -1.5, 1e-40, np.nan, np.inf, -np.inf]
    shape = 2, 3, 5, 37
    a = rng.choice(special if source[0] == "f" else [0, 1, 2, 60_000], (2, 4, 6, 74)).astype(source)
    a = a[:, 1:, 1:, ::step][..., :37]
    b = np.broadcast_to(rng.choice(special, (2, 3, 5, 1)).astype(dtype), shape)
    c = rng.choice(special, shape).astype(dtype)
    counts = {name: getattr(OPERATIONS[name], "nin", 3) for name in formula_code._COMPILED}
    formula = record_formula(3, lambda *terms: [call(name, *terms[:count]) for name, count in counts.items()])
    with np.errstate(all="ignore"):
        expected = [OPERATIONS[name](*(a.astype(dtype), b, c.copy())[:count]) for name, count in counts.items()]
    # The first result is written over a source.
    targets = [c, *np.empty((len(counts) - 1, *shape), dtype)]
    layouts = [[*map(Layout.of, arrays)] for arrays in ((a, b, c), targets)]
    with using_cores(lambda: 3):
        pointwise.bind_quickest(formula, *layouts, np.dtype(dtype))(a, b, c, *targets)
    np.testing.assert_array_equal(targets, expected)
