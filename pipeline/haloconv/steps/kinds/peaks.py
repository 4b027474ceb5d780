"""`peaks`: a table of the voxels that are the greatest in their window."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator

from haloconv.axes import ground, per_axis
from haloconv.axes.axis import assumptions
from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.settings.fields import Lengths, Model, Number
from haloconv.steps import peaks_reference  # noqa: F401
from haloconv.steps.context import Context
from haloconv.steps.graph import Built, Several, TableResult
from haloconv.steps.input_beams import units_of
from haloconv.steps.kind import StepKind
from haloconv.steps.quantity import Effect, effect_of
from haloconv.steps.settings import AxisList
from haloconv.steps.sphere import varying_distances
from haloconv.steps.syntax import parse_reference
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.program import Value
from haloconv_workers.steps.peaks import Peaks

VALUE = "value"
"""The name of the column that has the peaks' own values."""
_ROUNDING = 1e-9
"""A window that ends within this share of a voxel's centre holds that voxel."""


def _threshold(value: float) -> float:
    if not value < math.inf:
        raise JobError(f"no value is above {value}.", "Give a number.")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _checked_reference(text: str) -> str:
    return str(parse_reference(text))


class PeaksSettings(Model):
    above: Annotated[Number, AfterValidator(_threshold)]
    """The threshold. A peak is greater than this."""
    size: Lengths = 3.0
    """The sides of the window in which a peak is the greatest voxel."""
    measure: Annotated[tuple[Annotated[str, AfterValidator(_checked_reference)], ...], BeforeValidator(_as_list)] = ()
    """The names of inputs and earlier results. Each gives a column, with its value at each peak."""
    axes: AxisList = None
    """The axes along which the window reaches, by name or position. By default they are the spatial axes."""


def _centred(voxels: Array, length: int) -> Array:
    """The side of a window that has each voxel whose centre lies within half of a size, in voxels."""
    return 2 * np.floor(np.minimum(voxels / 2 + _ROUNDING, length - 1)).astype(int) + 1


def _side(context: Context, axis: int, size: float | Quantity, length: int) -> Array:
    if isinstance(size, Quantity):
        return _centred(per_axis.in_pixels(context.axes, axis, size, context.volume), length) if length > 1 else 1
    if size < 1 or size % 1:
        raise JobError(f"{size:g} is not a whole number of voxels, of at least 1.", "Round it, or give it a unit.")
    return int(min(size, 2 * length - 1))


def _side_on_earth(context: Context, axis: int, metres: float, length: int) -> Array:
    """The side along an axis for each row of latitude."""
    _, parallels = ground.latitude_axis(context.axes)
    rows = np.arange(parallels.length)
    meridians = context.axes[axis].meridians
    with np.errstate(divide="ignore"):
        voxels = metres / np.abs(parallels.radii(rows) * meridians.step if meridians else parallels.heights(rows))
    return _centred(voxels, length)


def _step(context: Context, spec: PeaksSettings, source: Value) -> Peaks:
    axes = context.axes
    shape = context.graph.grid(source).shape
    with context.at("axes"):
        listed = None if spec.axes is None else per_axis.listed_axes(axes, spec.axes)
    with context.at("size"):
        chosen = per_axis.axes_of_sizes(axes, spec.size, listed, 1)
        sizes = context.line_up(spec, "size", chosen, 1)
        distances = varying_distances(context, chosen, sizes)
        row_axis = ground.latitude_axis(axes)[0] if distances else None
        sides = np.ones((1 if row_axis is None else shape[row_axis], len(axes)), int)
        periods = [0] * len(axes)
        for axis, size in zip(chosen, sizes):
            side = _side_on_earth if axis in distances else _side
            sides[:, axis] = side(context, axis, distances.get(axis, size), shape[axis])
            if (meridians := axes[axis].meridians) and meridians.period and sides[:, axis].max() > 1:
                periods[axis] = meridians.period
                sides[:, axis] = np.minimum(sides[:, axis], meridians.period | 1)
        largest = max(sides.tolist(), key=math.prod)
        if math.prod(largest) > limits.WINDOW:
            cause = f"the window spans {format_shape(largest)} voxels, over the limit of {limits.WINDOW:,}."
            raise JobError(cause, "Use a smaller window, or bin the volume first.")
    if listed is None and not isinstance(spec.size, Mapping):
        guesses = assumptions(axes, chosen)
        context.notes.assumptions += guesses
        context.notes.warnings += guesses
    if max(largest) == 1 and any(isinstance(size, Quantity) for size in sizes):
        context.notes.warnings.append(
            f"{context.where('size')}: the window holds no neighbour, so every voxel above the threshold is a peak."
        )
    return Peaks(spec.above, tuple(map(tuple, sides.tolist())), tuple(periods), row_axis)


def _measured(context: Context, spec: PeaksSettings, source: Value) -> dict[str, Value]:
    """The measured results by their names, on the source's grid."""
    measured = {}
    for name in spec.measure:
        if name == VALUE or name in measured:
            remedy = "Name each result once, and none of them value."
            raise JobError(f'the table would have two columns named "{name}".', remedy, context.where("measure"))
        searched, measured[name] = context.aligned(
            {"the searched result": source, name: context.named("measure", name)}, "measure"
        )
        if searched != source:
            raise JobError(
                f"{name} has several values for each voxel of the result that is searched.",
                "Reduce it along the same axes first.",
                context.where("measure"),
            )
    return measured


def _build(context: Context, spec: PeaksSettings) -> Built:
    source = context.source()
    step = _step(context, spec, source)
    measured = _measured(context, spec, source)
    units = units_of(context)
    table = TableResult(
        Several({VALUE: context.graph.add(step, source), **measured}),
        tuple(units.get(value, "") for value in (source, *measured.values())),
    )
    sides = [list(own) for own in dict.fromkeys(step.sides)]
    return Built(table, {"above": repr(spec.above), "size": sides, "measure": list(spec.measure)})


effect_of.register(Peaks, lambda step: Effect("same", keeps_beam=True, stays_in_range=True, makes_holes=True))

PEAKS = StepKind(
    PeaksSettings, _build, "Lists the local maxima in a table, to find cells, spots or sources.", gives_table=True
)
