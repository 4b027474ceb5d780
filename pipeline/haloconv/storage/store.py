"""A place that holds objects under keys: a folder, a zip file or an object store."""

from __future__ import annotations

import errno
import json
import random
import time
import urllib.parse
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from haloconv.job.fields import is_url
from haloconv.text import decode
from haloconv_workers.errors import JobError, RunError
from haloconv_workers.layout import Array

T = TypeVar("T")

METADATA = ("zarr.json", ".zmetadata", ".zarray", ".zgroup", ".zattrs")
LEDGER = ".haloconv"

_TRANSIENT = {errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ETIMEDOUT, errno.EREMOTEIO, errno.ECONNRESET}
_DELAYS = (0.1, 0.3, 1.0, 3.0, 8.0)
_DOCUMENT_BYTES = 256 << 20


def with_retries(action: Callable[[], T]) -> T:
    """Repeat an action that fails in a way that may pass, waiting longer each time."""
    for delay in _DELAYS:
        try:
            return action()
        except OSError as error:
            if error.errno not in _TRANSIENT:
                raise
        time.sleep(delay * random.uniform(0.7, 1.3))
    return action()


def redacted(location: str) -> str:
    """A URL without the user, password and query, which may be credentials."""
    if not is_url(location):
        return location
    parts = urllib.parse.urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}".rstrip("/")


def join(*keys: str) -> str:
    return "/".join(key for key in keys if key)


class Store(ABC):
    """Picklable. Failures are OSErrors, raised after any retries."""

    name: str
    """The location, without credentials."""

    def __repr__(self) -> str:
        return self.name

    def label(self, key: str) -> str:
        return join(self.name, key)

    @abstractmethod
    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """An object's bytes, or None if it is absent. A negative start counts from the end."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """None if the object is absent."""

    @abstractmethod
    def names(self, key: str = "") -> list[str]:
        """What lies directly under a key."""

    def read_into(self, key: str, start: int, out: memoryview) -> int:
        """Fill `out` from `start` on, as far as the object goes. Returns the count."""
        content = self.read(key, start, start + len(out)) or b""
        out[: len(content)] = content
        return len(content)

    def local_path(self, key: str = "") -> str | None:
        return None

    def read_json(self, key: str) -> Any:
        content = self.read(key, 0, _DOCUMENT_BYTES if self.local_path() else None)
        try:
            return None if content is None else json.loads(decode(content))
        except (ValueError, RecursionError) as error:
            raise JobError(f"{self.label(key)} is not valid JSON ({error}). Restore it from its source.") from None

    def inside(self, key: object, named_by: str) -> str:
        """Check a key that came from the store's own metadata."""
        parts = str(key).replace("\\", "/").split("/")
        if not isinstance(key, str) or ".." in parts or not parts[0] or ":" in parts[0] or "%" in key or "\0" in key:
            raise JobError(f'{self.label(named_by)} names the path "{key}", which leads outside the store. Correct it.')
        return join(*(part for part in parts if part != "."))


class WritableStore(Store):
    @abstractmethod
    def write(self, key: str, content: bytes | memoryview, durable: bool) -> None:
        """Readers see the old object or the whole new one."""

    def write_many(self, contents: Mapping[str, Array], durable: bool) -> None:
        """A few objects by key, each given as contiguous bytes."""
        for key, content in contents.items():
            self.write(key, content.data, durable)

    @abstractmethod
    def create(self, key: str, content: bytes, durable: bool) -> bool:
        """Write an object unless it exists. Of several writers, one gets True."""

    @abstractmethod
    def remove(self, key: str, keep: Collection[str] = ()) -> None:
        """Remove all under a key, but for the names in `keep`. An array's metadata goes before its chunks."""

    def free_bytes(self) -> int | None:
        return None


def write_failure(store: Store, error: OSError) -> RunError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return RunError(
        f"Can't write to {store.name}: {error.strerror}. {'Free some space' if full else 'Make it writable'}."
    )


def open_store(location: str, options: Mapping[str, Any] | None = None) -> Store:
    from haloconv.storage import archive, folder, remote

    if is_url(location):
        return remote.Remote(location, options or {})
    return archive.find(location) or folder.Folder(location)
