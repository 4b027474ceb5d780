"""The transforms of one patch, with `scipy.fft` on the cores of the block, and what they cost."""

from __future__ import annotations

import math

import numpy as np

from haloconv_workers.core.layout import Array
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Shape
from haloconv_workers.cpu.helpers import own_cores

BATCH_SAMPLES = 1 << 17
"""Small patches are transformed together along batch axes, up to this many samples."""
_SAMPLES_A_CORE = 1 << 17
"""Fewer samples than this don't repay the waking of a thread."""


def _workers(values: Array) -> int:
    return max(1, min(own_cores(), values.size // _SAMPLES_A_CORE))


def forward(patch: Array, axes: Shape) -> Array:
    import scipy.fft

    values = scipy.fft.rfft(patch, axis=axes[-1], workers=_workers(patch))
    for axis in axes[-2::-1]:
        values = scipy.fft.fft(values, axis=axis, overwrite_x=True, workers=_workers(values))
    return values


def inverse(values: Array, axes: Shape, length: int, valid: Shape, noise: float = 0.0) -> Array:
    """The first `valid` values, with zero for those under `noise`. `length` is the patch's last.

    Each pass drops what the next doesn't need.
    """
    import scipy.fft

    from haloconv_workers.engines.cpu.rounding_loops import flush

    for axis in axes:
        if axis == axes[-1]:
            values = np.ascontiguousarray(
                scipy.fft.irfft(values, length, axis=axis, overwrite_x=True, workers=_workers(values))
            )
            if noise:
                flush(values.reshape(-1), values.dtype.type(noise))
        else:
            values = scipy.fft.ifft(values, axis=axis, overwrite_x=True, workers=_workers(values))
        values = values[(slice(None),) * axis + (slice(valid[axis]),)]
    return values


def outputs_of(problem: Problem, patch: Shape) -> Shape:
    """The box of the target that one batch of patches fills."""
    stencil = problem.stencil
    ndim = len(problem.taps)
    step = [n - k + 1 for n, k in zip(stencil.spread(patch, ndim, 1), problem.taps)]
    room = BATCH_SAMPLES // math.prod(patch)
    for axis in reversed(range(ndim)):
        if axis not in stencil.axes:
            step[axis] = max(1, min(room, problem.target.shape[axis]))
            room //= step[axis]
    return tuple(step)


def samples_in(patch: Shape) -> int:
    """The real numbers in a patch's half spectrum, which has one column more than half of the patch's."""
    return math.prod(patch[:-1]) * (patch[-1] + 2)


def axis_cost(n: int) -> float:
    # Lengths with a large power of two in them crowd the same cache sets.
    return 0.6 + 0.25 * math.log2(n) + (0.3 if n % 512 == 0 else 0)
