"""Builds sorting networks that select one rank from each of several neighbouring windows.

Neighbouring windows have most of their voxels in common. A network sorts those once, and drops the values that are too
low or too high to be the result of any window. It then halves the group of windows, merges in what each half has in
common, and so on down to single windows. The idea is from Adams, "Fast median filters using separable sorting
networks" (2021). Here it serves any footprint and any rank.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from haloconv_workers.core.region import Shape

Pick = Literal["min", "max"]
Voxels = frozenset[Shape]


class Network(NamedTuple):
    """A list of minima and maxima. Values are numbered: first the inputs, and then the result of each operation."""

    inputs: tuple[tuple[int, int], ...]
    """For each input, the number of the row that it lies in, and its place along that row."""
    operations: tuple[tuple[Pick, int, int], ...]
    outputs: tuple[int, ...]

    @classmethod
    def extreme(cls, pick: Pick, count: int) -> Network:
        """The least or greatest of `count` inputs, each from a row of its own."""
        operations = tuple((pick, 2 * i, 2 * i + 1) for i in range(count - 1))
        return cls(tuple((row, 0) for row in range(count)), operations, (2 * count - 2,))

    @property
    def rows(self) -> int:
        return 1 + max(row for row, _ in self.inputs)


class _Builder:
    """Collects operations. One that is asked for twice is kept once, which is how windows share their sorted rows."""

    def __init__(self, windows: dict[Shape, Voxels]) -> None:
        self._windows = windows
        self.voxels = sorted(frozenset().union(*windows.values()))
        self._input_numbers = {voxel: number for number, voxel in enumerate(self.voxels)}
        self._operations: dict[tuple[Pick, int, int], int] = {}
        self.results: dict[Shape, int] = {}

    def _picked(self, pick: Pick, a: int, b: int) -> int:
        return self._operations.setdefault((pick, min(a, b), max(a, b)), len(self.voxels) + len(self._operations))

    def _merged(self, a: list[int], b: list[int]) -> list[int]:
        """Batcher's odd-even merge of two sorted lists of any lengths."""
        if not a or not b:
            return a or b
        if len(a) == len(b) == 1:
            return [self._picked("min", a[0], b[0]), self._picked("max", a[0], b[0])]
        first, *evens = self._merged(a[::2], b[::2])
        odds = self._merged(a[1::2], b[1::2])
        merged = [first]
        for odd, even in zip(odds, evens):
            merged += self._merged([odd], [even])
        paired = min(len(odds), len(evens))
        return merged + odds[paired:] + evens[paired:]

    def _sorted(self, voxels: Sequence[Shape]) -> list[int]:
        """Sort whole rows first, since other windows have the same rows."""
        if len(voxels) < 2:
            return [self._input_numbers[voxel] for voxel in voxels]
        low, high = _halves(voxels)
        return self._merged(self._sorted(low), self._sorted(high))

    def select(self, group: Sequence[Shape], seen: Voxels, candidates: list[int], rank: int) -> None:
        """Find the result of each window in a group.

        `candidates` are the sorted values among the voxels `seen` that may still be a result. `rank` counts among the
        candidates and the voxels not yet seen.
        """
        common = frozenset.intersection(*(self._windows[corner] for corner in group))
        unseen = len(self._windows[group[0]]) - len(common)
        more = self._sorted(sorted(common - seen))
        more, rank = _possible(more, rank, unseen + len(candidates))
        candidates, rank = _possible(self._merged(candidates, more), rank, unseen)
        if len(group) == 1:
            (self.results[group[0]],) = candidates
            return
        for half in _halves(group):
            self.select(half, common, candidates, rank)

    def needed(self, outputs: Iterable[int]) -> dict[int, tuple[Pick, int, int]]:
        """The operations that the outputs depend on, in order and by the numbers of their results."""
        wanted = set(outputs)
        for (_, a, b), number in reversed(self._operations.items()):
            if number in wanted:
                wanted.update((a, b))
        return {number: operation for operation, number in self._operations.items() if number in wanted}


def _halves(points: Sequence[Shape]) -> tuple[list[Shape], list[Shape]]:
    """Cut points in two across their longest axis. The last axis is cut only within a single row."""
    places = [sorted(set(along)) for along in zip(*points)]
    across_rows = [axis for axis in range(len(places) - 1) if len(places[axis]) > 1]
    axis = max(across_rows, key=lambda axis: len(places[axis]), default=len(places) - 1)
    middle = places[axis][len(places[axis]) // 2]
    return [point for point in points if point[axis] < middle], [point for point in points if point[axis] >= middle]


def _possible(ordered: list[int], rank: int, others: int) -> tuple[list[int], int]:
    """Those of some sorted values that can have a rank once `others` more values join them, and the new rank."""
    too_low = max(0, rank - others)
    return ordered[too_low : rank + 1], rank - too_low


def selection_network(window: Sequence[Shape], rank: int, group: Shape) -> tuple[Network, list[Shape]]:
    """The network for a box of neighbouring windows, with an output for each in C order; and where its rows begin.

    `window` lists the voxels of the first window, and `group` is the shape of the box.
    """
    corners = list(itertools.product(*map(range, group)))
    builder = _Builder({at: frozenset(tuple(map(operator.add, voxel, at)) for voxel in window) for at in corners})
    builder.select(corners, frozenset(), [], rank)
    outputs = [builder.results[corner] for corner in corners]
    needed = builder.needed(outputs)
    numbers = {old: new for new, old in enumerate([*range(len(builder.voxels)), *needed])}
    rows = {row: number for number, row in enumerate(dict.fromkeys(voxel[:-1] for voxel in builder.voxels))}
    network = Network(
        tuple((rows[voxel[:-1]], voxel[-1]) for voxel in builder.voxels),
        tuple((pick, numbers[a], numbers[b]) for pick, a, b in needed.values()),
        tuple(numbers[output] for output in outputs),
    )
    return network, [(*row, 0) for row in rows]
