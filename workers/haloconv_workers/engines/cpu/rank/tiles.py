"""Cuts a rank problem into tiles that fit a core's cache, and gathers each with its halo and boundary."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.boundary import Boundary, extend
from haloconv_workers.core.layout import Array, Flags, Layout, Operation
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import Region, Shape, ceil_div, round_up, tile_with_halo
from haloconv_workers.engines.cpu.sizes import LINE_BYTES, aligned_zeros

TileFilter = Callable[[Array, Array], None]
"""Fills its second array, a tile of the target, from flat work memory that begins with the tile and its halo.

It may overwrite the work memory.
"""
Shortcut = Callable[[Array, Array, Array], bool]
"""Takes a tile with its halo where it lies in the source, the work memory, and the tile of the target.

It fills that tile, or else returns False.
"""

_LEAST_ALIGNED_LINES = 8
_SECONDS_PER_GATHERED_BYTE = 0.12e-9
_SECONDS_PER_TILE = 30e-6


def starts_covering(length: int, step: int) -> list[int]:
    """Where parts of `step` begin so as to cover `length`. The last part overlaps the one before, to be as long."""
    return [*range(0, length - step, step), length - step]


class Tiling(NamedTuple):
    """A problem with the one shape that all its tiles have."""

    problem: RankProblem
    shape: Shape

    @classmethod
    def within(cls, problem: RankProblem, most_values: int, row_cost: int = 0) -> Tiling:
        """See `tile_with_halo`."""
        return cls(problem, tile_with_halo(problem.target.shape, problem.taps, most_values, row_cost))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tile_count(self) -> int:
        return math.prod(map(ceil_div, self.problem.target.shape, self.shape))

    @property
    def covered(self) -> Shape:
        """The shape of a tile with its halo."""
        return tuple(length + taps - 1 for length, taps in zip(self.shape, self.problem.taps))

    @property
    def padded(self) -> Shape:
        """The shape in which `covered` is gathered. Long rows are extended, so that each begins a line of the cache."""
        *rows, width = self.covered
        line = LINE_BYTES // self.problem.dtype.itemsize
        return *rows, round_up(width, line) if width >= _LEAST_ALIGNED_LINES * line else width

    @property
    def padded_size(self) -> int:
        return math.prod(self.padded)

    @property
    def pitch(self) -> int:
        """The distance between the arrays in work memory. A vector may reach beyond the end of each."""
        return round_up(self.padded_size + LINE_BYTES, LINE_BYTES)

    @property
    def strides(self) -> Array:
        """The strides of a tile with its halo, counted in values."""
        return np.array([math.prod(self.padded[axis + 1 :]) for axis in range(len(self.shape))])

    @property
    def anchor(self) -> Shape:
        stencil = self.problem.stencil
        return stencil.spread(stencil.anchor, len(self.shape), 0)

    @property
    def own_voxels(self) -> tuple[slice, ...]:
        """The index of a tile within the tile with its halo."""
        return Region.whole(self.shape).moved(self.anchor).slices()

    @property
    def detail(self) -> str:
        return f"tiles of {'x'.join(map(str, self.shape))}"

    def footprint(self) -> Flags:
        """The footprint, with an axis for each axis of the arrays."""
        footprint: Flags = self.problem.stencil.dense.reshape(self.problem.taps) != 0
        return footprint

    def gathered(self, work: Array) -> Array:
        """The tile with its halo, as a view of the work memory."""
        return work[: self.padded_size].reshape(self.padded)

    def tile_problem(self, target: Layout) -> RankProblem:
        """The problem of filling one tile from the tile with its halo."""
        source = Layout.contiguous(self.padded, target.dtype)
        unused = Boundary.everywhere("nearest", len(self.shape))
        return self.problem._replace(source=source, target=target.view(self.shape), offset=self.anchor, boundary=unused)

    def seconds(self, for_each_tile: float, is_gathered: bool = True) -> float:
        """The time for the whole problem, given what filtering one tile takes."""
        gathering = self.padded_size * self.problem.dtype.itemsize * _SECONDS_PER_GATHERED_BYTE * is_gathered
        return self.tile_count * (for_each_tile + gathering + _SECONDS_PER_TILE)

    def work_bytes(self, copies: int) -> int:
        """The size of work memory that holds this many tiles with their halos."""
        return (copies * self.pitch + LINE_BYTES) * self.problem.dtype.itemsize

    def bind(self, filter_tile: TileFilter, copies: int = 1, shortcut: Shortcut | None = None) -> Operation:
        """The operation that filters every tile. The work memory holds `copies` tiles with their halos.

        A `shortcut` is tried before a tile is gathered. With one, every window must lie within the source.
        """
        problem, shape = self
        starts = list(map(starts_covering, problem.target.shape, shape))
        gathered = Region.whole(self.padded).moved(problem.shift)
        # These are the indices of each tile, along each axis.
        in_target = [[slice(start, start + length) for start in own] for own, length in zip(starts, shape)]
        in_source = [
            [slice(start + shift, start + shift + length) for start in own]
            for own, shift, length in zip(starts, problem.shift, self.covered)
        ]

        def run(source: Array, target: Array) -> None:
            work = aligned_zeros((copies * self.pitch,), problem.dtype)
            values = self.gathered(work)
            for corner, read, written in zip(*(itertools.product(*each) for each in (starts, in_source, in_target))):
                if not (shortcut and shortcut(source[read], work, target[written])):
                    extend(source, gathered.moved(corner), problem.boundary, values)
                    filter_tile(work, target[written])

        return run


def grid_offsets(indices: Sequence[Sequence[int]], strides: Iterable[int]) -> Array:
    """The flat offset of each point of a grid, in C order, from the grid's indices along each axis."""
    offsets = np.zeros(1, np.int64)
    for index, stride in zip(indices, strides):
        offsets = np.add.outer(offsets, np.array(index, np.int64) * stride).ravel()
    return offsets
