"""Compiles the CPU's loops with numba, and keeps them on disk where that is possible."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """numba's cache on disk, except that a full disk or an unreadable file only costs a compile."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


def compiled(loop: Callable[..., Any]) -> Any:
    """A loop as `numba.njit(nogil=True, cache=True)` compiles it, also where no folder is writable."""
    dispatcher = numba.njit(nogil=True)(loop)
    # numba raises RuntimeError if it can write neither beside the package nor in the home folder.
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _OptionalCache(loop)
    return dispatcher
