"""`uniform`: the mean over a box."""

from __future__ import annotations

import numpy as np

from haloconv.settings.fields import Lengths, Offsets
from haloconv.steps.boxes import Box, fitted_box
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning, linear_step, plain_linear
from haloconv.steps.settings import FilterSettings
from haloconv.steps.sphere import Globe, mean_across_holes
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import Value


class UniformSettings(FilterSettings):
    size: Lengths
    """The sides of the box. A side with a unit is rounded to whole voxels."""
    origin: Offsets = 0
    """Shifts the box by this many voxels, as in `scipy.ndimage`."""


def _on_earth(context: Context, spec: UniformSettings, flat: Stencil, box: Box) -> Value:
    """Add the mean over a box on the Earth. `flat` is the box along the axes whose sizes are not distances."""
    globe = Globe.of(context)
    globe.check(spec, "size", box.on_earth)

    def mean(value: Value, boundary: Boundary) -> Value:
        if flat.size > 1:
            value = context.graph.add(plain_linear(context, spec, flat, boundary), value)
        return globe.through(value, box.on_earth, boundary)

    return mean_across_holes(context, spec, context.source(), context.boundary(spec, box.axes), mean)


def _build(context: Context, spec: UniformSettings) -> Built:
    source = context.source()
    box = fitted_box(context, spec)
    stencil = Stencil.product([np.full(length, 1 / length) for length in box.flat], box.axes, box.origin)
    if box.on_earth:
        result = _on_earth(context, spec, stencil, box)
    else:
        result = context.graph.add(linear_step(context, spec, stencil, context.boundary(spec, box.axes)), source)
    return Built(result, box.meaning | filter_meaning(context, spec, box.axes))


UNIFORM = StepKind(UniformSettings, _build, "Takes the mean of a box around each voxel.")
