"""A single file that lies in a folder or in a bucket."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import posixpath
import stat
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from haloconv.stores.opening import open_writable
from haloconv.stores.store import Store, WritableStore

_HEADER_REQUEST_BYTES = 256 << 10
"""Libraries read a header in many small parts, so one request fetches at least so many bytes."""
_DOWNLOAD_REQUEST_BYTES = 16 << 20


class RequestError(OSError):
    """A bucket has failed a request, which says nothing of the file's content."""


class _Ranges(io.RawIOBase):
    """Reads an object through requests for ranges."""

    mode = "rb"

    def __init__(self, store: Store, key: str, size: int) -> None:
        self._store = store
        self._key = key
        self._size = size
        self._position = 0
        self.failure: OSError | None = None
        """The error of a request. The library that reads may hide it, or take it for damage."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        try:
            count = self._store.read_into(self._key, self._position, out) if out else 0
        except OSError as error:
            self.failure = error
            raise
        self._position += count
        return count


class _Starting(NamedTuple):
    """A `KeyFilter` for the keys that start with some text."""

    start: str

    def prefixes(self) -> list[str]:
        return [self.start]

    def wants(self, key: str) -> bool:
        return key.startswith(self.start)

    def leads_to_wanted(self, folder: str) -> bool:
        return False


class StoredFile(NamedTuple):
    """A file's place, whether or not anything lies there. Its methods raise OSError."""

    store: WritableStore
    """The folder that holds the file."""
    key: str

    @classmethod
    def at(cls, path: str, options: Mapping[str, Any] | None = None) -> StoredFile:
        folder, key = posixpath.split(path)
        return cls(open_writable(folder, options), key)

    @property
    def local_path(self) -> str | None:
        return self.store.local_path(self.key)

    @property
    def name(self) -> str:
        """The path, or the URL without credentials."""
        return self.local_path or self.store.label(self.key)

    def with_suffix(self, suffix: str) -> StoredFile:
        return self._replace(key=self.key + suffix)

    def sidecars(self, suffixes: Sequence[str]) -> list[StoredFile]:
        """The files that exist whose names are this one's with one of these suffixes."""
        files = [self.with_suffix(suffix) for suffix in suffixes]
        if self.local_path:
            return [file for file in files if file.exists()]
        listed = {entry.key for entry in self.store.walk("", _Starting(self.key))}
        return [file for file in files if file.key in listed]

    def exists(self) -> bool:
        """True if anything lies at the path, even a folder or a broken link."""
        if path := self.local_path:
            return os.path.lexists(path)
        return self.store.size(self.key) is not None or bool(self.store.names(self.key))

    def version(self) -> Hashable | None:
        """A value that changes when the file is written or replaced. It is None unless a regular file lies there."""
        if not (path := self.local_path):
            return self.store.describe(self.key)
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.lstat(path)).st_mode):
                return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def size(self) -> int:
        try:
            size = self.store.size(self.key)
        except OSError as error:
            raise (error if self.local_path else RequestError(error.errno, error.strerror)) from None
        if size is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return size

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file, opened to read. Raises RequestError if a request fails, whatever the reader has made of that."""
        if path := self.local_path:
            with open(path, "rb") as file:
                yield file
            return
        ranges = _Ranges(self.store, self.key, self.size())
        try:
            with io.BufferedReader(ranges, _HEADER_REQUEST_BYTES) as file:
                yield file
        finally:
            if ranges.failure:
                raise RequestError(ranges.failure.errno, ranges.failure.strerror) from None

    def download(self, path: str) -> None:
        """Copy the file to a new one on this machine."""
        with self.open() as source, open(path, "xb") as copy:
            while content := source.read(_DOWNLOAD_REQUEST_BYTES):
                copy.write(content)
