"""Tells files from pipes and devices. Opening a pipe waits for a writer, and a device may never end."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import BinaryIO


def check_mode(path: str, mode: int) -> None:
    """Raise OSError if `mode`, the `st_mode` of `path`, is that of a pipe, a socket or a device."""
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, f"{path} is a pipe or a device, not a file")


def check_regular(path: str) -> None:
    """Raise OSError for a pipe, a socket or a device. A path that doesn't exist passes."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        check_mode(path, os.stat(path).st_mode)


def open_regular(path: str) -> BinaryIO:
    """Open a file for reading. Raises OSError, also for a pipe, a socket or a device."""
    check_regular(path)
    return open(path, "rb")
