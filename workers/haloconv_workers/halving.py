"""Halves an array along some axes by averaging, for pyramids."""

from __future__ import annotations

import numpy as np

from haloconv_workers.layout import Array, DType, Layout
from haloconv_workers.program import arithmetic_dtype
from haloconv_workers.region import Shape
from haloconv_workers.runtime import Runtime


def halve(runtime: Runtime, x: Array, factors: Shape, fill: float, out: Array) -> None:
    """Each factor is 1 or 2. On an axis of odd length, the last value stands alone."""
    dtype = x.dtype if x.dtype.kind == "c" else arithmetic_dtype(x.dtype, None)
    with np.errstate(invalid="ignore"):
        for axis in (axis for axis, factor in enumerate(factors) if factor == 2):
            before = (slice(None),) * axis
            even, odd = x[(*before, slice(0, None, 2))], x[(*before, slice(1, None, 2))]
            x = even.astype(dtype, order="C")
            paired = x[(*before, slice(odd.shape[axis]))]
            paired += odd
            paired *= 0.5
    runtime.conversion(Layout.of(x), Layout.of(out), fill)(x, out, None)


def peak_bytes(size: int, dtype: DType) -> int:
    return size * (3 * dtype.itemsize // 2 + 3 * arithmetic_dtype(dtype, None).itemsize // 4)
