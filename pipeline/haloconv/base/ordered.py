"""Applies a function to a stream of items on several threads, in bounded memory."""

from __future__ import annotations

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, wait
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class OrderedMap(Protocol):
    """`ordered_map` with its pool chosen."""

    def __call__(self, function: Callable[[T], R], items: Iterable[T], /) -> Generator[R, None, None]: ...


def in_turn(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """An `OrderedMap` that uses no further thread."""
    yield from map(function, items)


def ordered_map(pool: Executor, ahead: int, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """The function's results in the order of the items. At most `ahead` further items are under way or waiting.

    No call is under way any more once the iterator has raised an error or has been closed.
    """
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])
