"""Says where compiled kernels are kept. A container may have no writable home, or no home at all."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path


def kernel_cache() -> Path | None:
    """The folder for haloconv's own kernels, or None if there is no home to put it in."""
    if chosen := os.environ.get("HALOCONV_CACHE_DIR"):
        return Path(chosen)
    with contextlib.suppress(RuntimeError):
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "haloconv"
    return None


def keep_cupy_importable() -> None:
    """Have CuPy keep its kernels in memory if it can't write to its default folder, which it makes on import."""
    if "CUPY_CACHE_DIR" in os.environ:
        return
    try:
        folder = Path.home() / ".cupy" / "kernel_cache"
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        # CuPy only needs the folder to exist, and then neither reads nor writes there.
        os.environ.update(CUPY_CACHE_DIR=str(Path(__file__).parent), CUPY_CACHE_IN_MEMORY="1")
