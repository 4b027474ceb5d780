"""Counts how much input the blocks of a pass read, and how often they decode it."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from haloconv.design.passes import Pass
from haloconv_workers.core.grid import Reach
from haloconv_workers.core.region import Shape, ceil_div

_SAMPLED_PIECES = 2048
"""Along an axis, the first so many pieces stand for all."""
_CHUNKS_FOR_A_TURN = 2
"""On a longitude that is read from another start, a piece may touch so many more chunks."""


class _AlongAxis(NamedTuple):
    held: int
    """The longest stretch of input that one piece needs."""
    touched: int
    """That stretch, widened to whole chunks."""
    total: float
    """The widened stretches of all pieces, summed."""
    held_total: float
    """The stretches that the pieces need, summed."""


@functools.lru_cache(maxsize=4096)
def _along(size: int, length: int, volume: int, chunk: int, reach: Reach) -> _AlongAxis:
    count = ceil_div(length, size)
    starts = np.arange(min(count, _SAMPLED_PIECES)) * size
    low = starts * reach.scale + reach.offset - reach.halo
    high = np.minimum(starts + size, length) * reach.scale + reach.offset + reach.halo
    if not reach.wraps or size >= volume:
        low = np.maximum(low, 0)
        high = np.minimum(high, volume)
    touched = (-(-high // chunk) - low // chunk) * chunk
    held = high - low
    return _AlongAxis(int(held.max()), int(touched.max()), float(touched.mean()) * count, float(held.mean()) * count)


class Traffic:
    """The reading of a pass whose output is cut into pieces of one shape. A piece is a block or a box of blocks."""

    def __init__(self, array_pass: Pass, piece: Shape, halo: bool = True) -> None:
        array = array_pass.source.array
        reaches = [reach._replace(halo=(reach.halo if halo else 0)) for reach in array_pass.reaches]
        turned = array_pass.source.turned
        scattered = array_pass.source.picks.keys() - set(turned)
        chunks = [1 if axis in scattered else n for axis, n in enumerate(array.chunks)]
        rest = list(zip(array_pass.shape, array_pass.source.shape, chunks, reaches))
        self._axes = [_along(min(size, args[0]), *args) for size, args in zip(piece, rest)]
        for axis in turned:
            own = self._axes[axis]
            self._axes[axis] = own._replace(touched=own.touched + _CHUNKS_FOR_A_TURN * chunks[axis])
        self._once = math.prod(
            _along(length, length, volume, chunk, reach._replace(wraps=False)).total
            for length, volume, chunk, reach in rest
        )
        self._picked = math.prod(array.chunks[axis] for axis in scattered)
        self._itemsize = array.dtype.itemsize

    @property
    def held_shape(self) -> Shape:
        return tuple(axis.held for axis in self._axes)

    @property
    def held(self) -> int:
        """The most input values that one piece needs."""
        return math.prod(self.held_shape)

    @property
    def held_in_all(self) -> float:
        """The input values that the pieces need, summed over all pieces."""
        return math.prod(axis.held_total for axis in self._axes)

    @property
    def touched_bytes(self) -> int:
        return math.prod(axis.touched for axis in self._axes) * self._picked * self._itemsize

    @property
    def decodes(self) -> float:
        """How many times a chunk is decoded on average, if each piece decodes all that it touches once."""
        return math.prod(axis.total for axis in self._axes) / self._once
