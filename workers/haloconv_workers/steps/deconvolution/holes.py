"""How a deconvolution starts where values are missing.

A hole is not observed, but the estimate there still sends light to the voxels that are. So the estimate starts from
the values nearest to each hole, as it starts beyond a face from the values at the face.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.steps.base import Estimate, Slab
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear

LONGEST_STEP = 10
"""Where little of a position's light is observed, an iteration's step is at most this many times the usual one."""
_STEEPEST_FALL = 4
_LEAST_WEIGHT = 1e-6
"""Along each axis, the weights of a fill fall as a power of the distance, but no lower than this."""
_ANY_WEIGHT = 1e-30


def has_holes(values: Array) -> bool:
    return math.isnan(values.max())


def nearby_mean(reach: Shape, boundary: Boundary) -> Gaps:
    """The mean of the values within reach of each voxel, in which the nearest count most."""
    axes = [axis for axis, radius in enumerate(reach) if radius] or [0]
    factors = []
    for axis in axes:
        distances = 1.0 + np.abs(np.arange(-reach[axis], reach[axis] + 1))
        factors.append(np.maximum(distances**-_STEEPEST_FALL, _LEAST_WEIGHT))
    stencil = Stencil.product([factor / factor.sum() for factor in factors], axes, [0] * len(axes))
    # An FFT would lose the smallest weights in its rounding.
    linear = Linear(stencil, boundary.with_cval(math.nan) if boundary.has_constant else boundary, "separable")
    return Gaps(linear, _ANY_WEIGHT, preserve=False)


def bind_fill(runtime: Runtime, mean: Gaps, whole: Slab) -> Callable[[Array], Array]:
    """A function that fills an array's holes in place.

    A hole with no value within reach becomes 0. The function returns an array that is 1 at those holes, and else 0.
    """
    xp = runtime.xp
    find_means = mean.bind_unary(runtime, whole.region.shape, whole, whole)

    def run(values: Array) -> Array:
        means = runtime.empty(values.shape, values.dtype)
        find_means(values, means)
        xp.copyto(values, means, where=xp.isnan(values))
        is_unfilled = xp.isnan(values)
        xp.copyto(values, 0, where=is_unfilled)
        means[...] = is_unfilled
        return means

    return run


def estimate_fill(device: Device, mean: Gaps, whole: Slab) -> Estimate:
    """The memory that a fill takes, with the array that it fills."""
    cost = mean.estimate_unary(device, whole.region.shape, whole, whole)
    return Estimate((), 0.0, cost.scratch + 2 * whole.layout.nbytes)
