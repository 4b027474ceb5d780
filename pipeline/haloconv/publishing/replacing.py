"""Puts a checked file or Zarr store at its path, where it may replace an old one. Its functions raise OSError."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Sequence

from haloconv.outputs.formats.file_format import FileFormat
from haloconv.publishing import contents
from haloconv.stores.folder import Folder, sync
from haloconv.stores.stored_file import StoredFile


def sidecars(path: str, file_format: FileFormat) -> list[str]:
    """The files beside a file that its readers take as part of it."""
    return [path + suffix for suffix in file_format.sidecar_suffixes if os.path.lexists(path + suffix)]


def _copy_access(old: str, new: str) -> None:
    """Give `new` the mode and the group of `old`. A group that can't be kept passes its rights to no other."""
    status = os.stat(old)
    mode = stat.S_IMODE(status.st_mode)
    if status.st_gid != os.stat(new).st_gid:
        try:
            os.chown(new, -1, status.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(os.stat(new).st_mode):
        os.chmod(new, mode)


def _rename_all(moves: Sequence[tuple[str, str]]) -> None:
    """Make these renames in order. If one fails, those before it are undone."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()


def place_file(file: str, draft: str, path: str, file_format: FileFormat) -> None:
    """Move a file, and the sidecars of its draft, to `path`. The old file's sidecars move into the draft's folder.

    The file is the draft itself, unless it was written in place. It goes last, so it is never seen with another file's
    sidecars.
    """
    new_sidecars = sidecars(draft, file_format)
    if os.path.lexists(path):
        for new in (file, *new_sidecars):
            _copy_access(path, new)
    old_moves = [(old, f"{draft}-old{old.removeprefix(path)}") for old in sidecars(path, file_format)]
    new_moves = [(new, path + new.removeprefix(draft)) for new in new_sidecars]
    _rename_all([*old_moves, *new_moves, (file, path)])


def place_sidecars(draft: str, file: StoredFile, file_format: FileFormat) -> None:
    """Give a file's place in a bucket the sidecars of its draft, and no others. The file itself goes last."""
    file.store.remove([old.key for old in file.sidecars(file_format.sidecar_suffixes)])
    for new in sidecars(draft, file_format):
        with open(new, "rb") as sidecar:
            file.store.write(file.key + new.removeprefix(draft), sidecar.read(), True)


def place_store(new: str, path: str, draft: str) -> None:
    """Move a Zarr store to `path`, or copy it if it lies on another file system. `draft` is a free name near `path`."""
    try:
        _move_store(new, path, f"{draft}-old")
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.copytree(new, draft)
        for folder, _, names in os.walk(draft):
            for name in (*names, ""):
                sync(os.path.join(folder, name))
        _move_store(draft, path, f"{draft}-old")
        shutil.rmtree(new)


def _move_store(new: str, path: str, aside: str) -> None:
    """Rename a Zarr store to `path`. A folder can't be replaced in one step, so an old one first moves `aside`."""
    if not os.path.lexists(path):
        os.rename(new, path)
        return
    for key in contents.clutter(Folder(path)):
        os.makedirs(os.path.dirname(copy := os.path.join(new, key)), exist_ok=True)
        shutil.copy2(os.path.join(path, key), copy, follow_symlinks=False)
    _copy_access(path, new)
    _rename_all([(path, aside), (new, path)])
