"""A trial deconvolves a small sample without some of its voxels, and predicts those from the estimate."""

from __future__ import annotations

import itertools

import numpy as np

from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.rounding import iterating_on
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.deconvolution.frame import BlockFrame
from haloconv_workers.steps.deconvolution.iterations import bind_each_iteration
from haloconv_workers.steps.deconvolution.step import Deconvolution


class Trial:
    """One sample's deconvolution on the CPU, which can be continued. All that lies around the sample is unknown."""

    def __init__(self, runtime: Runtime, step: Deconvolution, values: Array, start: Shape, is_held_out: Array) -> None:
        """`values` may have holes. `start` is their corner in the volume, which a PSF that varies depends on."""
        algorithm = step.algorithm
        frame = BlockFrame.around(Region.whole(values.shape), values.shape, step.margin, values.dtype, True)
        frame = frame._replace(corner=tuple(own + shift for own, shift in zip(frame.corner, start)))
        self._runtime = runtime
        self._inside = frame.observed.slices()
        self._observed = values.copy()
        self._observed[is_held_out] = np.nan
        each_iteration = bind_each_iteration(runtime, algorithm, frame, Layout.of(self._observed), has_holes=True)
        self._estimates = each_iteration(self._observed)
        self._count = 0
        blur = frame.placed(algorithm.blur, algorithm.estimate_boundary(values.ndim))
        self._blur = blur.bind_unary(runtime, frame.shape, frame.estimate, Slab.contiguous(frame.observed, frame.dtype))

    def advance(self, count: int) -> tuple[Array, Array]:
        """Go on to this count of iterations. Return the estimate, which the next call may change, and it blurred."""
        blurred = np.empty_like(self._observed)
        with iterating_on(self._runtime, self._observed):
            *_, estimate = itertools.islice(self._estimates, count - self._count)
            self._blur(estimate, blurred)
        self._count = count
        return estimate[self._inside], blurred
