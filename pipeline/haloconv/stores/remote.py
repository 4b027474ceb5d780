"""An object store or a web server, through fsspec. Nothing here renames or appends."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import hashlib
import logging
import operator
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from haloconv.base.extras import require
from haloconv.base.urls import BUCKET_SCHEMES, has_unusable_credentials, redacted, with_urls_redacted
from haloconv.stores.store import (
    REQUESTS,
    Entry,
    KeyFilter,
    Store,
    Unlistable,
    WritableStore,
    batched,
    join,
    with_retries,
)
from haloconv_workers.core.errors import JobError

T = TypeVar("T")

_LIBRARIES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "http": ("aiohttp", "http"),
              "https": ("aiohttp", "http")}  # fmt: skip
_LISTINGS = 4
"""Listings under way at once. Each holds about a kilobyte for every object."""
_FORMAT_MARKS = ("zarr.json", ".zarray", ".zgroup", "attributes.json", "info")
"""The objects that say what a folder holds. Readers ask for each in turn, and need only one."""
_VERSION_KEYS = ("ETag", "LastModified", "Last-Modified", "generation")
_URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]"

logger = logging.getLogger("haloconv")


def _errno(error: Exception) -> int:
    """The libraries raise many kinds of error. What matters is whether another try could help."""
    answer = getattr(error.__cause__, "response", None)
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(answer, dict) else None
    status = status or getattr(error, "status", None) or getattr(error, "code", None)
    if status == 501:
        return errno.ENOTSUP
    if isinstance(status, int) and 400 <= status < 500 and status not in (408, 409, 429):
        return {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST}.get(status, errno.EINVAL)
    kinds = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, PermissionError: errno.EACCES}
    for kind, number in kinds.items():
        if isinstance(error, kind):
            return number
    # gcsfs raises a bare OSError for a 403.
    is_forbidden = isinstance(error, OSError) and str(error).startswith("Forbidden")
    if is_forbidden or "Credentials" in type(error).__name__:
        return errno.EACCES
    return errno.EINVAL if isinstance(error, TypeError | ValueError) else errno.EIO


def _version(info: Mapping[str, Any]) -> int:
    """A number that changes when an object is written, from what S3, Google or a web server says of it."""
    modified = info.get("LastModified") or info.get("Last-Modified")
    marks = [info.get("ETag"), modified, info.get("generation")]
    return int.from_bytes(hashlib.sha256(" ".join(map(str, marks)).encode()).digest()[:7])


class Remote(WritableStore):
    rewrite_seconds = 1.0
    """Google Cloud Storage's limit."""

    def __init__(self, url: str, options: Mapping[str, Any], denied_chunks: str | None = None) -> None:
        self._scheme = url.partition("://")[0].lower()
        if self._scheme not in _LIBRARIES:
            raise JobError(f"{self._scheme}:// is not a known kind of store.", "Use a path, s3://, gs:// or https://.")
        require(*_LIBRARIES[self._scheme], f"A {self._scheme}:// store")
        self.name = redacted(url)
        self.is_web = self._scheme not in BUCKET_SCHEMES
        if has_unusable_credentials(url):
            remedy = "Write / ? and # in them as %2F, %3F and %23." if self.is_web else "Put them in storage_options."
            raise JobError(f"The URL of {self.name} has credentials that can't be used there.", remedy)
        self._parts = urllib.parse.urlsplit(url)
        self._denied_chunks = denied_chunks
        self._given_options = dict(options)
        self._options = dict(options)
        if self.is_web:
            # The library would turn %2F into a slash, and a signature may cover the query as it was written.
            self._options["encoded"] = True
        if self._scheme == "s3":
            # botocore's default is 10. The ledger's requests come on top of those for chunks.
            pool = {"max_pool_connections": 2 * REQUESTS}
            self._options["config_kwargs"] = pool | dict(options.get("config_kwargs") or {})
            # Otherwise s3fs asks for each object's size before it fetches it. Many objects are fetched at once anyway.
            self._options.setdefault("max_concurrency", 1)
        if not self.is_web and "?versionId=" in url:
            raise JobError(f"{self.name} names a version, which only a single object has.", "Leave ?versionId= out.")

    @property
    def is_s3(self) -> bool:
        return self._scheme == "s3"

    def at(self, url: str) -> Remote:
        """The store at another URL, with the same options."""
        return Remote(url, self._given_options)

    def shares_server_with(self, other: Store) -> bool:
        """True if another store is reached in the same way, so that the server can copy between the two."""
        return isinstance(other, Remote) and (other._scheme, other._options) == (self._scheme, self._options)

    def _path(self, key: str) -> str:
        """What the library calls an object: a URL on the web, and otherwise `bucket/key`."""
        if not self.is_web:
            return join(self.name.partition("://")[2], key).replace("//", "/")
        root, query = (urllib.parse.quote(part, _URL_PUNCTUATION) for part in (self._parts.path, self._parts.query))
        path = join(root.rstrip("/") or "/", urllib.parse.quote(key))
        return self._parts._replace(path=path.replace("//", "/"), query=query).geturl()

    def _call(self, action: Callable[[Any], T]) -> T:
        import fsspec

        def attempt() -> T:
            try:
                return action(fsspec.filesystem(self._scheme, **{**self._options, "use_listings_cache": False}))
            except Exception as error:
                failure = OSError(_errno(error), with_urls_redacted(f"{type(error).__name__}: {error}"))
            # Raised out here, the failure doesn't carry the library's error, and the URL in it, to any log.
            raise failure

        return with_retries(attempt)

    def _unless_absent(self, key: str, action: Callable[[Any], T]) -> T | None:
        try:
            return self._call(action)
        except FileNotFoundError:
            return None
        except PermissionError as denial:
            self._check_denial(key, denial)
            return None

    def _has_readable_mark(self, folder: str) -> bool:
        for mark in _FORMAT_MARKS:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                self._call(operator.methodcaller("cat_file", self._path(join(folder, mark)), start=0, end=1))
                return True
        return False

    def _check_denial(self, key: str, denial: PermissionError) -> None:
        """Raise PermissionError unless a denied key is known to be absent.

        Some stores answer 403 for an absent key. S3 does so to anyone who may not list the bucket.
        """
        folder, _, name = key.rpartition("/")
        with contextlib.suppress(Unlistable):
            if any(entry.key == name for entry in self._list(folder, name)):
                raise denial
            return
        if name in _FORMAT_MARKS and self._has_readable_mark(folder):
            return
        # Ask each time: if our access has ended, every key is denied, and none may pass as absent.
        if self._denied_chunks is None or not self._has_readable_mark(""):
            raise denial
        if self._denied_chunks != "absent":
            raise PermissionError(
                errno.EACCES,
                f"{key} is denied ({denial.strerror}), and no listing shows whether it exists. If this server denies "
                "only what is absent, set the input's denied_chunks to absent",
            )

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if self.is_web and start < 0:
            if (size := self.size(key)) is None:
                return None
            start = max(0, size + start)
            stop = size
        content: bytes | None = self._unless_absent(
            key, lambda fs: fs.cat_file(self._path(key), start=start or None, end=stop)
        )
        # A web server may ignore the range, and send everything.
        if content is not None and stop is not None and len(content) > stop - start:
            return content[start:stop]
        return content

    def _info(self, key: str) -> dict[str, Any] | None:
        def look(fs: Any) -> dict[str, Any] | None:
            try:
                info: dict[str, Any] = fs.info(self._path(key))
            except FileNotFoundError as error:
                # The HTTP library reports every failure as an absent file, and gives the true one as its cause.
                if self.is_web and isinstance(error.__cause__, Exception):
                    raise error.__cause__ from None
                raise
            if info["type"] == "directory":
                return None
            return info | {"size": info["size"] or len(fs.cat_file(self._path(key)))}

        return self._unless_absent(key, look)

    def size(self, key: str) -> int | None:
        info = self._info(key)
        return None if info is None else int(info["size"])

    def describe(self, key: str) -> Entry | None:
        if (info := self._info(key)) is None:
            return None
        if not any(map(info.get, _VERSION_KEYS)):
            raise Unlistable(errno.ENOTSUP, "the server doesn't say when an object was written")
        return Entry(key, info["size"], _version(info))

    def names(self, key: str = "") -> list[str]:
        if not self.is_web:
            with contextlib.suppress(FileNotFoundError):
                own = self._path(key)
                paths = [path.rstrip("/") for path in self._call(lambda fs: fs.ls(own, False))]
                return sorted({path.rpartition("/")[2] for path in paths if path != own})
        return []

    def _list(self, folder: str, prefix: str) -> list[Entry]:
        if self.is_web:
            raise Unlistable(errno.ENOTSUP, "a web server can't be listed")
        root = self._path(folder)
        try:
            found = self._call(lambda fs: fs.find(root, prefix=prefix, detail=True))
        except FileNotFoundError:
            return []
        except PermissionError as error:
            raise Unlistable(error.errno, error.strerror) from None
        # Some tools mark a folder with an empty object, whose key ends in a slash.
        return [
            Entry(path[len(root) + 1 :], info["size"], _version(info))
            for path, info in found.items()
            if path.startswith(f"{root}/") and not path.endswith("/")
        ]

    def walk(self, key: str = "", only: KeyFilter | None = None) -> Iterator[Entry]:
        with ThreadPoolExecutor(_LISTINGS) as pool:
            for prefixes in batched(only.prefixes() if only else [""], _LISTINGS):
                for entries in pool.map(functools.partial(self._list, key), prefixes):
                    yield from (entry for entry in entries if only is None or only.wants(entry.key))

    def write(self, key: str, content: bytes | memoryview, durable: bool) -> None:
        self._call(lambda fs: fs.pipe_file(self._path(key), bytes(content)))

    def put_file(self, path: str, key: str) -> None:
        """Write an object from a local file."""
        self._call(lambda fs: fs.put_file(path, self._path(key)))

    def copy_object(self, url: str, key: str) -> None:
        """Let the server copy an object of a store that it shares with this one."""
        self._call(lambda fs: fs.cp_file(self.at(url)._path(""), self._path(key)))

    def call_s3(self, method: str, **arguments: Any) -> Any:
        """Make one of botocore's requests about the object, or the bucket, that this store's URL names."""
        bucket, _, key = self._path("").partition("/")
        names = {"Bucket": bucket, "Key": key} if key else {"Bucket": bucket}
        return self._call(lambda fs: fs.call_s3(method, **names, **arguments))

    def create(self, key: str, content: bytes, durable: bool) -> bool:
        try:
            if self.size(key) is None:
                self._call(lambda fs: fs.pipe_file(self._path(key), content, mode="create"))
        except FileExistsError:
            pass
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL):
                raise
            self.write(key, content, durable)
            logger.warning(
                f"{self.name} has no conditional writes, so two jobs that start there at the same moment may both "
                "proceed. Give each job an output of its own."
            )
            # The last write wins. A rival that saw no object either has this long to finish its own.
            time.sleep(self.rewrite_seconds)
        # A put may have succeeded though its answer was lost.
        return self.read(key) == content

    def remove(self, keys: Sequence[str]) -> None:
        def send(method: str, paths: str | list[str]) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._call(operator.methodcaller(method, paths))

        # `rm` takes a thousand keys a request, but expands [ ] * and ? as patterns. `rm_file` takes one, literally.
        paths = [self._path(key) for key in keys]
        if len(paths) == 1:
            send("rm_file", paths[0])
        elif any(map(glob.has_magic, paths)):
            with ThreadPoolExecutor(REQUESTS) as pool:
                list(pool.map(functools.partial(send, "rm_file"), paths))
        elif paths:
            send("rm", paths)
