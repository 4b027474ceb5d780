"""Samples of an array's stored objects, by which a later run recognises its input.

Fingerprints hash the samples. If the choice of objects or bytes changed, stored jobs would no longer be recognised.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from haloconv.stores.store import REQUESTS, Store
from haloconv_workers.core.region import Shape

_LOCAL_THREADS = 4


def spread(total: int, count: int) -> list[int]:
    """Up to `count` numbers below `total`, with the first and the last.

    Multiples of the golden ratio reach every axis of a grid, where even steps might follow one face.
    """
    if total <= count:
        return list(range(total))
    return sorted({0, total - 1, *(i * 2654435769 % 2**32 * total >> 32 for i in range(count - 1))})


def spread_over_grid(counts: Sequence[int], most: int) -> list[Shape]:
    """The indices of the cells that `spread` chooses from a grid with this many cells along each axis."""
    return [tuple(map(int, np.unravel_index(number, counts))) for number in spread(math.prod(counts), most)]


@dataclass(frozen=True)
class ObjectSampler:
    """A sampler reads this many bytes from the start and from the end of each object."""

    head_bytes: int
    tail_bytes: int

    def sample(self, store: Store, keys: Iterable[str]) -> list[str | None]:
        """The size of each object with a digest of its sampled bytes, or None for an object that is absent."""
        with ThreadPoolExecutor(_LOCAL_THREADS if store.local_path() else REQUESTS) as pool:
            return list(pool.map(lambda key: self._sample_one(store, key), keys))

    def reads_whole(self, store: Store, keys: Iterable[str]) -> bool:
        """Whether the sample has every byte of these objects."""
        return all((store.size(key) or 0) <= self.head_bytes + self.tail_bytes for key in keys)

    def _sample_one(self, store: Store, key: str) -> str | None:
        if (size := store.size(key)) is None:
            return None
        head_stop = min(size, self.head_bytes)
        tail_start = max(head_stop, size - self.tail_bytes)
        digest = hashlib.sha256()
        for start, stop in ((0, head_stop), (tail_start, size)):
            if start < stop:
                digest.update(store.read(key, start, stop) or b"")
        return f"{size}:{digest.hexdigest()}"
