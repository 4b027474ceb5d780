"""Sizes that the compiled loops and their callers share. Planning needs them without numba, which is slow to load."""

from __future__ import annotations

import math

import numpy as np

from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape

LINE_BYTES = 64
"""A line of a CPU's cache."""
STRIP_BYTES = 256
"""Outputs held in registers at once: eight AVX2 vectors, enough to hide the latency of a multiply-add."""
GROUP_TAPS = 256
"""Taps summed before the running total is touched, which keeps the rounding error of large weights small."""
LEVELS = 256
"""The number of values that 8 bits can have."""
FFT_LENGTH = 256
"""A power of 4. A complex patch of this side fits a core's second cache in float32, and a strip of it the first."""
FFT_LANES = 16
"""The columns in such a strip."""


def _aligned(memory: Array, shape: Shape) -> Array:
    skip = -memory.ctypes.data % LINE_BYTES // memory.itemsize
    return memory[skip:][: math.prod(shape)].reshape(shape)


def aligned_zeros(shape: Shape, dtype: DType) -> Array:
    """Zeros whose first value lies at the start of a cache line."""
    return _aligned(np.zeros(math.prod(shape) + LINE_BYTES, dtype), shape)


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """An array that is not filled, and whose first value lies at the start of a cache line."""
    return _aligned(np.empty(math.prod(shape) + LINE_BYTES, dtype), shape)
