"""Brings a mask into the frame of a deskewed result.

A mask of the skewed stack is deskewed as the stack was. An extra input of another shape was drawn on the deskewed
volume or on its projection, and so is laid over the result.
"""

from __future__ import annotations

import math

from haloconv.axes.axis import label, spatial
from haloconv.base.amounts import format_shape
from haloconv.steps.context import Context
from haloconv.steps.graph import Graph
from haloconv.steps.kinds.resample import toward
from haloconv.steps.resampled import resampled
from haloconv.steps.resolution import ancestors_of
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap, GridMap
from haloconv_workers.core.region import ceil_div
from haloconv_workers.program import INPUT, Value
from haloconv_workers.steps.deskewing import Deskew, MaskDeskew
from haloconv_workers.steps.unpack import Unpack

_SAME_SIZE = 1e-3
"""The share by which files round a voxel size."""
_FOR_COARSE_STACK = (
    "For a coarser mask of the stack, add the step resample: {{like: input, order: 0}} with of: {name}, and give that "
    "step's name as where."
)


def _deskewed_value(graph: Graph, value: Value) -> Value | None:
    """The result of the `Deskew` that a value is computed from, if there is one."""
    nodes = graph.nodes
    computed = (own for own in ancestors_of([value], nodes) if own.node != INPUT)
    return max((own for own in computed if isinstance(nodes[own.node].step, Deskew)), default=None)


def _stored_input(graph: Graph, mask: Value) -> Value | None:
    """The extra input that a mask is, if no step does more with it than to unpack it."""
    if mask.node != INPUT and isinstance(graph.nodes[mask.node].step, Unpack):
        (mask,) = graph.nodes[mask.node].sources
    readers = [step for step, sources in graph.nodes if mask in sources]
    is_extra = mask.node == INPUT and mask.position > 0
    return mask if is_extra and all(isinstance(step, Unpack) for step in readers) else None


def _factor(own: ValueGrid, like: ValueGrid, axis: int) -> int | None:
    """The number of the result's voxels that one of the mask's spans along an axis, or None if they don't line up."""
    length, wanted = own.shape[axis], like.window.shape[axis]
    if length == 1:
        return wanted
    size, result_size = own.axes[axis].spacing, like.axes[axis].spacing
    ratio = size and result_size and size.in_units_of(result_size)
    if ratio and math.isclose(ratio, round(ratio), rel_tol=_SAME_SIZE) and ceil_div(wanted, round(ratio)) == length:
        return round(ratio)
    return 1 if length == wanted else None


def _laid_over(name: str, own: ValueGrid, like: ValueGrid, axes: set[int]) -> ValueGrid:
    """The grid of a mask that covers the result along these axes, with the result's voxels or with boxes of them."""
    maps = []
    for axis in range(len(like.shape)):
        if axis not in axes and own.shape[axis] > 1:
            on_input = AxisMap(like.map.matrix[axis][axis], like.map.offset[axis])
            maps.append(
                AxisMap(own.map.matrix[axis][axis] / on_input.scale, on_input.position_of(own.map.offset[axis]))
            )
        elif factor := _factor(own, like, axis):
            maps.append(AxisMap(factor, like.window.start[axis]))
        else:
            raise JobError(
                f"along {label(own.axes, axis)}, {name} ({format_shape(own.shape)}) has neither the voxels of the "
                f"skewed stack, nor those of the deskewed result ({format_shape(like.window.shape)}).",
                "A coarser mask of the result needs a voxel size that is a multiple of the result's. "
                + _FOR_COARSE_STACK.format(name=name),
            )
    return like.then(GridMap.along_axes(own.shape, *zip(*maps)))


def in_frame_of(context: Context, name: str, mask: Value, result: Value) -> Value:
    """The mask, on a grid that is not sheared against the result's. Raises JobError."""
    graph = context.graph
    own = graph.grid(mask)
    deskewed = _deskewed_value(graph, result)
    stored = _stored_input(graph, mask)
    if own.is_unplaced and (deskewed is None or stored is None):
        raise JobError(
            f"{name} hasn't the shape of the skewed stack, so it is taken for a mask of the deskewed volume. But a "
            "step reads it, or this result is not deskewed.",
            _FOR_COARSE_STACK.format(name=name),
        )
    if deskewed is None or not any(axis.skew for axis in own.axes):
        return mask
    step, (stack,) = graph.nodes[deskewed.node]
    assert isinstance(step, Deskew)
    if own.is_unplaced and stored:
        whole = graph.grids[Value(INPUT)].shape
        axes = {*step.slant.axes, *(axis for axis in spatial(own.axes) if own.shape[axis] not in (1, whole[axis]))}
        graph.grids[stored] = graph.grids[mask] = _laid_over(name, own, graph.grid(result), axes)
        return mask
    source, new_axes, grid = toward(context, mask, graph.grid(stack))
    on_stack = resampled(context, source, new_axes, order=0, grid=grid, is_mask=True)
    return graph.add(MaskDeskew(step.slant, step.size), on_stack, grid=graph.grid(deskewed))
