"""Shares the work on one block among the cores that no other block is using.

A caller says with `using_cores` how many cores its block has. A loop gives its parts to `share_out`, and *helper*
threads then take some of them. No result depends on the number of cores, since the parts are always the same.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

HELPER_BYTES = 16 << 20
"""The most temporary memory that a block takes for each core beyond its first."""
_MOST_HELPERS = 1024

_count_cores: contextvars.ContextVar[Callable[[], int]] = contextvars.ContextVar("count_cores", default=lambda: 1)


@functools.cache
def _pool(process: int) -> futures.ThreadPoolExecutor:
    """The helpers of one process, which start when they are first needed. A forked child has none of its parent's."""
    return futures.ThreadPoolExecutor(_MOST_HELPERS, "haloconv-helper")


@contextlib.contextmanager
def using_cores(count: Callable[[], int]) -> Iterator[None]:
    """Within this context, loops use `count()` cores. Each loop asks anew, so a block's share may change."""
    token = _count_cores.set(count)
    try:
        yield
    finally:
        _count_cores.reset(token)


def own_cores() -> int:
    """The number of cores that the calling thread's block may use now."""
    return max(1, _count_cores.get()())


def share_out(work: Callable[[Iterator[T]], None], parts: Sequence[T], scratch: int = 0) -> None:
    """Call `work` on one or more threads, with an iterator that hands each part to only one of them.

    Each call of `work` may allocate `scratch` bytes. If that is much, fewer helpers take part.
    """
    helpers = min(len(parts) - 1, (own_cores() - 1) * HELPER_BYTES // max(scratch, HELPER_BYTES))
    remaining = iter(list(parts))
    if helpers < 1:
        work(remaining)
        return

    def take_part() -> None:
        try:
            with using_cores(lambda: 1):
                work(remaining)
        finally:
            # After an error or an interrupt, no thread begins another part.
            list(remaining)

    # A helper has its caller's context, which holds NumPy's error state and the rules for an FFT's rounding.
    calls = [_pool(os.getpid()).submit(contextvars.copy_context().run, take_part) for _ in range(helpers)]
    try:
        take_part()
    finally:
        begun = [call for call in calls if not call.cancel()]
        futures.wait(begun)
    for call in begun:
        call.result()
