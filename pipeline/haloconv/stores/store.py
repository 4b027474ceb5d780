"""A store holds objects under keys: a folder, a zip file or an object store."""

from __future__ import annotations

import errno
import itertools
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from haloconv.base import limits
from haloconv.base.documents import parse_json
from haloconv_workers.core.errors import JobError, RunError

T = TypeVar("T")

METADATA = ("zarr.json", ".zmetadata", ".zarray", ".zgroup", ".zattrs")
LEDGER = ".haloconv"
REQUESTS = 16
"""Requests that one process has open to an object store or a shared file system."""

_TRANSIENT_NAMES = ("EIO", "EAGAIN", "EBUSY", "ESTALE", "ETIMEDOUT", "EREMOTEIO", "ECONNRESET")
_TRANSIENT = {getattr(errno, name) for name in _TRANSIENT_NAMES if hasattr(errno, name)}
_DELAYS = (0.1, 0.3, 1.0, 3.0, 8.0)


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


def join(*keys: str) -> str:
    return "/".join(key for key in keys if key)


def batched(items: Iterable[T], count: int) -> Iterator[list[T]]:
    """`itertools.batched`, which Python 3.11 lacks."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, count)):
        yield batch


class Entry(NamedTuple):
    """An object, as a listing shows it."""

    key: str
    """Relative to the folder that was listed."""
    size: int
    version: int
    """It changes whenever the object is written. In a folder it is the modification time, in nanoseconds."""
    is_link: bool = False
    """Only for a symbolic link that was not followed."""


class KeyFilter(Protocol):
    """Narrows a listing to the keys that are wanted."""

    def prefixes(self) -> Iterable[str]:
        """Every wanted key starts with one of these. An object store is asked for one at a time, to bound memory."""

    def wants(self, key: str) -> bool: ...

    def leads_to_wanted(self, folder: str) -> bool: ...


class Unlistable(OSError):
    """A web server, or a bucket that allows reading but not listing."""


class Store(ABC):
    """Picklable. Keys are literal, never patterns. Failures are OSErrors, raised after any retries."""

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
        """An object's size in bytes, or None if it is absent."""

    @abstractmethod
    def names(self, key: str = "") -> list[str]:
        """What lies directly under a key."""

    @abstractmethod
    def walk(self, key: str = "", only: KeyFilter | None = None) -> Iterator[Entry]:
        """The objects at any depth under a key, in no particular order. Raises Unlistable.

        Without a filter, a symbolic link is an entry of its own. With one, links are followed as a reader would.
        """

    def describe(self, key: str) -> Entry | None:
        """An object's size and version where there is no listing, or None if it is absent. Raises Unlistable."""
        raise Unlistable(errno.ENOTSUP, "the store gives no version of a single object")

    def check_absent(self, key: str) -> None:  # noqa: B027
        """Raise OSError if something else, such as a broken link, is in the place of an absent object."""

    def read_into(self, key: str, start: int, out: memoryview) -> int:
        """Fill `out` from `start` on, as far as the object goes. Returns the count."""
        content = self.read(key, start, start + len(out)) or b""
        out[: len(content)] = content
        return len(content)

    def local_path(self, key: str = "") -> str | None:
        return None

    def read_json(self, key: str) -> Any:
        content = self.read(key, 0, limits.DOCUMENT_BYTES if self.local_path() else None)
        try:
            return None if content is None else parse_json(content)
        except ValueError as error:
            raise JobError(f"{self.label(key)} is not valid JSON ({error}).", "Restore it from its source.") from None

    def inside(self, key: object, named_by: str) -> str:
        """Check a key that came from the store's own metadata."""
        parts = str(key).replace("\\", "/").split("/")
        if not isinstance(key, str) or ".." in parts or not parts[0] or ":" in parts[0] or "%" in key or "\0" in key:
            raise JobError(
                f'{self.label(named_by)} names the path "{key}", which leads outside the store.', "Correct it."
            )
        return join(*(part for part in parts if part != "."))


class WritableStore(Store):
    rewrite_seconds = 0.0
    """The least time between two writes to one key."""

    @abstractmethod
    def write(self, key: str, content: bytes | memoryview, durable: bool) -> None:
        """Readers see the old object or the whole new one."""

    def write_many(self, contents: Mapping[str, bytes | memoryview], durable: bool) -> None:
        """A few objects by key."""
        for key, content in contents.items():
            self.write(key, content, durable)

    @abstractmethod
    def create(self, key: str, content: bytes, durable: bool) -> bool:
        """Write an object unless it exists. Of several writers, one gets True."""

    @abstractmethod
    def remove(self, keys: Sequence[str]) -> None:
        """Remove exactly these objects, if they exist. An object store may leave some without a word."""

    def remove_folder_if_empty(self, key: str) -> None:
        """Only a file system has folders of their own."""

    def remove_empty_folders(self) -> None:
        """At any depth below the root."""

    def free_bytes(self) -> int | None:
        return None


def write_failure(store: Store, error: OSError) -> RunError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space." if full else "Make it writable."
    return RunError(f"Can't write to {store.name}: {error.strerror}.", remedy)
