"""How many cores a call on a NumPy array may use."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from haloconv_workers.core.errors import JobError
from haloconv_workers.cpu.helpers import own_cores

_lock = threading.Lock()
_in_use = 0


def _is_in_dask_task() -> bool:
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    with contextlib.suppress(ValueError):
        return get_worker() is not None
    return False


def _allowed() -> int:
    if asked := os.environ.get("HALOCONV_THREADS", "").strip():
        if not asked.isdecimal() or not int(asked):
            raise JobError(f'HALOCONV_THREADS is "{asked}".', "Set it to a number from 1, or unset it.")
        return int(asked)
    # A worker's other threads have tasks of their own.
    if _is_in_dask_task():
        return 1
    from dask.system import CPU_COUNT

    # Batch systems and joblib set this to a process's share.
    share = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(CPU_COUNT, int(share))) if share.isdecimal() else int(CPU_COUNT)


@contextlib.contextmanager
def free_cores() -> Iterator[int]:
    """Those that no other call is using, and at least one. They are the caller's within the context."""
    global _in_use
    allowed = _allowed()
    with _lock:
        # A call within a `function` step may use the cores of the block that it is called on.
        count = max(own_cores(), allowed - _in_use)
        _in_use += count
    try:
        yield count
    finally:
        with _lock:
            _in_use -= count
