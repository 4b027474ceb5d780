"""`resample`: interpolation onto other voxels."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import model_validator

from haloconv.axes import per_axis
from haloconv.axes.axis import assumptions, label
from haloconv.settings.fields import Model, OptionalLengths
from haloconv.steps.combined_units import keeps_unit_when_interpolated
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.input_beams import check_one_beam
from haloconv.steps.kind import StepKind
from haloconv.steps.resampled import NewAxis, resampled
from haloconv.steps.single_times import check_several_times
from haloconv.steps.syntax import parse_reference
from haloconv.steps.value_grid import ValueGrid
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap, GridMap
from haloconv_workers.core.region import Region
from haloconv_workers.program import Value
from haloconv_workers.steps.crop import Crop


class ResampleSettings(Model):
    voxel_size: OptionalLengths = None
    """The size of the new voxels, with a unit or as a number of old voxels. Give this or `like`."""
    like: str | None = None
    """Whose grid the result gets: `input`, an extra input or an earlier result. An axis along which that has one voxel
    stays as it is."""
    order: Literal[0, 1] = 1
    """1 interpolates linearly. 0 takes the nearest voxel and keeps the dtype, as labels and flags need."""

    @model_validator(mode="after")
    def _one_grid(self) -> Self:
        if (self.voxel_size is None) == (self.like is None):
            raise JobError("the new grid comes from either voxel_size or like.", "Give one of the two.")
        return self


def _scales(context: Context, spec: ResampleSettings) -> dict[int, float]:
    """The new voxels' size in old voxels, for each axis along which that changes."""
    with context.at("voxel_size"):
        chosen = per_axis.axes_of_sizes(context.axes, spec.voxel_size, None, 1)
        if not isinstance(spec.voxel_size, dict):
            guesses = assumptions(context.axes, chosen)
            context.notes.assumptions += guesses
            context.notes.warnings += guesses
        sizes = dict(zip(chosen, context.line_up(spec, "voxel_size", chosen, 1)))
        # One size for all axes leaves a single plane as it is.
        is_one_size = not isinstance(spec.voxel_size, dict) and not per_axis.is_list(spec.voxel_size)
        scales = {
            axis: float(per_axis.in_pixels(context.axes, axis, size, context.volume))
            for axis, size in sizes.items()
            if not (is_one_size and context.axes[axis].is_single)
        }
        if 0 in scales.values():
            raise JobError("a voxel size is 0.", "Give sizes above 0.")
    return {axis: scale for axis, scale in scales.items() if scale != 1}


def _without_repeats(context: Context, source: Value, axes: list[int]) -> Value:
    """The source without the columns that repeat its first ones, as those of longitudes from 0 to 360 inclusive do."""
    grid = context.graph.grid(source)
    periods = {axis: meridians.period for axis in axes if (meridians := grid.axes[axis].meridians)}
    shape = tuple(periods.get(axis) or length for axis, length in enumerate(grid.shape))
    return source if shape == grid.shape else context.graph.add(Crop(Region.whole(shape)), source)


def _between(source: ValueGrid, like: ValueGrid) -> tuple[AxisMap, ...]:
    """How each axis of `like` lies on the source's."""
    try:
        return like.map.relative_to(source.map).axes
    except ValueError:
        cause = "one of the two grids is skewed or rotated against the other."
        raise JobError(cause, "Give both the same deskew step first.") from None


def _changed_axes(source: ValueGrid, like: ValueGrid) -> list[int]:
    """The axes along which the source is not on the grid `like`. An axis that `like` lacks, or has reduced, stays."""
    between = GridMap.along_axes(like.shape, *zip(*_between(source, like)))
    return [axis for axis, length in enumerate(like.shape) if length > 1 and not between.keeps(axis, source.shape)]


def _onto(source: ValueGrid, like: ValueGrid, new_axes: dict[int, NewAxis]) -> ValueGrid:
    """The source's grid with these axes from `like`."""
    kept = (NewAxis(AxisMap(), length, span) for length, span in zip(source.shape, source.window.spans))
    maps, shape, spans = zip(*(new_axes.get(axis, own) for axis, own in enumerate(kept)))
    axes = tuple((like if axis in new_axes else source).axes[axis] for axis in range(len(shape)))
    return ValueGrid(axes, source.map.then(GridMap.along_axes(shape, *zip(*maps))), Region.of(spans))


def _check_within_ends(source: ValueGrid, like: ValueGrid, axis: int, new: NewAxis) -> None:
    """Refuse a regional source that crosses the stored ends of a longitude. Its part beyond them would be lost."""
    if not like.axes[axis].spans_globe or source.axes[axis].spans_globe or source.shape[axis] < 3:
        return
    if not all(0 <= new.map.position_of(inner) <= new.length for inner in (1, source.shape[axis] - 1)):
        raise JobError(
            f"the source is regional, and crosses the stored ends of the longitude {label(like.axes, axis)}.",
            "Store the global grid with its ends elsewhere, as from -180 to 180 in place of 0 to 360.",
        )


def toward(context: Context, source: Value, like: ValueGrid) -> tuple[Value, dict[int, NewAxis], ValueGrid]:
    """The value to resample, its new axes and its new grid, for a source that is to lie on the grid `like`."""
    changed = _changed_axes(context.graph.grid(source), like)
    source = _without_repeats(context, source, changed)
    maps = _between(context.graph.grid(source), like)
    new_axes = {axis: NewAxis(maps[axis], like.shape[axis], like.window.spans[axis]) for axis in changed}
    for axis, new in new_axes.items():
        _check_within_ends(context.graph.grid(source), like, axis, new)
    return source, new_axes, _onto(context.graph.grid(source), like, new_axes)


def _check_interpolable(context: Context, source: Value, axes: list[int]) -> None:
    """Refuse to blend entries that are no neighbours. A single entry is only repeated."""
    blended = [axis for axis in axes if not context.axes[axis].is_single]
    for axis in blended:
        if context.axes[axis].kind == "channel" and not context.axes[axis].is_inferred:
            raise JobError(
                f"this would interpolate between the channels along {label(context.axes, axis)}.",
                "Leave that axis as it is, or select the same channels in both.",
            )
    check_one_beam(context, source, blended)


def _meaning(spec: ResampleSettings, new_axes: dict[int, NewAxis]) -> dict[str, Any]:
    changed = sorted(new_axes)
    meaning = {
        "axes": changed,
        "lengths": [new_axes[axis].length for axis in changed],
        "scale": [float(new_axes[axis].map.scale) for axis in changed],
        "offset": [float(new_axes[axis].map.offset) for axis in changed],
        "interpolation": "linear" if spec.order else "nearest",
    }
    return meaning if spec.like is None else {"like": str(parse_reference(spec.like))} | meaning


def _build(context: Context, spec: ResampleSettings) -> Built:
    source = context.source()
    grid = None
    if spec.like is None:
        key = "voxel_size"
        scales = _scales(context, spec)
        with context.at(key):
            check_several_times(context.axes, list(scales), context.volume)
        source = _without_repeats(context, context.cropped(source, scales), list(scales))
        lengths = context.graph.grid(source).shape
        new_axes = {axis: NewAxis.of_voxels(scale, lengths[axis]) for axis, scale in scales.items()}
    else:
        key = "like"
        like = context.graph.grid(context.named(key, spec.like))
        with context.at(key):
            source, new_axes, grid = toward(context, source, like)
    with context.at(key):
        _check_interpolable(context, source, list(new_axes))
        resized = [axis for axis, new in new_axes.items() if abs(new.map.scale) != 1]
        keeps_unit = keeps_unit_when_interpolated(context, source, resized)
        result = resampled(context, source, new_axes, spec.order, keeps_unit, grid)
    return Built(result, _meaning(spec, new_axes))


RESAMPLE = StepKind(
    ResampleSettings,
    _build,
    "Interpolates onto voxels of another size, or onto the grid of another image.",
    changes_grid=True,
)
