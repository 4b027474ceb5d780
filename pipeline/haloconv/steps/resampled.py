"""Adds the nodes that bring a value onto a stretched and moved grid: a smoothing, and then an interpolation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from haloconv.axes import per_axis
from haloconv.axes.axis import label
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.steps import interpolation_reference  # noqa: F401
from haloconv.steps.context import Context
from haloconv.steps.gaussian_factor import gaussian_factor
from haloconv.steps.quantity import Effect, effect_of
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.boundary import Boundary, Mode
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.interpolation import SNAP
from haloconv_workers.core.region import Shape
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import INPUT, Value
from haloconv_workers.steps.binning import Bin
from haloconv_workers.steps.gaps import Smoothing
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.resampling import Resample, ResampledAxis

_TRUNCATE = 4.0
_LEAST_VALID_SHARE = 0.5
"""A smoothed voxel is a hole if less of its weight is valid, so that the edge of a hole stays where it is."""


class NewAxis(NamedTuple):
    """One axis of the grid that a value is resampled to."""

    map: AxisMap
    length: int
    window: tuple[int, int]
    """The span of the axis that the job's selection covers."""

    @classmethod
    def of_voxels(cls, scale: float, source_length: int) -> NewAxis:
        """Voxels `scale` times as long, from the source's first face on and as nearly as possible to its last."""
        length = max(1, round(min(source_length / scale, 2.0 * limits.AXIS_LENGTH)))
        return cls(AxisMap(scale), length, (0, length))


def check_result_shape(shape: Shape) -> None:
    """Refuse a grid that is larger than an input may be."""
    if max(shape) > limits.AXIS_LENGTH or math.prod(shape) > limits.VOXELS:
        raise JobError(
            f"the result would be {format_shape(shape)}, over the limit of 2^40 voxels along an axis and 2^60 in all.",
            "Check the voxel sizes and their units.",
        )


def _source_end(context: Context, value: Value, axis: int) -> float:
    """The position of a value's far face along an axis. The last voxel ends early if `bin` cut its box short."""
    nodes = context.graph.nodes
    length = context.graph.grid(value).shape[axis]
    while value.node != INPUT:
        step, (value, *_) = nodes[value.node]
        volume = context.graph.grid(value).shape
        if not step.grid_map(volume).keeps(axis, volume):
            return volume[axis] / step.factors[axis] if isinstance(step, Bin) else length
    return length


def _covered(context: Context, axis: int, new: NewAxis, source_end: float) -> tuple[int, int]:
    """The span of the new voxels that overlap the source by at least half of the smaller voxel.

    Beyond the job's selection the outermost values go on, so that later filters meet no holes there.
    """
    margin = max(0.0, (abs(new.map.scale) - 1) / 2) + SNAP
    low, high = sorted(new.map.position_of(face) - 0.5 for face in (-margin, source_end + margin))
    start, stop = math.ceil(low), math.floor(high) + 1
    if stop <= new.window[0] or start >= new.window[1]:
        raise JobError(
            f"the two grids don't overlap along {label(context.axes, axis)}, so the result would hold only holes.",
            "Check the coordinates of both.",
        )
    return start if start > new.window[0] else 0, stop if stop < new.window[1] else new.length


def _resampled_axis(context: Context, source: Value, axis: int, new: NewAxis) -> ResampledAxis:
    own = context.graph.grid(source)
    length = own.shape[axis]
    end = _source_end(context, source, axis)
    wraps = own.axes[axis].spans_globe
    covered = (0, new.length) if wraps or length == 1 else _covered(context, axis, new, end)
    return ResampledAxis(axis, new.map, new.length, length, end, covered, wraps)


def _smoothed(context: Context, source: Value, axes: Sequence[ResampledAxis]) -> Value:
    """The source under a Gaussian along the axes that get coarser. Its sigma is scikit-image's."""
    sigmas = {own.axis: (abs(own.map.scale) - 1) / 2 for own in axes if own.source_length > 1}
    factors = {axis: gaussian_factor(sigma, 0, _TRUNCATE) for axis, sigma in sigmas.items()}
    if not (factors := {axis: factor for axis, factor in factors.items() if factor.size > 1}):
        return source
    per_axis.check_rank(context.axes, list(factors), [factor.size for factor in factors.values()])
    stencil = Stencil.product(list(factors.values()), list(factors), [0] * len(factors))
    context.hold(stencil)
    wrapping = {own.axis for own in axes if own.wraps}
    modes: list[Mode] = ["wrap" if axis in wrapping else "reflect" for axis in range(len(context.axes))]
    linear = Linear(stencil, Boundary(tuple(modes)), "auto" if stencil.size <= limits.WEIGHTS else "separable")
    return context.graph.add(Smoothing(linear, _LEAST_VALID_SHARE, preserve=False), source)


def resampled(
    context: Context,
    source: Value,
    new_axes: Mapping[int, NewAxis],
    order: int = 1,
    keeps_unit: bool = True,
    grid: ValueGrid | None = None,
    is_mask: bool = False,
) -> Value:
    """The source with these axes in place of its own. By default the result's `grid` follows from them."""
    if not new_axes:
        return source
    # Axes that get coarser come first, which keeps the arrays between the passes small. The last pass is then the
    # largest, and is along a slow axis, where it blends whole rows.
    in_turn = sorted(new_axes, key=lambda axis: (abs(new_axes[axis].map.scale) <= 1, -axis))
    axes = tuple(_resampled_axis(context, source, axis, new_axes[axis]) for axis in in_turn)
    step = Resample(axes, order, keeps_unit, is_mask)
    check_result_shape(step.grid_map(context.graph.grid(source).shape).shape)
    return context.graph.add(step, _smoothed(context, source, axes) if order else source, grid=grid)


@effect_of.register
def _effect(step: Resample) -> Effect:
    quantity: Literal["same", "other"] = "same" if step.keeps_unit else "other"
    return Effect(quantity, keeps_beam=step.keeps_unit, stays_in_range=True, makes_holes=step.makes_holes)
