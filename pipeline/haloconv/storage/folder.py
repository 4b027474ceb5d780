"""A folder on a local or shared file system."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Collection, Iterator

from haloconv.storage.store import LEDGER, METADATA, WritableStore, with_retries

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def _sync(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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


class Folder(WritableStore):
    def __init__(self, path: str) -> None:
        self.name = path

    def local_path(self, key: str = "") -> str:
        return os.path.join(self.name, key)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        def attempt() -> bytes | None:
            with contextlib.suppress(*_ABSENT), open(self.local_path(key), "rb") as file:
                size = os.fstat(file.fileno()).st_size
                first = file.seek(max(0, size + start) if start < 0 else min(start, size))
                return file.read(max(0, min(size, size if stop is None else stop) - first))
            return None

        return with_retries(attempt)

    def size(self, key: str) -> int | None:
        with contextlib.suppress(*_ABSENT):
            return with_retries(lambda: os.path.getsize(self.local_path(key)))
        return None

    def names(self, key: str = "") -> list[str]:
        with contextlib.suppress(*_ABSENT):
            return sorted(os.listdir(self.local_path(key)))
        return []

    @contextlib.contextmanager
    def _draft(self, key: str, content: bytes | memoryview, durable: bool) -> Iterator[str]:
        """A complete file to move to `key`. It lies in the ledger, so that a kill leaves nothing elsewhere."""
        draft, folder = self.local_path(f"{LEDGER}/draft-{uuid.uuid4().hex}"), os.path.dirname(self.local_path(key))
        os.makedirs(os.path.dirname(draft), exist_ok=True)
        os.makedirs(folder, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                file.write(content)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            yield draft
        finally:
            _remove(draft)
        if durable:
            _sync(folder)

    def write(self, key: str, content: bytes | memoryview, durable: bool) -> None:
        def attempt() -> None:
            with self._draft(key, content, durable) as draft:
                os.replace(draft, self.local_path(key))

        with_retries(attempt)

    def create(self, key: str, content: bytes, durable: bool) -> bool:
        try:
            with self._draft(key, content, durable) as draft:
                try:
                    os.link(draft, self.local_path(key))
                except OSError as error:
                    if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                        raise
                    # No hard links on this file system: reserve the name, then fill it.
                    os.close(os.open(self.local_path(key), os.O_CREAT | os.O_EXCL, 0o666))
                    os.replace(draft, self.local_path(key))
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
