"""Fills holes before a step whose weights don't average, such as a derivative, and puts them back afterwards."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from haloconv.steps.context import Context
from haloconv.steps.reference import Exact, Sampler, correlated, exact_results, weights_and_input
from haloconv.steps.settings import FilterSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import INPUT, Value
from haloconv_workers.steps.expression import Expression, Tree, source_tree
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear

_ANY_WEIGHT = 1e-30
"""A hole is filled if any value lies within reach of it, so that no value's result is lost to a hole near it."""
_MARGINAL_SHARE = 1e-5
"""A share of valid weight that is this near to `min_weight` may fall on either side of it by rounding."""
_HOLE = Tree("number", (), math.nan)


def _where_hole(of: int, then: Tree, otherwise: Tree) -> Tree:
    return Tree("where", (Tree("isnan", (source_tree(of),)), then, otherwise))


def may_make_holes(context: Context, value: Value) -> bool:
    """Tell if a value could have NaN although the input stores none. Plain filters of the input make none."""
    nodes = context.graph.nodes
    while value.node != INPUT:
        step, sources = nodes[value.node]
        if not isinstance(step, Linear) or math.isnan(step.boundary.cval):
            return True
        (value,) = sources
    return value != Value(INPUT)


def filled(context: Context, spec: FilterSettings, source: Value, smoothing: Stencil, boundary: Boundary) -> Value:
    """The source with each hole replaced by a mean of the values near it, unless holes are to propagate."""
    if spec.nan == "propagate":
        return source
    context.notes.keeps_holes = True
    context.hold(smoothing)
    # An FFT would lose a small share of the weight in its rounding.
    means = context.graph.add(Gaps(Linear(smoothing, boundary, "separable"), _ANY_WEIGHT, False), source)
    return context.graph.add(Expression((_where_hole(0, source_tree(1), source_tree(0)),)), source, means)


def smoothing_within(reach: Shape) -> Stencil:
    """A Gaussian that ends at this reach on each axis, at two sigmas."""
    factors = [np.exp(-2 * np.linspace(-1, 1, 2 * radius + 1) ** 2) for radius in reach]
    return Stencil.product([factor / factor.sum() for factor in factors], range(len(reach)), [0] * len(reach))


def with_holes_of(context: Context, spec: FilterSettings, source: Value, results: Sequence[Value]) -> tuple[Value, ...]:
    """For `nan: preserve`, the results with NaN wherever the source has it."""
    if spec.nan != "preserve":
        return tuple(results)
    trees = tuple(_where_hole(0, _HOLE, source_tree(1 + position)) for position in range(len(results)))
    return context.graph.add_several(Expression(trees), source, *results)


@exact_results.register
def _gaps(step: Gaps, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    passes, x = weights_and_input(step.linear, sources[0], volume, region)
    valid = ~np.isnan(x.values)
    share = correlated(Exact(valid * 1.0, valid * 1.0), passes).values / step.linear.stencil.total
    values, size = correlated(Exact(np.where(valid, x.values, 0), np.where(valid, x.size, 0)), passes)
    kept = np.isnan(sources[0](region).values) & step.preserve
    # Where the share is min_weight to within rounding, either answer is right: an infinite size says so.
    is_marginal = np.abs(share - step.min_weight) < min(_MARGINAL_SHARE, step.min_weight / 1000)
    # An FFT's error in the share doesn't shrink with the share.
    of_share = np.abs(values) if step.linear.method == "separable" else np.abs(values) / share / 10
    size = np.where(is_marginal, np.inf, (size + of_share) / share)
    return [Exact(np.where((share < step.min_weight) | kept, np.nan, values / share), size)]
