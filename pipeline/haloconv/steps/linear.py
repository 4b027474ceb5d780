"""Makes the steps that correlate with one stencil, across holes if a job asks for that."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes import ground, per_axis
from haloconv.axes.axis import assumptions
from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.steps.context import Context
from haloconv.steps.settings import FilterSettings, WindowSettings
from haloconv.steps.single_times import check_several_times
from haloconv.steps.sphere import varying_distances
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear


def plain_linear(context: Context, spec: FilterSettings, stencil: Stencil, boundary: Boundary) -> Linear:
    """The step that correlates with a stencil and lets holes spread, whatever `spec` says of them."""
    context.hold(stencil)
    if stencil.size <= limits.WEIGHTS:
        return Linear(stencil, boundary, spec.method)
    if spec.method not in ("auto", "separable"):
        raise JobError(
            f"{spec.method} would need the whole {format_shape(stencil.shape)} kernel at once, over the limit of "
            f"{limits.WEIGHTS:,} values.",
            "Use method auto.",
            context.where("method"),
        )
    return Linear(stencil, boundary, "separable")


def averages(stencil: Stencil) -> bool:
    """Tell if the weights sum to at least half of their absolute sum, so that a result is a kind of mean."""
    return stencil.total > 0 and 2 * stencil.total >= math.prod(float(np.abs(part).sum()) for part in stencil.parts)


def linear_step(context: Context, spec: FilterSettings, stencil: Stencil, boundary: Boundary) -> UnaryStep:
    """The step that correlates with a stencil, and treats holes as `spec` says if the weights average.

    For any other weights, the caller fills the holes first.
    """
    step = plain_linear(context, spec, stencil, boundary)
    return across_holes(context, spec, step) if averages(stencil) else step


def across_holes(context: Context, spec: FilterSettings, step: Linear) -> UnaryStep:
    """The step as astropy applies it to data with holes, unless those are to propagate."""
    if spec.nan == "propagate":
        return step
    context.notes.keeps_holes = True
    return Gaps(step, spec.min_weight, spec.nan == "preserve")


def filter_meaning(context: Context, spec: FilterSettings, chosen: Sequence[int]) -> dict[str, Any]:
    """The part of a filter's meaning that comes from the keys that all filters share."""
    modes = [context.boundary(spec, chosen).modes[axis] for axis in chosen]
    meaning = {
        "mode": modes[0] if len(set(modes)) == 1 else modes,
        "cval": repr(spec.cval),
        "method": spec.method,
        "nan": spec.nan,
    }
    return meaning if spec.nan == "propagate" else meaning | {"min_weight": spec.min_weight}


def _in_pixels(context: Context, axis: int, size: float | Quantity, none: float) -> float:
    """A size in pixels. An axis of length 1 needs no voxel size, as there is nothing to filter along it."""
    own = context.axes[axis]
    if isinstance(size, Quantity) and own.is_single and (own.spacing is None or own.is_on_earth):
        return none
    return float(per_axis.in_pixels(context.axes, axis, size, context.volume))


class Sizes(NamedTuple):
    """A size, such as sigma, on each of the axes that it applies to."""

    axes: list[int]
    pixels: list[float]
    """The sizes in pixels. For a size that is in `distances`, this is its least number of pixels."""
    distances: dict[int, float]
    """The sizes on the Earth whose number of pixels differs with the latitude, in metres and by axis."""


def fitted_sizes(context: Context, spec: WindowSettings, key: str, none: float = 0) -> Sizes:
    """The axes and sizes that a key such as `sigma` gives. `none` is the size that leaves an axis alone."""
    listed = context.listed(spec)
    with context.at(key):
        chosen = per_axis.axes_of_sizes(context.axes, getattr(spec, key), listed, none)
    if listed is None and not isinstance(getattr(spec, key), Mapping):
        guesses = assumptions(context.axes, chosen)
        context.notes.assumptions += guesses
        context.notes.warnings += guesses
    sizes = context.line_up(spec, key, chosen, none)
    with context.at(key):
        reached = [axis for axis, size in zip(chosen, sizes) if size not in (0, none)]
        check_several_times(context.axes, reached, context.volume)
        distances = varying_distances(context, chosen, sizes)
        pixels = [
            float(f"{distances[axis] / ground.pixel_sizes(context.axes, axis).max():.6g}")
            if axis in distances
            else _in_pixels(context, axis, size, none)
            for axis, size in zip(chosen, sizes)
        ]
    return Sizes(chosen, pixels, distances)
