"""The parts common to steps whose sizes are distances on the Earth: their axes, their passes, and holes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from haloconv.axes import ground
from haloconv.base import limits
from haloconv.steps.context import Context
from haloconv.steps.settings import FilterSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.graticule import Meridians, Parallels
from haloconv_workers.core.row_weights import RowWeights
from haloconv_workers.program import Value
from haloconv_workers.steps.by_row import ByRow
from haloconv_workers.steps.expression import Expression, Tree, source_tree

Mean = Callable[[Value, Boundary], Value]
"""Adds the nodes of a weighted mean to the graph. Holes spread through it."""

_LONGEST_DISTANCE = 1e9
"""The longest size that a step may have, in metres."""
_ROUNDING = 1e-6
"""The allowance by which a share of exactly `min_weight` passes, whichever way it was rounded."""


def varying_distances(context: Context, chosen: Sequence[int], sizes: Sequence[Any]) -> dict[int, float]:
    """The sizes that are distances on the Earth, in metres by axis. Raises JobError.

    It is empty if each is the same number of pixels everywhere, so that the grid may be taken as flat.
    """
    axes = context.axes
    given = {axis: size for axis, size in zip(chosen, sizes) if not axes[axis].is_single}
    found = {axis: metres for axis, size in given.items() if (metres := ground.in_metres(axes, axis, size))}
    if all(ground.one_pixel_size(axes, axis) for axis in found):
        return {}
    if max(found.values()) > _LONGEST_DISTANCE:
        raise JobError("the size is many times that of the Earth.", "Check its unit.")
    return found


class Globe(NamedTuple):
    """The axes of a volume that lie on the Earth."""

    context: Context
    row_axis: int
    parallels: Parallels
    column_axis: int | None
    meridians: Meridians | None

    @classmethod
    def of(cls, context: Context) -> Globe:
        row_axis, parallels = ground.latitude_axis(context.axes)
        others = [i for i in reversed(range(len(context.axes))) if i != row_axis]
        # Without longitudes, any other axis serves as the one that the engines work along.
        column_axis = next((i for i in others if context.axes[i].meridians), others[0] if others else None)
        meridians = None if column_axis is None else context.axes[column_axis].meridians
        return cls(context, row_axis, parallels, column_axis, meridians)

    def check(self, spec: FilterSettings, key: str, passes: Sequence[RowWeights]) -> None:
        with self.context.at("method"):
            if spec.method.endswith("fft"):
                raise JobError(f"{spec.method} needs the same kernel at every latitude.", "Use method auto.")
        self.check_reach(key, passes)

    def check_reach(self, key: str, passes: Sequence[RowWeights]) -> None:
        """Refuse windows that reach over too many pixels."""
        with self.context.at(key):
            if 2 * max((max(weights.reach) for weights in passes), default=0) >= limits.WEIGHTS_LENGTH:
                raise JobError(
                    f"this reaches over more than {limits.WEIGHTS_LENGTH:,} pixels along an axis.",
                    "Check its unit, or filter a coarser level.",
                )

    def through(self, source: Value, passes: Sequence[RowWeights], boundary: Boundary) -> Value:
        for weights in passes:
            if any(weights.reach) or not weights.averages:
                source = self.context.graph.add(ByRow(weights, self.row_axis, self.column_axis, boundary), source)
        return source


def _number(value: float) -> Tree:
    return Tree("number", (), value)


def mean_across_holes(
    context: Context, spec: FilterSettings, source: Value, boundary: Boundary, mean: Mean, variance: Mean | None = None
) -> Value:
    """A mean of the values that are there, as `Gaps` takes it on a flat grid, unless holes are to propagate.

    If `variance` applies the mean's weights squared, the source holds variances, and the result is the mean's variance.
    """
    weighted_sum = variance or mean
    if spec.nan == "propagate":
        return weighted_sum(source, boundary)
    context.notes.keeps_holes = True
    graph = context.graph
    is_hole = Tree("isnan", (source_tree(0),))
    trees = (Tree("where", (is_hole, _number(0), kept)) for kept in (source_tree(0), _number(1)))
    values, valid = graph.add_several(Expression(tuple(trees)), source)
    is_valid_beyond = boundary.has_constant and not math.isnan(boundary.cval)
    total = weighted_sum(values, boundary.with_cval(boundary.cval if is_valid_beyond else 0.0))
    share = mean(valid, boundary.with_cval(float(is_valid_beyond)))
    least = max(spec.min_weight - _ROUNDING, spec.min_weight / 2)
    is_scarce = Tree("less", (source_tree(2), _number(least)))
    divisor = Tree("square", (source_tree(2),)) if variance else source_tree(2)
    result = Tree("where", (is_scarce, _number(math.nan), Tree("divide", (source_tree(1), divisor))))
    if spec.nan == "preserve":
        result = Tree("where", (is_hole, _number(math.nan), result))
    return graph.add(Expression((result,)), source, total, share)
