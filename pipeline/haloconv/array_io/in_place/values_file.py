"""The file in a hidden store that takes an output's values, and that becomes the output once it has its header."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from haloconv.stores.folder import Folder, sync
from haloconv.stores.store import join

VALUES_NAME = re.compile(r"values-from-\d+")
"""The name of such a file. It has the offset of the first value, so a file with another layout is never continued."""


class ValuesFile(NamedTuple):
    """A file that has its full length from the start, with holes where no block has been written yet.

    A hole reads as zeros, so the file itself can't tell what it holds. Each object that is written gets a receipt
    beside the file. Receipts count only while the file has its length, and are removed before it gets that again.
    """

    store: Folder
    array_keys: tuple[str, ...]
    """The folder of each array's receipts. The file lies in the first."""
    start: int
    """The offset of the first value."""
    end: int
    """The offset of the first byte after the values."""

    @property
    def path(self) -> str:
        return self.store.local_path(join(self.array_keys[0], f"values-from-{self.start}"))

    @contextlib.contextmanager
    def opened(self, flags: int) -> Iterator[int]:
        """A descriptor of the file. Raises OSError, also for a link, whose target lies outside the hidden store."""
        descriptor = os.open(self.path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def has_its_length(self) -> bool:
        """False if the file is absent or cut short. Raises OSError."""
        # On NFS, only opening a file refreshes the size that this host has cached.
        with contextlib.suppress(FileNotFoundError), self.opened(os.O_RDONLY) as descriptor:
            return os.fstat(descriptor).st_size >= self.end
        return False

    def prepare(self, durable: bool) -> None:
        """Give the file its length, unless it has that. Any number of processes may do so at once. Raises OSError."""
        if self.has_its_length():
            return
        for key in self.array_keys:
            chunk_folder = join(key, "c")
            for entry in self.store.walk(chunk_folder):
                # Once another process has prepared the file, the receipts that are left are new ones.
                if self.has_its_length():
                    return
                self.store.remove([join(chunk_folder, entry.key)])
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        with self.opened(os.O_WRONLY | os.O_CREAT) as descriptor:
            if os.fstat(descriptor).st_size < self.end:
                os.ftruncate(descriptor, self.end)
        if durable:
            sync(folder)
