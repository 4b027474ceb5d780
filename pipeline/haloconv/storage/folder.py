"""A folder on a local or shared file system."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import numpy as np

from haloconv.storage import bulk
from haloconv.storage.store import LEDGER, METADATA, WritableStore, with_retries
from haloconv_workers.layout import Array

T = TypeVar("T")

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[int]:
    """Half the system calls of `open`, after each of which a thread queues for Python's lock."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(folder: str) -> None:
    with _reading(folder) as descriptor:
        os.fsync(descriptor)


def _remove(path: str, keep: Collection[str] = ()) -> None:
    """Links are removed, never followed. Another process may be removing the same files, or adding to a ledger."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.unlink(path)
        for name in sorted(os.listdir(path), key=lambda name: name not in METADATA):
            if name not in keep:
                _remove(os.path.join(path, name))
        if not keep:
            try:
                os.rmdir(path)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
    return None


def _with_folders(path: str, action: Callable[[], T]) -> T:
    try:
        return action()
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return action()


def _move_unless_taken(draft: str, path: str) -> None:
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # No hard links on this file system: reserve the name, then fill it.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
        os.replace(draft, path)
    _remove(draft)


class Folder(WritableStore):
    def __init__(self, path: str) -> None:
        self.name = path

    def local_path(self, key: str = "") -> str:
        return os.path.join(self.name, key)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        def attempt() -> bytes:
            with _reading(self.local_path(key)) as descriptor:
                at, end, _ = slice(start, stop).indices(os.fstat(descriptor).st_size)
                parts = []
                while at < end and (part := os.pread(descriptor, end - at, at)):
                    parts.append(part)
                    at += len(part)
                return b"".join(parts)

        with contextlib.suppress(*_ABSENT):
            return with_retries(attempt)
        return None

    def read_into(self, key: str, start: int, out: memoryview) -> int:
        def attempt() -> int:
            with _reading(self.local_path(key)) as descriptor:
                return os.preadv(descriptor, [out], start)

        return with_retries(attempt)

    def size(self, key: str) -> int | None:
        with contextlib.suppress(*_ABSENT):
            return with_retries(lambda: os.path.getsize(self.local_path(key)))
        return None

    def names(self, key: str = "") -> list[str]:
        with contextlib.suppress(*_ABSENT):
            return sorted(os.listdir(self.local_path(key)))
        return []

    def _draft(self) -> str:
        """It lies in the ledger, so that a kill leaves nothing elsewhere."""
        return self.local_path(f"{LEDGER}/draft-{uuid.uuid4().hex}")

    def _publish(self, key: str, content: bytes | memoryview, durable: bool, move: Callable[[str, str], None]) -> None:
        draft, path = self._draft(), self.local_path(key)
        try:
            descriptor = _with_folders(draft, lambda: os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            try:
                rest = memoryview(content)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
                if durable:
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)
            _with_folders(path, lambda: move(draft, path))
        except BaseException:
            _remove(draft)
            raise
        if durable:
            _sync(os.path.dirname(path))

    def write(self, key: str, content: bytes | memoryview, durable: bool) -> None:
        with_retries(lambda: self._publish(key, content, durable, os.replace))

    def write_many(self, contents: Mapping[str, Array], durable: bool) -> None:
        stem, paths = self._draft(), [self.local_path(key) for key in contents]
        drafts, folders = [f"{stem}-{i}" for i in range(len(paths))], list(set(map(os.path.dirname, paths)))
        for folder in itertools.compress(folders, bulk.sizes(folders) < 0):
            with_retries(functools.partial(os.makedirs, folder, exist_ok=True))
        addresses, lengths = np.array([(content.ctypes.data, content.nbytes) for content in contents.values()]).T
        for key, draft, moved in zip(contents, drafts, bulk.write(drafts, paths, addresses, lengths, durable)):
            if not moved:
                _remove(draft)
                self.write(key, contents[key].data, durable)
        for folder in folders if durable else ():
            with_retries(functools.partial(_sync, folder))

    def create(self, key: str, content: bytes, durable: bool) -> bool:
        try:
            self._publish(key, content, durable, _move_unless_taken)
        except FileExistsError:
            return False
        return True

    def remove(self, key: str, keep: Collection[str] = ()) -> None:
        _remove(self.local_path(key), keep)

    def nearest_existing(self) -> str:
        path = self.name
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        return path

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.nearest_existing()).free
