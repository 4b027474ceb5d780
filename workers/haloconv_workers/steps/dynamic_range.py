"""Finds values that are too large for an FFT, which rounds relative to the largest value in a patch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.runtime import Runtime

_SAMPLES = 4093
_PIECE = 1 << 20
_TOLERABLE = 0.1
"""The share of a typical value that one rounding of the largest may come to. A result's error is far smaller."""
_HEADROOM = 2.0**31
"""A patch sums fewer values than this."""


class Extreme(NamedTuple):
    largest: float
    typical: float
    """The median size of the values that are not zero."""
    overflows: bool


def _largest(runtime: Runtime, values: Array, nodata: Sequence[float]) -> float:
    """Among the finite values that aren't holes."""
    ends = float(values.min()), float(values.max())
    if all(math.isfinite(end) and end not in nodata for end in ends):
        return max(map(abs, ends))
    xp = runtime.xp
    largest = xp.zeros((), values.dtype)
    for start in range(0, values.size, _PIECE):
        piece = values[start : start + _PIECE]
        usable = xp.isfinite(piece)
        for value in nodata:
            usable &= piece != value
        largest = xp.maximum(largest, xp.where(usable, xp.abs(piece), 0).max())
    return float(largest)


def find_extreme(runtime: Runtime, x: Array, nodata: Sequence[float], arithmetic: DType) -> Extreme | None:
    """Look for values that an FFT in `arithmetic` can't filter accurately. Integers and float16 have none."""
    if x.dtype.kind not in "fc" or x.dtype.itemsize < 4:
        return None
    values = x.ravel().view(np.finfo(x.dtype).dtype)
    holes = [value.real for value in nodata]
    # An odd step doesn't follow the rows of a block.
    sample = runtime.download(values[:: values.size // _SAMPLES | 1].copy())
    sample = np.abs(sample[np.isfinite(sample) & (sample != 0) & ~np.isin(sample, holes)], dtype=np.float64)
    largest = _largest(runtime, values, holes)
    typical = float(np.median(sample)) if sample.size else largest
    limits = np.finfo(arithmetic)
    overflows = largest > float(limits.max) / _HEADROOM
    if overflows or largest * float(limits.eps) > _TOLERABLE * typical:
        return Extreme(largest, typical, overflows)
    return None
