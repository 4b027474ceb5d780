"""The loop that slides a window through the ranks of one tile. Compiled by numba, once for all dtypes.

Unsigned indices spare a test for negative ones.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy import int64, uint64

from haloconv_workers.engines.cpu.compiling import compiled

_ONE = uint64(1)


@intrinsic  # type: ignore[untyped-decorator]
def _count_bits(typing: Any, word: Any) -> tuple[Any, Any]:
    return numba.int64(numba.uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


@compiled
def slide(order: Any, size: int, window: Any, path: Any, faces: Any, ranks: Any, chosen: Any) -> None:
    """For each window on a path, find the position of the value that has the wanted rank, or else -1.

    `order` has the positions of a tile's valid values, from the least value on, and the tile has `size` positions.
    `window` has the positions under the first window, and `ranks` the wanted rank for each count of valid values.
    `path` has, for each window, its corner, its index in `chosen`, and the range of `faces` that leads to it. Each row
    of `faces` has one position that leaves the window and one that enters it, counted from the corner.
    """
    # Every valid value gets a number of its own, its ordinal. One bit for each says that it is in the window.
    valid = order.size
    ordinals = np.empty(size, np.uint32)
    for position in range(size):
        ordinals[position] = valid
    for ordinal in range(valid):
        ordinals[uint64(order[ordinal])] = ordinal
    # Holes all toggle the bit after the last ordinal, which no search reaches.
    bits = np.empty(valid // 64 + 1, np.uint64)
    for word in range(bits.size):
        bits[word] = 0
    count = int64(0)
    for k in range(window.size):
        entering = uint64(ordinals[window[k]])
        bits[entering >> 6] ^= _ONE << (entering & 63)
        count += int64(entering) < valid
    # The search resumes at the word of the last result. The window has `below` values in the words before that.
    word = 0
    below = int64(0)
    for step in range(path.shape[0]):
        corner = path[step, 0]
        pivot = 64 * word
        for k in range(path[step, 2], path[step, 3]):
            leaving = uint64(ordinals[uint64(corner + faces[uint64(k), 0])])
            entering = uint64(ordinals[uint64(corner + faces[uint64(k), 1])])
            bits[leaving >> 6] ^= _ONE << (leaving & 63)
            bits[entering >> 6] ^= _ONE << (entering & 63)
            below += int64(int64(entering) < pivot) - int64(int64(leaving) < pivot)
            if valid < size:
                count += int64(int64(entering) < valid) - int64(int64(leaving) < valid)
        rank = ranks[uint64(count)]
        if rank < 0:
            chosen[uint64(path[step, 1])] = -1
            continue
        while below > rank:
            word -= 1
            below -= _count_bits(bits[uint64(word)])
        while below + _count_bits(bits[uint64(word)]) <= rank:
            below += _count_bits(bits[uint64(word)])
            word += 1
        # Halve the word until the wanted bit is its lowest.
        rest = bits[uint64(word)]
        skipped = rank - below
        bit = int64(0)
        for half in (32, 16, 8, 4, 2, 1):
            lower = _count_bits((rest >> uint64(bit)) & ((_ONE << uint64(half)) - _ONE))
            is_higher = int64(lower <= skipped)
            skipped -= is_higher * lower
            bit += is_higher * half
        chosen[uint64(path[step, 1])] = order[uint64(64 * word + bit)]
