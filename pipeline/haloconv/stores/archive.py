"""A Zarr store in a zip file, made from inside the store or from its parent folder."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import struct
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haloconv.base import limits
from haloconv.base.amounts import format_bytes
from haloconv.stores.inflating import InflatedStream
from haloconv.stores.store import METADATA, Entry, KeyFilter, Store, join
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.errors import JobError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""What precedes a member: a signature, and the lengths of the name and the extra field that follow."""
_ENCRYPTED = 1
_OPEN_STREAMS = 32
_MOST_BYTES_A_VALUE = 64
_SLACK_BYTES = 64 << 20
"""No encoding takes more than `_MOST_BYTES_A_VALUE` for each value of a chunk, and this much besides."""


@contextlib.contextmanager
def _damage_as_os_error() -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # zipfile and each decompressor have errors of their own
        raise OSError(errno.EBADMSG, str(error) or "the zip file is cut short") from None


def _by_key(file: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """A zip file's members, by their keys in the store."""
    members = {info.filename.replace("\\", "/").removeprefix("./"): info for info in file.infolist()}
    members = {key: info for key, info in members.items() if not key.startswith("__MACOSX/") and key.rpartition("/")[2]}
    roots = sorted({key.rpartition("/")[0] for key in members if key.rpartition("/")[2] in METADATA}, key=len)
    if roots and roots[0] and all(f"{root}/".startswith(f"{roots[0]}/") for root in roots):
        members |= {key[len(roots[0]) + 1 :]: info for key, info in members.items() if key.startswith(f"{roots[0]}/")}
    return members


class _ZipReader:
    """An open zip file. It reads a range of a member in place, where `zipfile` would begin at the member's start."""

    def __init__(self, path: str) -> None:
        self._file = zipfile.ZipFile(path)
        self.members = _by_key(self._file)
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._streams: Cache[InflatedStream] = Cache(_OPEN_STREAMS, lambda _: 1)

    def _content_offset(self, info: zipfile.ZipInfo) -> int:
        header = os.pread(self._descriptor, _LOCAL_HEADER.size, info.header_offset)
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        if signature != b"PK\x03\x04":
            raise ValueError(f"the header of {info.filename} is damaged")
        return info.header_offset + len(header) + int(name_bytes + extra_bytes)

    def _stream(self, info: zipfile.ZipInfo) -> InflatedStream:
        return InflatedStream.of_zip_member(self._descriptor, self._content_offset(info), info.file_size, info.CRC)

    def _read_stored(self, info: zipfile.ZipInfo, start: int, stop: int) -> bytes:
        offset = self._content_offset(info)
        if offset + stop > os.fstat(self._descriptor).st_size:
            raise ValueError(f"the zip file ends before {info.filename} does")
        return os.pread(self._descriptor, stop - start, offset + start)

    def read(self, info: zipfile.ZipInfo, start: int, stop: int) -> bytes:
        if stop - start < info.file_size and not info.flag_bits & _ENCRYPTED:
            if info.compress_type == zipfile.ZIP_STORED:
                return self._read_stored(info, start, stop)
            if info.compress_type == zipfile.ZIP_DEFLATED:
                return self._streams.get(info, lambda: self._stream(info)).read(start, stop)
        with self._file.open(info) as member:
            member.seek(start)
            # Without a count, zipfile would inflate far beyond the size that the directory states.
            return member.read(stop - start)


@functools.lru_cache(maxsize=4)
def _opened(path: str, _modified: int) -> _ZipReader:
    with _damage_as_os_error():
        return _ZipReader(path)


class Archive(Store):
    def __init__(self, file: str, prefix: str) -> None:
        self.name = join(file, prefix)
        self.file = file
        self._prefix = prefix
        self._modified = os.stat(file).st_mtime_ns

    @property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        return _opened(self.file, self._modified).members

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if (info := self._members.get(join(self._prefix, key))) is None:
            return None
        first, end, _ = slice(start, stop).indices(info.file_size)
        with _damage_as_os_error():
            return _opened(self.file, self._modified).read(info, first, max(first, end))

    def _refuse_over(self, key: str, most: int, what: str) -> None:
        if (size := self.size(key) or 0) > most:
            raise JobError(
                f"{self.label(key)} would inflate to {format_bytes(size)}, far too much for {what}.",
                "Check what wrote the zip file.",
            )

    def check_inflated_size(self, key: str, values: int) -> None:
        """Raise JobError if a chunk or a shard of this many values would inflate to more than they can take."""
        self._refuse_over(key, _MOST_BYTES_A_VALUE * values + _SLACK_BYTES, f"{values:,} values")

    def read_json(self, key: str) -> Any:
        self._refuse_over(key, limits.DOCUMENT_BYTES, "metadata")
        return super().read_json(key)

    def size(self, key: str) -> int | None:
        info = self._members.get(join(self._prefix, key))
        return None if info is None else info.file_size

    def names(self, key: str = "") -> list[str]:
        return sorted({entry.key.partition("/")[0] for entry in self.walk(key)})

    def walk(self, key: str = "", only: KeyFilter | None = None) -> Iterator[Entry]:
        folder = join(self._prefix, key)
        prefix = f"{folder}/" if folder else ""
        for name, info in self._members.items():
            if name.startswith(prefix) and (only is None or only.wants(name[len(prefix) :])):
                yield Entry(name[len(prefix) :], info.file_size, info.CRC)


def find(location: str) -> Archive | None:
    """The zip file that `location` is or lies in, as in `data.zip/group/array`."""
    for path in (Path(location), *Path(location).parents):
        if os.path.isfile(path) and (path.suffix.lower() in (".zip", ".ozx") or zipfile.is_zipfile(path)):
            if not zipfile.is_zipfile(path):
                raise JobError(f"{path} is not a zip file, or is cut short.", "Copy it again.")
            return Archive(str(path), location[len(str(path)) + 1 :])
    return None
