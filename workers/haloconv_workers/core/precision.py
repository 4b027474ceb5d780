"""Which precision the arithmetic has."""

from __future__ import annotations

import numpy as np

from haloconv_workers.core.layout import DType


def arithmetic_dtype(source: DType, output: DType | None) -> DType:
    """float32, unless that would lose digits of the input or float64 is asked for."""
    wide = source.itemsize >= {"f": 8, "c": 16}.get(source.kind, 4)
    return np.dtype(np.float64 if wide or output in (np.float64, np.complex128) else np.float32)
