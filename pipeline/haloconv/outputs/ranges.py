"""A set of block numbers, kept as runs so that its size doesn't grow with the volume."""

from __future__ import annotations

import bisect


class Ranges:
    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            low, high = bisect.bisect_left(self._edges, start), bisect.bisect_right(self._edges, stop)
            self._edges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.runs())

    def runs(self) -> list[tuple[int, int]]:
        return list(zip(self._edges[::2], self._edges[1::2]))

    def gaps(self, within: range) -> list[range]:
        """The numbers of `within` that are not in the set."""
        edges = [within.start, *self._edges, within.stop]
        gaps = (range(max(a, within.start), min(b, within.stop)) for a, b in zip(edges[::2], edges[1::2]))
        return [gap for gap in gaps if gap]
