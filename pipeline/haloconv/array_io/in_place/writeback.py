"""Lets the disk begin on what has been written to a large file, so that the next fsync finds little left to do."""

from __future__ import annotations

import ctypes
import sys

_LEAST_BYTES = 128 << 10
"""A shorter stretch is left to the fsync, which can join it to its neighbours."""
_SYNC_FILE_RANGE_WRITE = 2

# Python has no sync_file_range. posix_fadvise would also drop the pages, which the client is going to read again.
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Ask Linux to write a stretch of a file to the disk, and don't wait. The fsync that follows reports any error."""
    if _sync_file_range and size >= _LEAST_BYTES:
        _sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)
