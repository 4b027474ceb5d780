"""Fills holes so that slopes continue into them. A mean would flatten the ground beside every hole."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from haloconv.steps.context import Context
from haloconv.steps.holes import filled
from haloconv.steps.quantity import gain_of
from haloconv.steps.reference import Exact, Sampler, exact_results
from haloconv.steps.settings import FilterSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.program import Value
from haloconv_workers.steps.expression import Expression, Tree, source_tree
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.plane_fill import PlaneFill

_REACH_IN_SIGMAS = 4
"""The number of sigmas at which the Gaussian that weighs a hole's neighbours ends."""
_LEAST_SIGMA = 0.7
"""The least sigma of that Gaussian, in pixels. A narrower one would all but ignore a hole's diagonal neighbours."""
_SLOPE_MARGIN = 2
"""Slopes are taken from this many voxels farther than heights, since a voxel on a ragged rim may have none."""
_STENCIL_REACH = 4
"""Weights that cancel within this reach are differences, as Sobel's are. Under wider ones, such as a matched filter, a
slope would carry the noise and the stars at a hole's edge far into it."""
_ZERO = Tree("number", (), 0)


def _bell(reach: int, times_offset: bool) -> Weights:
    """The weights of a hole's neighbours along one axis, or those times the neighbours' offsets."""
    offsets = np.arange(-reach, reach + 1.0)
    bell = np.exp(-0.5 * (offsets / max(reach / _REACH_IN_SIGMAS, _LEAST_SIGMA)) ** 2)
    weights: Weights = bell / bell.sum()
    return weights * offsets if times_offset else weights


def _sum_and_count(context: Context, *values: Value) -> tuple[Value, ...]:
    """At each voxel, the sum of those of the values that are no holes, and their count."""
    sources = [source_tree(position) for position in range(len(values))]
    holes = [Tree("isnan", (source,)) for source in sources]
    terms = [Tree("where", (is_hole, _ZERO, source)) for is_hole, source in zip(holes, sources)]
    counts = [Tree("equal", (is_hole, _ZERO)) for is_hole in holes]
    trees = tuple(functools.reduce(lambda a, b: Tree("add", (a, b)), parts) for parts in (terms, counts))
    return context.graph.add_several(Expression(trees), *values)


def filled_with_planes(context: Context, source: Value, reach: Shape, boundary: Boundary) -> Value:
    """The source with every hole filled that lies within this reach of a value.

    Only a boundary that wraps offers neighbours beyond the faces. A reflection would bend the plane.
    """
    axes = [axis for axis, length in enumerate(reach) if length]
    if not axes:
        return source
    context.notes.keeps_holes = True
    context.graph.corrects("0.3.0", "slopes were flattened beside holes")
    nothing_beyond = Boundary(tuple("wrap" if mode == "wrap" else "constant" for mode in boundary.modes))

    def weighted_sum(value: Value, margin: int = 0, times_offset_along: int | None = None) -> Value:
        factors = [_bell(reach[axis] + margin, axis == times_offset_along) for axis in axes]
        stencil = Stencil.product(factors, axes, [0] * len(axes))
        context.hold(stencil)
        # An FFT would lose a small sum in its rounding.
        return context.graph.add(Linear(stencil, nothing_beyond, "separable"), value)

    def difference(axis: int, anchor: int) -> Value:
        stencil = Stencil((axis,), (anchor,), [np.array([-1.0, 1.0])])
        return context.graph.add(Linear(stencil, nothing_beyond.with_cval(math.nan), "separable"), source)

    values, valid = _sum_and_count(context, source)
    sums = [weighted_sum(values), weighted_sum(valid)]
    for axis in axes:
        differences, pairs = _sum_and_count(context, difference(axis, 0), difference(axis, 1))
        offsets = weighted_sum(valid, times_offset_along=axis)
        sums += [offsets, weighted_sum(differences, _SLOPE_MARGIN), weighted_sum(pairs, _SLOPE_MARGIN)]
    return context.graph.add(PlaneFill(), source, *sums)


def filled_for_cancelling(
    context: Context, spec: FilterSettings, source: Value, smoothing: Stencil, boundary: Boundary
) -> Value:
    """Fill the source's holes for weights that cancel. Slopes continue into the holes if the weights are short."""
    reach = smoothing.reach(len(context.axes))
    if not 0 < max(reach) <= _STENCIL_REACH:
        return filled(context, spec, source, smoothing, boundary)
    return filled_with_planes(context, source, reach, boundary)


gain_of.register(PlaneFill, lambda step: 1.0)


@exact_results.register
def _plane_fill(step: PlaneFill, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    given, (total, size), count, *by_axis = (source(region) for source in sources)
    for offsets, differences, pairs in zip(by_axis[0::3], by_axis[1::3], by_axis[2::3]):
        divisor = np.where(pairs.values > 0, pairs.values, np.inf)
        total = total - offsets.values * differences.values / divisor
        size = size + np.abs(offsets.values) * differences.size / divisor
    holes = np.isnan(given.values)
    return [
        Exact(np.where(holes, total / count.values, given.values), np.where(holes, size / count.values, given.size))
    ]
