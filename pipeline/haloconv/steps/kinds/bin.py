"""`bin`: one statistic of each box of voxels, on a coarser grid."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from haloconv.axes import per_axis
from haloconv.axes.axis import assumptions, label
from haloconv.axes.units import Quantity
from haloconv.settings.fields import AnyCase, Lengths, Model
from haloconv.steps.combined_units import keeps_unit_when_combined
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.input_beams import check_one_beam
from haloconv.steps.kind import StepKind
from haloconv.steps.quantity import Effect, TakenStatistic, effect_of
from haloconv.steps.reference import Exact, Sampler, exact_results, with_fft_rounding
from haloconv.steps.settings import AxisList
from haloconv.steps.single_times import check_several_times
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, round_up
from haloconv_workers.steps.binning import Bin

_LARGEST_BOX = 1 << 28
"""The most voxels in a box. A block holds whole boxes."""


class BinSettings(Model):
    factor: Lengths
    """The sides of a box: whole numbers of voxels, or sizes with a unit, which are rounded to whole voxels."""
    statistic: Annotated[Literal["mean", "sum", "min", "max", "median"], AnyCase] = "mean"
    """What to take of each box. Holes are left out."""
    axes: AxisList = None
    """The axes to bin, by name or position. By default they are the spatial axes."""


def _factor(context: Context, axis: int, size: float | Quantity, length: int) -> int:
    """A size with a unit goes to the nearest number of voxels. No box is longer than its axis."""
    if not isinstance(size, Quantity) and (size < 1 or size % 1):
        remedy = "Give a whole number, or a size with a unit. For other voxel sizes, use the step resample."
        raise JobError(f"{size:g} is not a whole number of voxels, of at least 1.", remedy)
    if length <= 1:
        return 1
    return max(1, round(min(per_axis.in_pixels(context.axes, axis, size, context.volume), length)))


def _factors(context: Context, spec: BinSettings, lengths: Shape) -> Shape:
    with context.at("axes"):
        listed = None if spec.axes is None else per_axis.listed_axes(context.axes, spec.axes)
    with context.at("factor"):
        chosen = per_axis.axes_of_sizes(context.axes, spec.factor, listed, 1)
        sizes = dict(zip(chosen, context.line_up(spec, "factor", chosen, 1)))
        check_several_times(context.axes, [axis for axis in chosen if sizes[axis] != 1], context.volume)
        factors = tuple(_factor(context, axis, sizes.get(axis, 1), length) for axis, length in enumerate(lengths))
        if math.prod(factors) > _LARGEST_BOX:
            raise JobError(
                f"a box would have {math.prod(factors):,} voxels, and the most is {_LARGEST_BOX:,}.",
                "Use smaller boxes, or the step reduce for whole axes.",
            )
    if listed is None and not isinstance(spec.factor, dict):
        guesses = assumptions(context.axes, chosen)
        context.notes.assumptions += guesses
        context.notes.warnings += guesses
    if max(factors) == 1 and any(isinstance(size, Quantity) for size in sizes.values()):
        names = ", ".join(label(context.axes, axis) for axis in chosen)
        context.notes.warnings.append(
            f"{context.where('factor')}: a box is one voxel along {names}, so nothing is binned."
        )
    return factors


def _binned_axes(factors: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, factor in enumerate(factors) if factor > 1)


def _build(context: Context, spec: BinSettings) -> Built:
    source = context.source()
    factors = _factors(context, spec, context.graph.grid(source).window.shape)
    binned = _binned_axes(factors)
    check_one_beam(context, source, binned)
    keeps_unit = keeps_unit_when_combined(context, source, spec.statistic, binned)
    step = Bin(factors, statistic=spec.statistic, keeps_unit=keeps_unit)
    result = context.graph.add(step, context.cropped(source, binned))
    return Built(result, {"factor": list(factors), "statistic": spec.statistic})


@effect_of.register
def _effect(step: Bin) -> Effect:
    is_sum = step.statistic == "sum"
    binned = _binned_axes(step.factors)
    return Effect(
        "other" if not step.keeps_unit else "same units" if is_sum else "same",
        keeps_beam=step.keeps_unit,
        stays_in_range=not is_sum,
        statistic=TakenStatistic(step.statistic, binned) if binned else None,
    )


def _by_box(values: Array, factors: Shape, fill: float) -> Array:
    """The values with each box along a new last axis. Boxes that are cut short are filled up."""
    values = np.pad(values, [(0, round_up(n, f) - n) for n, f in zip(values.shape, factors)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(values, factors)[tuple(slice(None, None, f) for f in factors)]
    return windows.reshape(*windows.shape[: values.ndim], -1)


@exact_results.register
def _bin(step: Bin, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    axes = zip(region.spans, step.factors, volume)
    held = Region.of([(a * factor, min(b * factor, length)) for (a, b), factor, length in axes])
    is_linear = step.statistic in ("mean", "sum")
    values, sizes = sources[0](held) if is_linear else with_fft_rounding(sources[0], held)
    if step.hole is not None:
        values = np.where(values == step.hole, np.nan, values)
    values = _by_box(values * 1.0, step.factors, np.nan)
    sizes = _by_box(sizes, step.factors, 0)
    is_hole = np.isnan(values)
    sizes = np.where(is_hole & ~np.isinf(sizes), 0, sizes)
    counts = np.count_nonzero(~is_hole, -1)
    with warnings.catch_warnings(action="ignore"):
        results = getattr(np, f"nan{step.statistic}")(values, -1)
    size = sizes.sum(-1) if is_linear else sizes.max(-1)
    if step.statistic == "mean":
        size = size / np.maximum(counts, 1)
    return [Exact(np.where(counts, results, np.nan), size)]


BIN = StepKind(
    BinSettings, _build, "Shrinks the image, by taking one statistic of each box of voxels.", changes_grid=True
)
