"""How a compiled loop reads an array where it lies: as flat memory, with a table of positions for each axis."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import as_strided

from haloconv_workers.core.boundary import Boundary, fold
from haloconv_workers.core.layout import Array, Layout, Numbers
from haloconv_workers.core.region import Region

CONSTANT = -1
"""In a table of positions, this stands for the boundary's constant."""


def has_plain_rows(layout: Layout) -> bool:
    """Tell if a loop can read such an array in place."""
    itemsize = layout.dtype.itemsize
    is_known = layout.dtype.isnative and layout.dtype.kind in "iuf" and layout.dtype != np.float16
    in_order = all(stride >= 0 and stride % itemsize == 0 for stride in layout.strides)
    return is_known and in_order and layout.strides[-1] == itemsize


def flat_memory(array: Array, writeable: bool = False) -> Array:
    """All the memory from an array's first value to its last."""
    span = sum((n - 1) * stride for n, stride in zip(array.shape, array.strides)) // array.itemsize + 1
    return as_strided(array, (span,), (array.itemsize,), writeable=writeable)


def positions_of(region: Region, layout: Layout, boundary: Boundary, axis: int) -> Numbers:
    """Where each index of a region along one axis lies in flat memory. The region may reach beyond the array."""
    index = np.arange(*region.spans[axis])
    size = layout.shape[axis]
    stride = layout.strides[axis] // layout.dtype.itemsize
    if (mode := boundary.modes[axis]) == "constant":
        return np.where((index >= 0) & (index < size), index * stride, CONSTANT)
    return fold(index, size, mode) * stride
