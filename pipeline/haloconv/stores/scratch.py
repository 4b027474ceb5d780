"""Gives folders on this machine's disk for the files that are on their way to a bucket, or from one."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator

_ON_DISK = "/var/tmp"
"""The folder for large temporary files. /tmp often lies in memory."""
_LOCK = "lock"


def scratch_root() -> str:
    """The folder in which scratch folders are made."""
    return _ON_DISK if not os.environ.get("TMPDIR") and os.access(_ON_DISK, os.W_OK) else tempfile.gettempdir()


def _prefix() -> str:
    # Not every shared file system shows one host's locks to another.
    return f"haloconv-scratch-{os.geteuid()}-{socket.gethostname()}-"


def is_in_scratch(path: str) -> bool:
    return path.startswith(os.path.join(scratch_root(), _prefix()))


def _remove_abandoned() -> None:
    """Remove the scratch folders that killed processes of this user have left on this host."""
    for folder in glob.glob(glob.escape(os.path.join(scratch_root(), _prefix())) + "*"):
        with contextlib.suppress(OSError):
            if os.lstat(folder).st_uid == os.geteuid():
                with open(os.path.join(folder, _LOCK), "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """A new private folder. It is removed in the end, or after a kill by the next call. Raises OSError."""
    _remove_abandoned()
    with (
        tempfile.TemporaryDirectory(prefix=_prefix(), dir=scratch_root(), ignore_cleanup_errors=True) as folder,
        open(os.path.join(folder, f"new-{_LOCK}"), "xb") as lock,
    ):
        # The lock gets its name only once it is held, so a live folder never looks abandoned. On a file system without
        # locks it gets none.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, os.path.join(folder, _LOCK))
        yield folder
