"""A least-recently-used cache, limited in bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Cache(Generic[T]):
    """A cache builds each value once, also when threads race for it."""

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

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        """The value of a key. The newest value stays in the cache even if it alone is over the limit."""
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
                weight = self._weigh(value)
                with self._lock:
                    self._add(key, value, weight)
                    evicted = self._evict(least_entries=1)
            finally:
                self._building.pop(key, None)
        # Freeing a value may close a file, which no other thread should wait for.
        del evicted
        return value

    def get_many(self, keys: Sequence[K], build: Callable[[K], T]) -> list[T]:
        """The values of several keys at once, so that a new one can't evict another before that is looked up.

        Other threads wait while `build` runs, so it should only make a future. Nothing over the limit stays.
        """
        values = []
        with self._lock:
            for key in keys:
                if self._touch(key) is None:
                    value = build(key)
                    self._add(key, value, self._weigh(value))
                values.append(self._entries[key][0])
            self._evict(least_entries=0)
        return values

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

    def _add(self, key: Hashable, value: T, weight: int) -> None:
        self.misses += 1
        self.weight += weight - self._entries.pop(key, (value, 0))[1]
        self._entries[key] = (value, weight)

    def _evict(self, least_entries: int) -> list[T]:
        evicted = []
        while self.weight > self.limit and len(self._entries) > least_entries:
            _, (value, weight) = self._entries.popitem(last=False)
            self.weight -= weight
            evicted.append(value)
        return evicted
