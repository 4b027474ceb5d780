"""`uniform`: the mean over a box."""

from __future__ import annotations

import sys

import numpy as np

from haloconv.base import placement
from haloconv.settings.fields import Lengths, Offsets
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning, linear_step, sizes_in_pixels
from haloconv.steps.settings import FilterSettings
from haloconv.steps.weights.load import check_size
from haloconv_workers.core.stencil import Stencil


class UniformSettings(FilterSettings):
    size: Lengths
    origin: Offsets = 0


def _build(context: Context, spec: UniformSettings) -> Built:
    source = context.source()
    chosen, pixels = sizes_in_pixels(context, spec, "size", none=1)
    with context.at("size"):
        size = [max(1, round(min(length, sys.maxsize))) for length in pixels]
        check_size((max(size),))
        for given in context.line_up(spec, "size", chosen, 1):
            if isinstance(given, float) and not given.is_integer():
                raise ValueError(f"{given:g} is not a whole number of pixels. Round it, or give it a unit.")
        placement.check_rank(context.axes, chosen, size)
    origin = context.origin(spec, chosen, size)
    stencil = Stencil.product([np.full(length, 1 / length) for length in size], chosen, origin)
    step = linear_step(context, spec, stencil, context.boundary(spec, chosen))
    meaning = {"axes": chosen, "size": size, "origin": origin}
    return Built(context.graph.add(step, source), meaning | filter_meaning(context, spec, chosen))


UNIFORM = StepKind(UniformSettings, _build)
