"""Fits arrays of any rank, strides and real dtype to the CPU's loops that interpolate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from haloconv_workers.core.interpolation import SlantedBlock, Taps
from haloconv_workers.core.layout import Array, DType


def copied_dtype(dtype: DType) -> DType | None:
    """The dtype to which a source is first copied, if numba can't read its own."""
    if dtype.kind == "f" and dtype.itemsize == 2:
        return np.dtype(np.float32)
    return None if dtype.isnative else dtype.newbyteorder("=")


def _readable(x: Array) -> Array:
    dtype = copied_dtype(x.dtype)
    return np.require(x, dtype, "A")


def _strides(array: Array) -> list[int]:
    return [stride // array.itemsize for stride in array.strides]


def _flat(array: Array, writeable: bool) -> tuple[Array, int]:
    """A flat view of all the memory that an array spans, and the index of the array's first value in it."""
    steps = [(length - 1) * stride for length, stride in zip(array.shape, _strides(array))]
    rising = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in steps)]
    flat = np.lib.stride_tricks.as_strided(rising, (sum(map(abs, steps)) + 1,), (array.itemsize,), writeable=writeable)
    return flat, -sum(step for step in steps if step < 0)


def _sheets(x: Array, out: Array, interpolated: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """The first arguments of each call of a loop. Python runs over the axes that the loop has no room for."""
    others = [loop for axis, loop in enumerate(zip(out.shape, _strides(x), _strides(out))) if axis not in interpolated]
    inner = (1, 0, 0) if out.ndim - 1 in interpolated else others.pop()
    *rest, outer = sorted(others) or [(1, 0, 0)]
    source, read = _flat(x, writeable=False)
    target, written = _flat(out, writeable=True)
    for index in np.ndindex(*(loop[0] for loop in rest)):
        source_offset, target_offset = (sum(i * loop[side] for i, loop in zip(index, rest)) for side in (1, 2))
        yield source, read + source_offset, target, written + target_offset, outer, inner


def resample(taps: Taps, x: Array, out: Array) -> None:
    """Fill `out` by interpolating `x` along one axis."""
    # numba takes long to import, and a GPU's worker has no use for it.
    from haloconv_workers.engines.cpu.interpolation_loops import resample_sheet

    x = _readable(x)
    stride = _strides(x)[taps.axis]
    offsets = taps.near * stride, taps.far * stride, taps.share.astype(out.dtype)
    for sheet in _sheets(x, out, [taps.axis]):
        resample_sheet(*sheet, _strides(out)[taps.axis], offsets)


def deskew(block: SlantedBlock, x: Array, out: Array) -> None:
    """Fill `out` by interpolating between the skewed planes in `x`."""
    from haloconv_workers.engines.cpu.interpolation_loops import deskew_sheet

    x = _readable(x)
    slant = block.slant
    source_axes, target_axes = (
        tuple((start, array.shape[axis], _strides(array)[axis]) for start, axis in zip(starts, slant.axes))
        for array, starts in ((x, block.source_start), (out, block.target_start))
    )
    numbers = tuple(map(float, (*slant.plane, *slant.column, slant.shear, *slant.size)))
    for sheet in _sheets(x, out, slant.axes):
        deskew_sheet(*sheet, source_axes, target_axes, numbers)
