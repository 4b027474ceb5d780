"""Lets the images of one file share an open handle and its parsed metadata while a job is designed.

Parsing a file's metadata takes time in proportion to its number of images. If each image parsed it again, planning
would grow with the square of that number.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_MOST_SHARED = 32
"""A job may read thousands of files, which can't all stay open. Those after the first few are opened for each use."""


class _Shared(NamedTuple):
    opened: dict[Hashable, Any]
    closing: contextlib.ExitStack


_current: ContextVar[_Shared | None] = ContextVar("shared", default=None)


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """Keep what `shared` opens in this thread until the block ends, so that a later job sees the file anew."""
    with contextlib.ExitStack() as closing:
        closing.callback(_current.reset, _current.set(_Shared({}, closing)))
        yield


def shared(key: Hashable, opener: Callable[[], AbstractContextManager[T]]) -> AbstractContextManager[T]:
    """Open something for a `with` block. Within `sharing`, each key is opened only once."""
    current = _current.get()
    if current is None or (key not in current.opened and len(current.opened) >= _MOST_SHARED):
        return opener()
    if key not in current.opened:
        current.opened[key] = current.closing.enter_context(opener())
    return contextlib.nullcontext(current.opened[key])


def parsed_once(key: Hashable, parse: Callable[[], T]) -> T:
    """The result of `parse`, which holds nothing open. Within `sharing`, each key is parsed only once."""
    with shared(key, lambda: contextlib.nullcontext(parse())) as parsed:
        return parsed
