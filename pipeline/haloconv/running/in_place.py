"""The client's work on a file that workers have written in place: it checks the values, and adds all the rest."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import BinaryIO

from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.in_place.raw_layout import RawLayout, write_at
from haloconv.array_io.in_place.values_file import ValuesFile
from haloconv.publishing.hidden_store import new_draft, remove_draft
from haloconv.stores.folder import Folder
from haloconv_workers.core.region import Region

_COPIED_BYTES = 4 << 20


def copy_stretch(draft: BinaryIO, descriptor: int, start: int, stop: int) -> None:
    """Copy a stretch of a draft to the same place in another file. What lies beyond the draft's end counts as zeros."""
    draft.seek(start)
    for offset in range(start, stop, _COPIED_BYTES):
        count = min(_COPIED_BYTES, stop - offset)
        write_at(descriptor, draft.read(count).ljust(count, b"\0"), offset)


def can_move(file: ValuesFile, folder: str) -> bool:
    """True if a file has its length, and this process can finish it and rename it into a folder."""
    return file.has_its_length() and can_finish(file.store, file.path, folder)


def can_finish(store: Folder, path: str, folder: str) -> bool:
    """True if a file of a hidden store is absent or this process's to write, and can be renamed into a folder."""
    if os.path.lexists(path) and (not os.access(path, os.W_OK) or os.lstat(path).st_uid != os.geteuid()):
        return False
    # Two mounts of one file system have the same device number, so only a trial shows if a rename gets across.
    os.mkdir(trial := new_draft(store))
    try:
        os.rename(trial, os.path.join(folder, "trial"))
    except OSError:
        remove_draft(trial)
        return False
    return True


def fill_absent(array: InPlaceArray, band: Region) -> None:
    """Put the fill value into the file where the objects of a band have no receipt. Raises OSError or InputError."""
    if not array.absent_parts(band):
        return
    with array.file.opened(os.O_RDWR) as descriptor:
        for slab in array.slabs(band):
            values = array.read_unchecked(slab)
            # Where the file's holes read as the fill value already, they stay holes.
            if array.raw.read(descriptor, slab).tobytes() != values.tobytes():
                array.raw.write(descriptor, slab, values)


class KeptValues:
    """Lets a format leave out of its draft the values that are in place, and then joins the draft to those."""

    def __init__(self, arrays: Sequence[InPlaceArray]) -> None:
        self._arrays = arrays
        self._kept: list[RawLayout] = []

    def keeps(self, raw: RawLayout) -> bool:
        """True if values are in place with this layout. They aren't if the header has outgrown the room for it."""
        if is_in_place := any(raw == array.raw for array in self._arrays):
            self._kept.append(raw)
        return is_in_place

    def completed(self, draft: str) -> str:
        """The path of the whole file. That is the draft itself if it has the values. Raises OSError.

        No value is touched, so a run that is stopped here does this again.
        """
        if not self._kept:
            return draft
        assert set(self._kept) == {array.raw for array in self._arrays}
        file = self._arrays[0].file
        size = os.path.getsize(draft)
        with open(draft, "rb") as source, file.opened(os.O_WRONLY) as descriptor:
            if os.fstat(descriptor).st_size < file.end:
                raise ValueError("its values were cut short")
            copy_stretch(source, descriptor, 0, min(size, file.start))
            copy_stretch(source, descriptor, file.end, size)
            os.ftruncate(descriptor, max(size, file.end))
        return file.path
