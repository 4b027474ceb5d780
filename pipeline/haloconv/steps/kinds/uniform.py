"""`uniform`: the mean over a box."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from haloconv.axes import per_axis
from haloconv.settings.fields import Lengths, Offsets
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import Sizes, filter_meaning, fitted_sizes, linear_step, plain_linear
from haloconv.steps.settings import FilterSettings
from haloconv.steps.sphere import Globe, mean_across_holes
from haloconv.steps.weights.load import check_size
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.row_weights import RowWeights
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import Value
from haloconv_workers.steps.sphere_windows import MeridionalBox, ZonalBox


class UniformSettings(FilterSettings):
    size: Lengths
    origin: Offsets = 0


def _passes(globe: Globe, distances: dict[int, float]) -> list[RowWeights]:
    """The passes of a box on the Earth. The one across the rows is first, so a box's width suits its middle row."""
    passes: list[RowWeights] = []
    if globe.row_axis in distances:
        passes.append(MeridionalBox(globe.parallels, distances[globe.row_axis]))
    if globe.meridians and globe.column_axis in distances:
        passes.append(ZonalBox(globe.parallels, globe.meridians, distances[globe.column_axis]))
    return passes


def _on_earth(context: Context, spec: UniformSettings, flat: Stencil, sizes: Sizes) -> Value:
    """Add the mean over a box on the Earth. `flat` is the box along the axes whose sizes are not distances."""
    globe = Globe.of(context)
    passes = _passes(globe, sizes.distances)
    globe.check(spec, "size", passes)

    def mean(value: Value, boundary: Boundary) -> Value:
        if flat.size > 1:
            value = context.graph.add(plain_linear(context, spec, flat, boundary), value)
        return globe.through(value, passes, boundary)

    return mean_across_holes(context, spec, context.source(), context.boundary(spec, sizes.axes), mean)


def _build(context: Context, spec: UniformSettings) -> Built:
    source = context.source()
    chosen, pixels, distances = sizes = fitted_sizes(context, spec, "size", none=1)
    with context.at("size"):
        size = [max(1, round(min(length, sys.maxsize))) for length in pixels]
        check_size((max(size),))
        for given in context.line_up(spec, "size", chosen, 1):
            if isinstance(given, float) and not given.is_integer():
                raise JobError(f"{given:g} is not a whole number of pixels.", "Round it, or give it a unit.")
        per_axis.check_rank(context.axes, chosen, size)
    flat = [1 if axis in distances else length for axis, length in zip(chosen, size)]
    with context.at("origin"):
        if any(shift and axis in distances for axis, shift in zip(chosen, context.line_up(spec, "origin", chosen))):
            raise JobError("a box on the Earth is centred on its voxel.", "Leave origin out.")
    origin = context.origin(spec, chosen, flat)
    stencil = Stencil.product([np.full(length, 1 / length) for length in flat], chosen, origin)
    meaning: dict[str, Any] = {"axes": chosen, "size": size, "origin": origin}
    if distances:
        result = _on_earth(context, spec, stencil, sizes)
        meaning["size_m"] = [distances.get(axis) for axis in chosen]
    else:
        result = context.graph.add(linear_step(context, spec, stencil, context.boundary(spec, chosen)), source)
    return Built(result, meaning | filter_meaning(context, spec, chosen))


UNIFORM = StepKind(UniformSettings, _build)
