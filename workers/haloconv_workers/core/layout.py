"""How arrays lie in memory, apart from the arrays themselves."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.region import Shape

Array = Any
"""A NumPy or CuPy array."""

DType = np.dtype[Any]

Operation = Callable[[Array, Array], None]
"""Reads its first array and fills its second. It is bound to their layouts, and safe on several threads."""


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType

    @classmethod
    def of(cls, array: Array) -> Layout:
        return cls(array.shape, array.strides, array.dtype)

    @classmethod
    def contiguous(cls, shape: Shape, dtype: DType) -> Layout:
        return cls(shape, tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def real_part(self) -> Layout:
        """The layout of the real parts of complex values, and also of the imaginary ones."""
        return self._replace(dtype=np.zeros(0, self.dtype).real.dtype)

    def view(self, shape: Shape) -> Layout:
        """The layout of a box cut from this array."""
        return Layout(shape, self.strides, self.dtype)


Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]
