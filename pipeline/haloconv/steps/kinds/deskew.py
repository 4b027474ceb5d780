"""`deskew`: a skewed stack on a rectangular grid."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple

import numpy as np

from haloconv.axes import per_axis
from haloconv.axes.axis import Axes, skewed_axis, spatial
from haloconv.axes.skew import Skew
from haloconv.settings.fields import AnyCase, Model, Spacings
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.quantity import Effect, effect_of
from haloconv.steps.resampled import NewAxis, check_result_shape, resampled
from haloconv.steps.value_grid import ValueGrid, moved_axis
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.interpolation import Slant, Slope
from haloconv_workers.core.layout import Array
from haloconv_workers.program import Value
from haloconv_workers.steps.binning import Bin
from haloconv_workers.steps.deskewing import Deskew

_ROUNDING = 1e-9
"""A computed number of voxels is a whole number if it is this near to one."""


class DeskewSettings(Model):
    to: Annotated[Literal["sample", "coverslip"], AnyCase] = "sample"
    """`sample` keeps the planes level, and shifts them. `coverslip` also rotates the stack, so that the scan lies in
    the y-x plane. That is much smaller for a long scan."""
    voxel_size: Spacings = None
    """The result's voxel size. By default the pixels keep their size, and z gets the distance between the planes, or
    for `coverslip` the pixel size."""


class _Stack(NamedTuple):
    """A skewed stack. Its pairs are for the planes and for the columns, and its lengths count in columns."""

    axes: tuple[int, int]
    skew: Skew
    step: float
    size: tuple[int, int]
    start: tuple[float, float]
    """The indices that the first voxel would have if the job had selected the whole stack."""

    @classmethod
    def of(cls, grid: ValueGrid, planes: int, skew: Skew) -> _Stack:
        axes = planes, skew.along
        first_plane, first_column = (grid.map.offset[axis] / grid.map.matrix[axis][axis] for axis in axes)
        size = grid.shape[planes], grid.shape[skew.along]
        return cls(axes, skew, per_axis.step_in_columns(grid.axes, planes), size, (first_plane, first_column))


def _whole_where_near(numbers: Array) -> Array:
    return np.where(np.abs(numbers - np.rint(numbers)) < _ROUNDING, np.rint(numbers), numbers)


def _deskew_step(stack: _Stack, placing: Array, voxel: Array) -> Deskew:
    """The step onto voxels of this size. `placing` is the matrix from a plane and a column to the result's axes.

    The voxels lie at whole multiples of their size from the whole stack's first voxel, so no selection moves them.
    """
    in_voxels = placing / voxel[:, None]
    corners = [[plane, column] for plane in (0, stack.size[0] - 1) for column in (0, stack.size[1] - 1)]
    placed = _whole_where_near(np.add(corners, stack.start) @ in_voxels.T)
    (bottom, left), (top, right) = placed.min(axis=0), placed.max(axis=0)
    check_result_shape(tuple(int(min(length, 2.0**62)) + 1 for length in (top - bottom, right - left)))
    # A layer beyond the outermost centres might hold only holes.
    first = math.ceil(bottom), math.floor(left)
    size = max(1, math.floor(top) + 1 - first[0]), math.ceil(right) + 1 - first[1]
    back = np.linalg.inv(in_voxels)
    plane, column = _whole_where_near(np.column_stack([back @ first - stack.start, back])).tolist()
    shear = stack.step * stack.skew.cosine
    return Deskew(Slant(stack.axes, Slope(*plane), Slope(*column), shear, stack.size), size)


def _asked_sizes(context: Context, spec: DeskewSettings, stack: _Stack) -> dict[int, float]:
    """The sizes that `voxel_size` gives: in columns along the two axes of the skew, and in rows along the third."""
    if spec.voxel_size is None:
        return {}
    chosen = spatial(context.axes)
    with context.at("voxel_size"):
        return {
            axis: per_axis.in_pixels(context.axes, stack.axes[1] if axis in stack.axes else axis, size, context.volume)
            for axis, size in zip(chosen, context.line_up(spec, "voxel_size", chosen, None))
            if size is not None
        }


def _deskewed_axes(axes: Axes, stack: _Stack, step: Deskew, voxel: Array) -> Axes:
    planes, columns = stack.axes
    scales = {planes: voxel[0] / stack.step, columns: voxel[1]}
    lengths = dict(zip(stack.axes, step.size))
    return tuple(
        moved_axis(own, AxisMap(float(scales[axis])), lengths[axis])._replace(skew=None) if axis in scales else own
        for axis, own in enumerate(axes)
    )


def _averaged(context: Context, value: Value, factors: dict[int, int]) -> Value:
    boxes = tuple(factors.get(axis, 1) for axis in range(len(context.axes)))
    return context.graph.add(Bin(boxes), value) if max(boxes) > 1 else value


def _build(context: Context, spec: DeskewSettings) -> Built:
    source = context.source()
    if not (found := skewed_axis(context.axes)):
        raise JobError(
            "the step's source is not skewed.",
            "Give input.skew, as in {angle: 32.45deg, along: x}, and deskew only once.",
            context.where(""),
        )
    planes, skew = found
    source = context.cropped(source, (planes, skew.along))
    grid = context.graph.grid(source)
    stack = _Stack.of(grid, planes, skew)
    placing = skew.to_sample(stack.step) if spec.to == "sample" else skew.to_coverslip(stack.step)
    natural = np.array([placing[0, 0] if spec.to == "sample" else 1, 1])
    asked = _asked_sizes(context, spec, stack)
    voxel = np.array([asked.pop(axis, size) for axis, size in zip(stack.axes, natural)])
    # A voxel that is several times the natural size is the mean of finer ones, so that no bead falls between voxels.
    factors = np.clip(np.floor(voxel / natural + _ROUNDING), 1, None)
    with context.at("voxel_size"):
        step = _deskew_step(stack, placing, voxel / factors)
        later = step.grid_map(grid.shape)
        check_result_shape(later.shape)
        if (factors > step.size).any():
            raise JobError("a voxel would be larger than the whole stack.", "Check the unit.")
        deskewed = grid.then(later, _deskewed_axes(grid.axes, stack, step, voxel / factors))
        result = context.graph.add(step, source, grid=deskewed)
        result = _averaged(context, result, dict(zip(stack.axes, map(int, factors))))
        rows = {axis: scale for axis, scale in asked.items() if scale != 1}
        result = context.cropped(result, rows)
        lengths = context.graph.grid(result).shape
        result = resampled(context, result, {axis: NewAxis.of_voxels(rows[axis], lengths[axis]) for axis in rows})
    sizes = [str(context.graph.grid(result).axes[axis].spacing) for axis in spatial(context.axes)]
    return Built(result, {"to": spec.to, "voxel_size": sizes})


@effect_of.register
def _effect(step: Deskew) -> Effect:
    return Effect("same", stays_in_range=True, makes_holes=True)


DESKEW = StepKind(DeskewSettings, _build, "Puts a skewed light-sheet stack on a rectangular grid.", changes_grid=True)
