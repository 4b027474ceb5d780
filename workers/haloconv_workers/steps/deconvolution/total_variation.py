"""The total variation term of Dey et al. (2006), by which an iteration of Richardson-Lucy is divided."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from haloconv_workers.core.formula import Term, call, fold_terms, record_formula
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime

LARGEST_WEIGHT = 0.1
"""The divergence of a field of unit vectors is under 5, so the term stays above a half."""
SMOOTHING = 16
"""A step under this many times the weight, as a share of the value, diffuses. Flattening it at once would overshoot."""


def _unit(axis: int, ndim: int) -> Array:
    return np.eye(ndim, dtype=int)[axis]


def bind_total_variation(runtime: Runtime, layout: Layout, axes: Sequence[int], weight: float) -> Operation:
    """Fills an array with `1 - weight * div(grad(x) / abs(grad(x)))`, except for its outermost layer along `axes`."""
    ndim = len(layout.shape)
    here = np.zeros(ndim, int)
    ahead = [_unit(axis, ndim) for axis in axes]
    offsets = sorted({tuple((a - b).tolist()) for a, b in itertools.product([here, *ahead], repeat=2)})
    tiny = float(np.finfo(layout.dtype).tiny)

    def term(*neighbours: Term) -> list[Term]:
        def value(offset: Array) -> Term:
            return neighbours[offsets.index(tuple(offset))]

        def direction(offset: Array) -> list[Term]:
            steps = [value(offset + unit) - value(offset) for unit in ahead]
            parts = [*steps, value(offset) * (SMOOTHING * weight)]
            length = call("sqrt", fold_terms("add", (part * part for part in parts)) + tiny)
            return [step / length for step in steps]

        changes = (direction(here)[i] - direction(-unit)[i] for i, unit in enumerate(ahead))
        return [fold_terms("add", changes) * -weight + 1.0]

    inner = Region.whole(layout.shape).grown([-1 if axis in axes else 0 for axis in range(ndim)])
    view = layout.view(inner.shape)
    compute = runtime.pointwise(record_formula(len(offsets), term), [view] * len(offsets), [view], layout.dtype)
    return lambda x, out: compute(*(x[inner.moved(offset).slices()] for offset in offsets), out[inner.slices()])
