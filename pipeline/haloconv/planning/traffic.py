"""Counts how much input the blocks of a pass read, and how often they decode it.

The counts are for *pieces* of one shape that tile the output. A piece is a block, or a box of blocks. The axes are
counted one by one where a formula gives what a piece reads. Otherwise a sample of the pieces is measured, and axes that
a shear or a rotation mixes are measured together.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.planning.planned_pass import PlannedPass
from haloconv_workers.core.grid import Reach
from haloconv_workers.core.region import Region, Shape, ceil_div

_COUNTED_PIECES = 2048
"""Along an axis with a formula, the first this many pieces stand for all."""
_SAMPLED_ALONG_ONE = 12
"""This many pieces are measured along an axis that has no formula."""
_SAMPLED_ACROSS = 5
_SAMPLED_ALONG = 32
"""Of mixed axes, this many pieces are measured along the one with the most, and `_SAMPLED_ACROSS` along the others."""
_CHUNKS_FOR_A_TURN = 2
"""On a longitude that is read from another start, a piece may touch this many more chunks."""


class AxesTraffic(NamedTuple):
    """The reading along one axis, or along several that are mixed. Amounts are numbers of values."""

    axes: Shape
    held: int
    """The most input that one piece needs."""
    touched: Shape
    """For each of the axes, the longest stretch of whole chunks that one piece needs."""
    held_total: float
    """The input that the pieces need, summed over all pieces."""
    touched_total: float
    """The same in whole chunks."""
    kinds: tuple[Shape, ...]
    """The position on these axes of one piece of each kind. The piece that holds the most input comes first."""


class Traffic(NamedTuple):
    """The reading of a pass whose output is cut into pieces of one shape."""

    held: int
    """The most input values that one piece needs."""
    held_in_all: float
    """The input values that the pieces need, summed over all pieces."""
    touched_bytes: int
    """The bytes of the whole chunks that one piece needs."""
    decodes: float
    """How often a chunk is decoded on average, if each piece decodes all that it touches once."""
    by_axes: tuple[AxesTraffic, ...]


def _kinds_along(size: int, length: int, volume: int, reach: Reach) -> tuple[Shape, ...]:
    """One index for each kind of piece along an axis. The piece that holds the most input comes first."""
    last = ceil_div(length, size) - 1
    stride = size * reach.scale
    last_at_first_face = (reach.halo - reach.offset) // stride
    first_at_last_face = ceil_div(volume - reach.halo - reach.offset, stride) - 1
    # Pieces between the two faces' are all alike. Of those at a face, the outermost and the innermost are tried.
    indices = (last // 2, last_at_first_face + 1, last_at_first_face, first_at_last_face, 0, last)
    kinds: dict[tuple[int, int, int], int] = {}
    for index in (min(max(index, 0), last) for index in indices):
        start, stop = index * size, min(length, (index + 1) * size)
        low = start * reach.scale + reach.offset - reach.halo
        high = stop * reach.scale + reach.offset + reach.halo
        faces = (low <= 0) + (high >= volume) if reach.halo else 0
        held = high - low if reach.wraps else min(high, volume) - max(low, 0)
        kinds.setdefault((held, faces, stop - start), index)
    return tuple((kinds[kind],) for kind in sorted(kinds, reverse=True))


@functools.lru_cache(maxsize=4096)
def _by_formula(axis: int, size: int, length: int, volume: int, chunk: int, reach: Reach) -> AxesTraffic:
    count = ceil_div(length, size)
    starts = np.arange(min(count, _COUNTED_PIECES)) * size
    low = starts * reach.scale + reach.offset - reach.halo
    high = np.minimum(starts + size, length) * reach.scale + reach.offset + reach.halo
    if not reach.wraps or size >= volume:
        low = np.maximum(low, 0)
        high = np.minimum(high, volume)
    touched = (-(-high // chunk) - low // chunk) * chunk
    held = high - low
    totals = float(held.mean()) * count, float(touched.mean()) * count
    return AxesTraffic(
        (axis,), int(held.max()), (int(touched.max()),), *totals, _kinds_along(size, length, volume, reach)
    )


def _mixed_axes(planned: PlannedPass) -> list[Shape]:
    """Group the axes so that no grid of the computation mixes axes of two groups."""
    program = planned.joint.programs[0]
    volume = planned.array_pass.source.shape
    groups = [{axis} for axis in range(len(volume))]
    for matrix in {grid.matrix for grid in program.grids(volume).values()}:
        for pair in np.argwhere(matrix).tolist():
            mixed = [group for group in groups if not group.isdisjoint(pair)]
            groups = [group for group in groups if group not in mixed] + [set().union(*mixed)]
    return sorted(tuple(sorted(group)) for group in groups)


def _spread(count: int, most: int) -> Sequence[int]:
    """At most this many indices, spread evenly from the first to the last."""
    return range(count) if count <= most else np.linspace(0, count - 1, most).round().astype(int).tolist()


class TrafficCounter:
    """Counts the traffic of one pass, with its siblings, for any shape of piece. It remembers its answers."""

    def __init__(self, planned: PlannedPass) -> None:
        self._planned = planned
        self._pass = planned.array_pass
        source = self._pass.source
        scattered = source.picks.keys() - set(source.turned)
        self._chunks = [1 if axis in scattered else length for axis, length in enumerate(source.array.chunks)]
        self._bytes_a_value = source.array.dtype.itemsize * math.prod(source.array.chunks[axis] for axis in scattered)
        self._has_formula = not planned.siblings and all(reach.is_exact for reach in self._pass.reaches)
        self.groups = [(axis,) for axis in range(len(self._chunks))] if self._has_formula else _mixed_axes(planned)
        """The axes that are counted together."""
        self._measured: dict[tuple[Shape, Shape], AxesTraffic] = {}

    def of(self, piece: Shape, halo: bool = True) -> Traffic:
        """The traffic of pieces of this shape. Only a pass that map_overlap can run may leave out its `halo`."""
        shape = self._pass.shape
        by_axes = tuple(self._along(axes, tuple(map(min, piece, shape)), halo) for axes in self.groups)
        touched = {axis: length for along in by_axes for axis, length in zip(along.axes, along.touched)}
        for axis in self._pass.source.turned:
            touched[axis] += _CHUNKS_FOR_A_TURN * self._chunks[axis]
        once = math.prod(self._along(axes, shape, halo, wraps=False).touched_total for axes in self.groups)
        return Traffic(
            held=math.prod(along.held for along in by_axes),
            held_in_all=math.prod(along.held_total for along in by_axes),
            touched_bytes=math.prod(touched.values()) * self._bytes_a_value,
            decodes=max(1.0, math.prod(along.touched_total for along in by_axes) / max(1.0, once)),
            by_axes=by_axes,
        )

    def _along(self, axes: Shape, piece: Shape, halo: bool, wraps: bool = True) -> AxesTraffic:
        array_pass = self._pass
        if self._has_formula:
            (axis,) = axes
            reach = array_pass.reaches[axis]
            reach = reach._replace(halo=reach.halo if halo else 0, wraps=reach.wraps and wraps)
            lengths = array_pass.shape[axis], array_pass.source.shape[axis], self._chunks[axis]
            return _by_formula(axis, piece[axis], *lengths, reach)
        key = axes, tuple(piece[axis] for axis in axes)
        if key not in self._measured:
            self._measured[key] = self._measure(*key)
        return self._measured[key]

    def _sample(self, counts: Shape) -> Iterator[Shape]:
        """The positions of the pieces to measure, of this many along some axes."""
        most = [_SAMPLED_ACROSS] * len(counts)
        most[counts.index(max(counts))] = _SAMPLED_ALONG if len(counts) > 1 else _SAMPLED_ALONG_ONE
        return itertools.product(*map(_spread, counts, most))

    def _around_centre(self, axes: Shape, sizes: Shape, counts: Shape) -> Iterator[Shape]:
        """The positions of the pieces around the source's centre. In a sheared grid, a sample could miss the source."""
        array_pass = self._pass
        centre = np.array(array_pass.source.shape) / 2 - array_pass.grid.offset
        position = np.linalg.pinv(np.array(array_pass.grid.matrix, float)) @ centre - array_pass.window.start
        middle = [int(position[axis] // size) for axis, size in zip(axes, sizes)]
        near = ({min(max(index + step, 0), count - 1) for step in (-1, 0, 1)} for index, count in zip(middle, counts))
        return itertools.product(*near)

    def _piece(self, axes: Shape, sizes: Shape, position: Shape) -> Region:
        """The piece at a position on some axes. It is whole along the others."""
        spans = Region.whole(self._pass.shape).spans
        for axis, size, index in zip(axes, sizes, position):
            spans[axis] = index * size, min(spans[axis][1], (index + 1) * size)
        return Region.of(spans)

    def _measure(self, axes: Shape, sizes: Shape) -> AxesTraffic:
        planned = self._planned
        volume = self._pass.source.shape
        counts = tuple(ceil_div(self._pass.shape[axis], size) for axis, size in zip(axes, sizes))
        sample = set(self._sample(counts))
        held_total = touched_total = 0
        longest = [1] * len(axes)
        # By the number of faces that a piece reaches: the most that it holds and makes, and its position.
        kinds: dict[int, tuple[int, int, Shape]] = {}
        for position in sorted(sample.union(self._around_centre(axes, sizes, counts))):
            blocks = planned.member_blocks(self._piece(axes, sizes, position))
            if all(member.array_pass.constant_in(block) for member, block in zip(planned.members, blocks)):
                continue
            needed = planned.joint.input_regions(blocks)[0].spans
            spans = [(*needed[axis], self._chunks[axis], volume[axis]) for axis in axes]
            held = math.prod(high - low for low, high, _, _ in spans)
            touched = [(ceil_div(high, chunk) - low // chunk) * chunk for low, high, chunk, _ in spans]
            longest = list(map(max, longest, touched))
            faces = sum((low <= 0) + (high >= length) for low, high, _, length in spans)
            kind = held, blocks[0].size, position
            kinds[faces] = max(kind, kinds.get(faces, kind))
            if position in sample:
                held_total += held
                touched_total += math.prod(touched)
        ranked = sorted(kinds.values(), reverse=True) or [(1, 1, (0,) * len(axes))]
        # Where the source is coarser than the output, the piece that holds the most of it may be cut short.
        fullest = [] if ranked[0][1] == self._piece(axes, sizes, (0,) * len(axes)).size else [(0,) * len(axes)]
        positions = dict.fromkeys([*(position for _, _, position in ranked), *fullest])
        share = len(sample) / math.prod(counts)
        return AxesTraffic(
            axes, ranked[0][0], tuple(longest), held_total / share, touched_total / share, tuple(positions)
        )
