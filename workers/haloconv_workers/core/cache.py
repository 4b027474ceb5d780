"""A least-recently-used cache, limited in bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Builds each value once, also when threads race for it. The newest value stays even if it is over the limit."""

    def __init__(self, limit: int, weigh: Callable[[Any], int] = lambda _: 1) -> None:
        self.limit = limit
        self.weight = 0
        self.hits = 0
        self.misses = 0
        self._weigh = weigh
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._building: dict[Hashable, threading.RLock] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        with self._lock:
            if (entry := self._touch(key)) is not None:
                return entry[0]
            turn = self._building.setdefault(key, threading.RLock())
        with turn:
            with self._lock:
                if (entry := self._touch(key)) is not None:
                    return entry[0]
            try:
                value = build()
                self._add(key, value)
            finally:
                self._building.pop(key, None)
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.weight = 0

    def _touch(self, key: Hashable) -> tuple[T, int] | None:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
            self.hits += 1
        return entry

    def _add(self, key: Hashable, value: T) -> None:
        weight = self._weigh(value)
        with self._lock:
            self.misses += 1
            self.weight += weight - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = (value, weight)
            while self.weight > self.limit and len(self._entries) > 1:
                self.weight -= self._entries.popitem(last=False)[1][1]
