"""A trial deconvolves a small sample with holes, and gives the estimate after each count that is asked for."""

from __future__ import annotations

import itertools

from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.rounding import iterating_on
from haloconv_workers.steps.deconvolution.frame import BlockFrame
from haloconv_workers.steps.deconvolution.iterations import bind_each_iteration
from haloconv_workers.steps.deconvolution.step import Deconvolution


class Trial:
    """One sample's deconvolution on the CPU, which can be continued. All that lies around the sample is unknown."""

    def __init__(self, runtime: Runtime, step: Deconvolution, values: Array, start: Shape) -> None:
        """`start` is the corner of `values` in the volume, which a PSF that varies depends on."""
        frame = BlockFrame.around(Region.whole(values.shape), values.shape, step.margin, values.dtype, True)
        frame = frame._replace(corner=tuple(own + shift for own, shift in zip(frame.corner, start)))
        self._runtime = runtime
        self._inside = frame.observed.slices()
        self._observed = values
        each_iteration = bind_each_iteration(runtime, step.algorithm, frame, Layout.of(values), has_holes=True)
        self._estimates = each_iteration(values)
        self._count = 0

    def advance(self, count: int) -> Array:
        """Go on to this count of iterations. Return the estimate, which the next call may change."""
        with iterating_on(self._runtime, self._observed):
            *_, estimate = itertools.islice(self._estimates, count - self._count)
        self._count = count
        return estimate[self._inside]
