"""Moves the tiles of a hidden store's objects into one file there, and frees the objects' room as it goes.

An object gives up its tiles only once they are durable in the file, and keeps an index of where they have gone. So a
run that is stopped at any moment has lost nothing, and the next one goes on with the objects that are left.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from haloconv.array_io.tiles.tile_index import TILES_NAME, TileIndex, tiles_name
from haloconv.stores.folder import Folder, sync
from haloconv.stores.store import REQUESTS, batched, join
from haloconv_workers.core.region import ceil_div

_BATCH_BYTES = 128 << 20
"""Objects are freed each time so many bytes have been moved. The disk holds at most two such batches twice."""


class TilesFile:
    """A tiles file that is open for writing. Its methods raise OSError."""

    def __init__(self, store: Folder, folder: str, number: int, durable: bool) -> None:
        self.number = number
        self.path = store.local_path(join(folder, tiles_name(number)))
        self.descriptor = -1
        self._store = store
        self._folder = folder
        self._durable = durable
        self._pool = ThreadPoolExecutor(1, "haloconv-free")
        self._moved: dict[str, bytes] = {}
        self._moved_bytes = 0
        self._freeing: Future[None] | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Open or create the file. A link is refused, since its target lies outside the hidden store."""
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        try:
            with self._pool:
                yield
                self._await_freeing()
        finally:
            os.close(self.descriptor)

    def _await_freeing(self) -> None:
        if self._freeing:
            self._freeing.result()

    def _free(self, indices: dict[str, bytes]) -> None:
        if self._durable:
            os.fsync(self.descriptor)
            sync(os.path.dirname(self.path))
        # Each thread waits for the disk several times, and one commit of its journal serves them all.
        parts = map(dict, batched(indices.items(), max(1, ceil_div(len(indices), REQUESTS))))
        with ThreadPoolExecutor(REQUESTS) as pool:
            list(pool.map(functools.partial(self._store.write_many, durable=self._durable), parts))

    def note_moved(self, key: str, index: TileIndex) -> None:
        """Say that the file has the tiles of an object, as this index tells. The object is soon replaced by that."""
        self._moved[key] = index.encode()
        self._moved_bytes += int(index.sizes.sum())
        if self._moved_bytes >= _BATCH_BYTES:
            self.free_moved()

    def free_moved(self) -> None:
        """Begin to free the objects that have been moved, while further tiles are written."""
        self._await_freeing()
        self._freeing = self._pool.submit(self._free, self._moved)
        self._moved = {}
        self._moved_bytes = 0

    def remove_others(self) -> None:
        """Remove the tiles files that stopped runs began with other layouts. Call it once all tiles are moved."""
        names = filter(TILES_NAME.fullmatch, self._store.names(self._folder))
        if others := [join(self._folder, name) for name in names if name != tiles_name(self.number)]:
            self.free_moved()
            self._await_freeing()
            self._store.remove(others)
