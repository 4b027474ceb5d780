"""Halves an array along some axes by averaging, for pyramids."""

from __future__ import annotations

import math

import numpy as np

from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime

_CPU_SLAB = 1 << 18
"""Results that the CPU makes at once, so that the sums stay in its cache."""


def _pair_means(x: Array, factors: Shape, dtype: DType) -> Array:
    for axis in (axis for axis, factor in enumerate(factors) if factor == 2):
        before = (slice(None),) * axis
        even = x[(*before, slice(0, None, 2))]
        odd = x[(*before, slice(1, None, 2))]
        x = even.astype(dtype, order="C")
        paired = x[(*before, slice(odd.shape[axis]))]
        paired += odd
        paired *= 0.5
    return x


def halve(runtime: Runtime, x: Array, factors: Shape, hole: float | None, out: Array) -> None:
    """Each factor is 1 or 2. On an axis of odd length, the last value stands alone.

    Values equal to `hole`, which may be NaN, are left out of each mean. Only a mean of holes alone is a hole.
    """
    if runtime.device.kind == "cpu" and out.size > _CPU_SLAB:
        axis = next(axis for axis, length in enumerate(out.shape) if length > 1)
        middle = out.shape[axis] // 2
        for part, part_out in zip(np.split(x, [middle * factors[axis]], axis), np.split(out, [middle], axis)):
            halve(runtime, part, factors, hole, part_out)
        return
    dtype = x.dtype if x.dtype.kind == "c" else arithmetic_dtype(x.dtype, None)
    with np.errstate(invalid="ignore"):
        # On the CPU, looking for NaN takes less time than leaving it out.
        if hole is None or (runtime.device.kind == "cpu" and math.isnan(hole) and not np.isnan(x).any()):
            means = _pair_means(x, factors, dtype)
        else:
            valid = x == x if math.isnan(hole) else x != hole
            means = _pair_means(runtime.xp.where(valid, x, x.dtype.type(0)), factors, dtype)
            means /= _pair_means(valid, factors, np.dtype(np.float32))
    nodata = int(hole) if hole is not None and out.dtype.kind in "iu" else None
    runtime.conversion(Layout.of(means), Layout.of(out), nodata)(means, out, None)


def peak_bytes(size: int, dtype: DType, has_holes: bool) -> int:
    plain = 3 * dtype.itemsize // 2 + 3 * arithmetic_dtype(dtype, None).itemsize // 4
    return size * (plain + dtype.itemsize + 4 if has_holes else plain)
