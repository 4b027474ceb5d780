"""A set of block numbers, kept as runs of consecutive numbers, so that its size doesn't grow with the volume."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence


class Ranges:
    def __init__(self, runs: Iterable[Sequence[int]] = ()) -> None:
        self._edges: list[int] = []
        """The start and the stop of each run, in rising order."""
        for start, stop in runs:
            self.add(start, stop)

    def __contains__(self, number: int) -> bool:
        return bisect.bisect_right(self._edges, number) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(itertools.starmap(range, self.runs()))

    def __or__(self, other: Ranges) -> Ranges:
        return Ranges(heapq.merge(self.runs(), other.runs()))

    def __sub__(self, other: Ranges) -> Ranges:
        return Ranges((gap.start, gap.stop) for run in self.runs() for gap in other.gaps(range(*run)))

    @classmethod
    def of(cls, numbers: Iterable[int]) -> Ranges:
        return cls((number, number + 1) for number in numbers)

    def within(self, numbers: range) -> Ranges:
        return Ranges((max(start, numbers.start), min(stop, numbers.stop)) for start, stop in self.runs())

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            low = bisect.bisect_left(self._edges, start)
            high = bisect.bisect_right(self._edges, stop)
            # An end at an odd position lies within a run, and so is no edge.
            self._edges[low:high] = [edge for edge, position in ((start, low), (stop, high)) if position % 2 == 0]

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.runs())

    def runs(self) -> list[tuple[int, int]]:
        """The start and the stop of each run of consecutive numbers. The stop is not in the run."""
        return list(zip(self._edges[::2], self._edges[1::2]))

    def gaps(self, within: range) -> list[range]:
        """The numbers of `within` that are not in the set."""
        first = bisect.bisect_right(self._edges, within.start) // 2 * 2
        last = (bisect.bisect_left(self._edges, within.stop) + 1) // 2 * 2
        edges = [within.start, *self._edges[first:last], within.stop]
        gaps = (range(max(a, within.start), min(b, within.stop)) for a, b in zip(edges[::2], edges[1::2]))
        return [gap for gap in gaps if gap]
