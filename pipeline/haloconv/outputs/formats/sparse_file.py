"""A file through which HDF5 can set room aside without filling it."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from haloconv.array_io.in_place.raw_layout import write_at


class SparseFile(io.FileIO):
    """An existing file in which zeros that are written beyond its end become a hole, which takes no room on the disk.

    The file grows over a hole only at the next `write` or `truncate`. HDF5 truncates a file as it closes that.

    h5py would replace an OSError of these methods with an error that doesn't name the cause. So the first one is raised
    only when the file's `with` block ends.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path, "r+")
        self._end = os.path.getsize(path)
        self._failure: OSError | None = None

    @contextlib.contextmanager
    def _failing_later(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error

    def write(self, content: Any) -> int:
        values = np.frombuffer(content, np.uint8)
        start = self.tell()
        if start < self._end or values.any():
            with self._failing_later():
                write_at(self.fileno(), values.data, start)
            self._end = max(self._end, start + values.size)
        self.seek(start + values.size)
        return values.size

    def truncate(self, size: int | None = None) -> int:
        self._end = self.tell() if size is None else size
        with self._failing_later():
            super().truncate(self._end)
        return self._end

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._failure:
            raise self._failure
