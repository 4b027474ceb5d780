"""A Zarr store in a zip file, made from inside the store or from its parent folder."""

from __future__ import annotations

import errno
import functools
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from haloconv.stores.store import METADATA, Entry, KeyFilter, Store, join
from haloconv_workers.core.errors import JobError


@functools.lru_cache(maxsize=4)
def _opened(path: str, _modified: int) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    """The file, and its members by their keys in the store."""
    file = zipfile.ZipFile(path)
    members = {
        info.filename.replace("\\", "/").removeprefix("./"): info for info in file.infolist() if not info.is_dir()
    }
    members = {key: info for key, info in members.items() if not key.startswith("__MACOSX/")}
    roots = sorted({key.rpartition("/")[0] for key in members if key.rpartition("/")[2] in METADATA}, key=len)
    if roots and roots[0] and all(f"{root}/".startswith(f"{roots[0]}/") for root in roots):
        members |= {key[len(roots[0]) + 1 :]: info for key, info in members.items() if key.startswith(f"{roots[0]}/")}
    return file, members


class Archive(Store):
    def __init__(self, file: str, prefix: str) -> None:
        self.name = join(file, prefix)
        self.file = file
        self._prefix = prefix
        self._modified = os.stat(file).st_mtime_ns

    @property
    def _members(self) -> dict[str, zipfile.ZipInfo]:
        return _opened(self.file, self._modified)[1]

    def read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if (info := self._members.get(join(self._prefix, key))) is None:
            return None
        try:
            with _opened(self.file, self._modified)[0].open(info) as member:
                first = member.seek(max(0, info.file_size + start) if start < 0 else start)
                return member.read(-1 if stop is None else stop - first)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise OSError(errno.EBADMSG, str(error)) from None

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
        if path.is_file() and (path.suffix.lower() in (".zip", ".ozx") or zipfile.is_zipfile(path)):
            if not zipfile.is_zipfile(path):
                raise JobError(f"{path} is not a zip file, or is cut short. Copy it again.")
            return Archive(str(path), location[len(str(path)) + 1 :])
    return None
