"""What lies beyond an array's faces."""

from __future__ import annotations

import functools
import itertools
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

Mode = Literal["reflect", "mirror", "nearest", "wrap", "constant"]


class Boundary(NamedTuple):
    """A position that lies beyond a face in the constant mode is `cval`, whatever the other axes' modes."""

    modes: tuple[Mode, ...]
    """One for each axis of the array."""
    cval: float = 0.0

    @classmethod
    def everywhere(cls, mode: Mode, ndim: int, cval: float = 0.0) -> Boundary:
        return cls((mode,) * ndim, cval)

    @property
    def has_constant(self) -> bool:
        return "constant" in self.modes

    def with_cval(self, cval: float) -> Boundary:
        return Boundary(self.modes, cval)


def fold(index: NDArray[np.int64], size: int, mode: Mode) -> NDArray[np.int64]:
    """Map any indices into `range(size)`. Not for the constant mode."""
    if mode == "wrap":
        return index % size
    if mode == "nearest" or size == 1:
        return np.clip(index, 0, size - 1)
    if mode == "reflect":
        index = index % (2 * size)
        return np.minimum(index, 2 * size - 1 - index)
    index = index % (2 * size - 2)
    return np.minimum(index, 2 * size - 2 - index)


class _Piece(NamedTuple):
    """A part of a region along one axis, which lies before the array, within it, or after it."""

    target: slice
    source: slice | None
    """The entries that fill the part, or None if `cval` does. A single entry is repeated."""
    picks: NDArray[np.int64] | None = None
    """Set if the part folds more than once. It then takes these among the entries of `source`."""


def _piece(target: slice, index: NDArray[np.int64]) -> _Piece:
    """The piece that takes the entries with these indices. A slice is much quicker to copy than a list of indices."""
    low = int(index.min())
    high = int(index.max())
    steps = np.diff(index)
    if low == high or (steps == 1).all():
        return _Piece(target, slice(low, high + 1))
    if (steps == -1).all():
        return _Piece(target, slice(high, low - 1 if low else None, -1))
    return _Piece(target, slice(low, high + 1), index - low)


@functools.lru_cache(maxsize=256)
def _pieces(start: int, stop: int, size: int, mode: Mode) -> tuple[_Piece, ...]:
    pieces = []
    for a, b in ((start, min(stop, 0)), (max(start, 0), min(stop, size)), (max(start, size), stop)):
        if a >= b:
            continue
        target = slice(a - start, b - start)
        if a >= 0 and b <= size:
            pieces.append(_Piece(target, slice(a, b)))
        elif mode == "constant":
            pieces.append(_Piece(target, None))
        else:
            pieces.append(_piece(target, fold(np.arange(a, b), size, mode)))
    return tuple(pieces)


def extend(source: Array, region: Region, boundary: Boundary, out: Array) -> None:
    """Copy `region` of an array into `out`, converting the dtype. The region may reach beyond the array."""
    for pieces in itertools.product(*map(_pieces, region.start, region.stop, source.shape, boundary.modes)):
        targets, sources, picks = zip(*pieces) if pieces else ((), (), ())
        if None in sources:
            out[targets] = boundary.cval
            continue
        values = source[sources]
        for axis, index in enumerate(picks):
            if index is not None:
                values = values[(slice(None),) * axis + (index,)]
        out[targets] = values
