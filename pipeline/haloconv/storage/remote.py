"""An object store or a web server, through fsspec. Nothing here renames or appends."""

from __future__ import annotations

import contextlib
import errno
import urllib.parse
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from haloconv.extras import require
from haloconv.storage.store import METADATA, WritableStore, join, redacted, with_retries
from haloconv_workers.errors import JobError

T = TypeVar("T")

_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "http": ("aiohttp", "http"),
              "https": ("aiohttp", "http")}  # fmt: skip


def _errno(error: Exception) -> int:
    """The libraries raise many kinds of error. What matters is whether another try could help."""
    answer = getattr(error.__cause__, "response", None)
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(answer, dict) else None
    status = status or getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int) and 400 <= status < 500 and status not in (408, 409, 429):
        return {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}.get(status, errno.EINVAL)
    kinds = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, PermissionError: errno.EACCES}
    for kind, number in kinds.items():
        if isinstance(error, kind):
            return number
    if "Credentials" in type(error).__name__:
        return errno.EACCES
    return errno.EINVAL if isinstance(error, TypeError | ValueError) else errno.EIO


class Remote(WritableStore):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in _LIBRARIES:
            raise JobError(f"{parts.scheme}:// is not a known kind of store. Use a path, s3://, gs:// or https://.")
        require(*_LIBRARIES[parts.scheme], f"A {parts.scheme}:// store")
        self.name = redacted(url)
        self.is_web = parts.scheme.startswith("http")
        self._parts, self._options = parts, dict(options)

    def _url(self, key: str) -> str:
        key = urllib.parse.quote(key) if self.is_web else key
        return self._parts._replace(path=join(self._parts.path.rstrip("/") or "/", key).replace("//", "/")).geturl()

    def _call(self, action: Callable[[Any], T]) -> T:
        import fsspec

        def attempt() -> T:
            try:
                return action(fsspec.filesystem(self._parts.scheme, **{**self._options, "use_listings_cache": False}))
            except Exception as error:
                text = f"{type(error).__name__}: {error}"
                for secret in filter(None, (self._parts.password, self._parts.query)):
                    text = text.replace(secret, "...")
                raise OSError(_errno(error), text) from None

        return with_retries(attempt)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if self.is_web and start < 0:
            if (size := self.size(key)) is None:
                return None
            start, stop = max(0, size + start), size
        with contextlib.suppress(FileNotFoundError):
            content: bytes = self._call(lambda fs: fs.cat_file(self._url(key), start=start or None, end=stop))
            # A web server may ignore the range, and send everything.
            return content[start:stop] if stop is not None and len(content) > stop - start else content
        return None

    def size(self, key: str) -> int | None:
        def look(fs: Any) -> int | None:
            try:
                info = fs.info(self._url(key))
            except FileNotFoundError as error:
                # The HTTP library reports every failure as an absent file, and gives the true one as its cause.
                if self.is_web and isinstance(error.__cause__, Exception):
                    raise error.__cause__ from None
                raise
            return None if info["type"] == "directory" else info["size"] or len(fs.cat_file(self._url(key)))

        with contextlib.suppress(FileNotFoundError):
            return self._call(look)
        return None

    def names(self, key: str = "") -> list[str]:
        if not self.is_web:
            with contextlib.suppress(FileNotFoundError):
                paths, own = self._call(lambda fs: (fs.ls(self._url(key), False), fs._strip_protocol(self._url(key))))
                return sorted({path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != own})
        return []

    def write(self, key: str, content: bytes | memoryview, durable: bool) -> None:
        self._call(lambda fs: fs.pipe_file(self._url(key), bytes(content)))

    def create(self, key: str, content: bytes, durable: bool) -> bool:
        with contextlib.suppress(FileExistsError):
            if self.size(key) is None:
                self._call(lambda fs: fs.pipe_file(self._url(key), content, mode="create"))
        # A put may have succeeded though its answer was lost.
        return self.read(key) == content

    def remove(self, key: str, keep: Collection[str] = ()) -> None:
        def sweep(fs: Any) -> None:
            root = fs._strip_protocol(self._url(key))
            paths = [path for path in fs.find(root) if path[len(root) + 1 :].partition("/")[0] not in keep]
            for first in (True, False):
                if batch := [path for path in paths if (path.rpartition("/")[2] in METADATA) == first]:
                    with contextlib.suppress(FileNotFoundError):
                        fs.rm(batch)

        self._call(sweep)
