"""Copies large NumPy arrays to and from a GPU, piece by piece through pinned buffers.

The driver would copy such an array on one core. Here several threads fill and empty their buffers while others' cross.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, slab_shape

PIECE_BYTES = 4 << 20


def for_each_piece(
    host: Array, threads: int, pinned: Callable[[int], Array], copy: Callable[[Array, Array, int], None]
) -> None:
    """Call `copy` with a view of `host`, a pinned array of its shape, and its offset in bytes in C order."""
    dtype = host.dtype.newbyteorder("=")
    pieces = list(Region.whole(host.shape).split(slab_shape(host.shape, PIECE_BYTES // dtype.itemsize)))
    threads = min(threads, len(pieces))

    def take_share(thread: int) -> None:
        buffer = pinned(PIECE_BYTES).view(dtype)
        # Neighbouring pieces share pages, and a thread that touches a fresh page holds up the others that do.
        for piece in pieces[thread * len(pieces) // threads : (thread + 1) * len(pieces) // threads]:
            offset = int(np.ravel_multi_index(piece.start, host.shape)) * dtype.itemsize
            copy(host[piece.slices()], buffer[: piece.size].reshape(piece.shape), offset)

    if threads == 1:
        take_share(0)
        return
    with ThreadPoolExecutor(threads, "haloconv-copy") as pool:
        list(pool.map(take_share, range(threads)))
