"""A folder on a local or shared file system."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from haloconv.base.regular_files import check_mode
from haloconv.stores.store import LEDGER, REQUESTS, Entry, KeyFilter, WritableStore, batched, join, with_retries

T = TypeVar("T")

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_FILES_A_THREAD = 256
_REQUEST_SECONDS = 50e-6
"""If a file's size comes sooner, no server was asked. More threads would then only wait for the GIL."""
_OPEN_DRAFTS = 16
"""The files that a thread writes before it waits for the disk."""


@contextlib.contextmanager
def _reading(path: str) -> Iterator[int]:
    """A file descriptor. It takes half the system calls of `open`, after each of which a thread waits for the GIL."""
    # O_NONBLOCK changes nothing for a file. Without it, opening a pipe would wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: str) -> None:
    """Make a file, or the names in a folder, durable."""
    with _reading(path) as descriptor:
        os.fsync(descriptor)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.unlink(path)


def _in_the_way(path: str, what: str) -> OSError:
    return OSError(errno.EINVAL, f"{path} is {what}")


def _files(root: str, only: KeyFilter | None) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """All that lies under `root` and is not a folder, with its key. Another process may be removing some of it."""
    pending = [""]
    while pending:
        folder = pending.pop()
        with contextlib.suppress(*_ABSENT), os.scandir(os.path.join(root, folder)) as items:
            for item in items:
                key = join(folder, item.name)
                if only is None:
                    if item.is_dir(follow_symlinks=False):
                        pending.append(key)
                    else:
                        yield key, item
                elif only.wants(key):
                    if item.is_dir():
                        raise _in_the_way(item.path, "a folder, not a chunk")
                    yield key, item
                elif only.leads_to_wanted(key):
                    if not item.is_dir():
                        raise _in_the_way(item.path, "a file or a broken link, not a folder of chunks")
                    pending.append(key)


def _entries(files: list[tuple[str, os.DirEntry[str]]], follow_links: bool) -> list[Entry]:
    entries = []
    for key, item in files:
        try:
            status = with_retries(functools.partial(item.stat, follow_symlinks=follow_links))
        except FileNotFoundError:
            if os.path.islink(item.path):
                raise _in_the_way(item.path, "a broken link") from None
        else:
            if follow_links:
                check_mode(item.path, status.st_mode)
            entries.append(Entry(key, status.st_size, status.st_mtime_ns, stat.S_ISLNK(status.st_mode)))
    return entries


def _nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _with_folders(path: str, action: Callable[[], T]) -> T:
    """Another process may remove a folder again while it is empty, so there are a few tries."""
    for _ in range(3):
        with contextlib.suppress(FileNotFoundError):
            return action()
        os.makedirs(os.path.dirname(path), exist_ok=True)
    return action()


def _write_new_files(paths: Sequence[str], contents: Sequence[bytes | memoryview], durable: bool) -> None:
    """All are on their way to the disk before the first is waited for, so one commit of its journal serves many."""
    with contextlib.ExitStack() as files:
        descriptors = []
        for path, content in zip(paths, contents):
            descriptor = _with_folders(
                path, functools.partial(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            )
            files.callback(os.close, descriptor)
            descriptors.append(descriptor)
            rest = memoryview(content)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            if durable and len(paths) > 1 and sys.platform == "linux":
                # Linux answers this by starting to write the file's pages.
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if durable:
            for descriptor in descriptors:
                os.fsync(descriptor)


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
                status = os.fstat(descriptor)
                check_mode(self.local_path(key), status.st_mode)
                at, end, _ = slice(start, stop).indices(status.st_size)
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
        entry = self.entry(key)
        return None if entry is None else entry.size

    def entry(self, key: str) -> Entry | None:
        """The size and time of one file, or None if no file is there."""
        with contextlib.suppress(*_ABSENT):
            status = with_retries(lambda: os.stat(self.local_path(key)))
            if not stat.S_ISDIR(status.st_mode):
                return Entry(key, status.st_size, status.st_mtime_ns)
        return None

    def check_absent(self, key: str) -> None:
        path = self.local_path(key)
        nearest = _nearest_existing(path)
        if not os.path.exists(nearest):
            raise _in_the_way(nearest, "a broken link")
        if nearest == path and os.path.isdir(path):
            raise _in_the_way(path, "a folder, not a chunk")
        if nearest != path and not os.path.isdir(nearest):
            raise _in_the_way(nearest, "a file, not a folder of chunks")

    def walk(self, key: str = "", only: KeyFilter | None = None) -> Iterator[Entry]:
        describe = functools.partial(_entries, follow_links=only is not None)
        batches = batched(_files(self.local_path(key), only), _FILES_A_THREAD)
        for batch in batches:
            start = time.perf_counter()
            entries = describe(batch)
            is_slow = time.perf_counter() - start > len(batch) * _REQUEST_SECONDS
            yield from entries
            # On a shared file system each file's size is a request to a server, so several threads ask for the rest.
            if is_slow:
                break
        with ThreadPoolExecutor(REQUESTS) as pool:
            for group in batched(batches, REQUESTS):
                yield from itertools.chain.from_iterable(pool.map(describe, group))

    def names(self, key: str = "") -> list[str]:
        with contextlib.suppress(*_ABSENT):
            return sorted(os.listdir(self.local_path(key)))
        return []

    def _drafts(self, count: int) -> list[str]:
        """Paths for temporary files. They lie in the ledger, so that a kill leaves nothing elsewhere."""
        first = uuid.uuid4().int
        stem = self.local_path(f"{LEDGER}/draft-")
        return [f"{stem}{first ^ number:032x}" for number in range(count)]

    def _publish(
        self, contents: Sequence[tuple[str, bytes | memoryview]], durable: bool, move: Callable[[str, str], None]
    ) -> None:
        """Write drafts, and move them to their keys. The new names are durable only once their folders are synced."""
        drafts = self._drafts(len(contents))
        try:
            _write_new_files(drafts, [content for _, content in contents], durable)
            for draft, (key, _) in zip(drafts, contents):
                path = self.local_path(key)
                _with_folders(path, functools.partial(move, draft, path))
        except BaseException:
            for draft in drafts:
                _remove(draft)
            raise

    def _sync_folders(self, keys: Iterable[str]) -> None:
        for folder in {os.path.dirname(self.local_path(key)) for key in keys}:
            with_retries(functools.partial(sync, folder))

    def write(self, key: str, content: bytes | memoryview, durable: bool) -> None:
        self.write_many({key: content}, durable)

    def write_many(self, contents: Mapping[str, bytes | memoryview], durable: bool) -> None:
        for batch in batched(contents.items(), _OPEN_DRAFTS):
            with_retries(functools.partial(self._publish, batch, durable, os.replace))
        if durable:
            self._sync_folders(contents)

    def create(self, key: str, content: bytes, durable: bool) -> bool:
        try:
            self._publish([(key, content)], durable, _move_unless_taken)
        except FileExistsError:
            return False
        if durable:
            self._sync_folders([key])
        return True

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            with_retries(functools.partial(_remove, self.local_path(key)))

    def remove_folder_if_empty(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.local_path(key))

    def remove_empty_folders(self) -> None:
        for folder, subfolders, _ in os.walk(self.name, topdown=False):
            for name in subfolders:
                self.remove_folder_if_empty(os.path.relpath(os.path.join(folder, name), self.name))

    def nearest_existing(self) -> str:
        return _nearest_existing(self.name)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.nearest_existing()).free
