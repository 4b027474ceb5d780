"""Describes one way to run a pass, and predicts how much it reads and decodes. sizing.py adds up its memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from haloconv.cluster.resources import Resources
from haloconv.design.passes import Pass
from haloconv.planning.costliest import BlockCosts, Demand
from haloconv.planning.grid import BlockGrid
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.traffic import Traffic
from haloconv_workers.codecs.chunks import MOST_VALUES
from haloconv_workers.core.region import Shape
from haloconv_workers.executor import BlockCost

HaloRoute = Literal["read", "overlap"]
"""How a block gets its halo: it reads that from the source itself, or Dask's map_overlap brings it from neighbours."""

_LEAST_CACHE_GAIN = 1.02
"""A cache is kept only if chunks would be decoded at least this many times as often without it."""
_CACHE_MARGIN = 1.05
"""The cache is this many times as large as the chunks that it must hold."""
_BEGUN_SHARE = 0.5
"""The share of the blocks in progress that are taken to lie in the next layer of a group."""


class Shared(NamedTuple):
    """The bytes that a worker keeps throughout a stage, whichever pass its present blocks belong to."""

    cache: int
    buffers: tuple[int, int]
    """The host buffers for a block's input and for its result."""
    weights: int
    spectra: int
    """The Fourier transforms of the weights."""


@dataclass(frozen=True)
class Candidate:
    """One way to run a pass: its blocks, a worker's threads, and the blocks that share decoded chunks."""

    planned: PlannedPass
    resources: Resources
    halo_route: HaloRoute
    grid: BlockGrid
    threads: int
    """How many blocks a worker computes at once."""
    group: Shape
    """The shape, in blocks, of a group that shares decoded chunks: through the cache, or in one map_overlap graph."""
    costs: BlockCosts = dataclasses.field(compare=False, repr=False)
    """The estimates so far. All variants of a sizing share them, since most variants keep the block."""
    queued_writes: int = 0
    """How many blocks may wait to be written while every thread computes another."""
    helpers: int = 0
    """How many more cores than it has threads a CPU worker computes on. The blocks in progress share them."""
    is_rough: bool = False
    """True if only the typical block is counted, to compare shapes of block quickly. No plan has such a sizing."""
    shared: Shared | None = None
    """What a worker keeps for all passes of the stage. It is set only if those have different sizings."""

    @property
    def array_pass(self) -> Pass:
        return self.planned.array_pass

    @property
    def cost(self) -> BlockCost:
        """The methods and the time of a typical block."""
        return self.costs.typical(self.grid)

    @functools.cached_property
    def demand(self) -> Demand:
        """The most memory that computing any one block needs."""
        return self.costs.of_typical(self.grid) if self.is_rough else self.costs.of_costliest(self.grid)

    def traffic(self, piece: Shape | None = None, halo: bool = True) -> Traffic:
        """How much input is read and decoded if the result is cut into pieces of this shape, by default its blocks."""
        return self.costs.traffic.of(piece or self.grid.block, halo)

    @property
    def work(self) -> float:
        """The number of source voxels in all blocks with their halos, divided by the number without."""
        array_pass = self.array_pass
        covered = math.prod(array_pass.shape) * array_pass.source_share
        return self.traffic().held_in_all / min(covered, math.prod(array_pass.source.shape))

    @property
    def covers_units(self) -> bool:
        """True if each block covers whole chunks or shards of every sink that it writes to.

        The grid of a resumed job is fixed, and may not do so for a sibling or a fused pass.
        """
        axes = zip(self.grid.block, self.grid.shape, self.planned.unit)
        return all(size >= length or size % unit == 0 for size, length, unit in axes)

    def _extent(self, blocks: Shape) -> Shape:
        """The shape, in voxels, of a box with this many blocks along each axis."""
        return tuple(n * k for n, k in zip(self.grid.block, blocks))

    @functools.cached_property
    def decodes(self) -> float:
        """How often each input chunk is decoded, on average."""
        in_groups = self.traffic(self._extent(self.group)).decodes
        if self.halo_route == "read":
            return in_groups
        # map_overlap reads each block apart, so a chunk that two blocks of a group share is decoded by both.
        blocks, groups = (self.traffic(piece, halo=False) for piece in (self.grid.block, self._extent(self.group)))
        return in_groups * blocks.decodes / groups.decodes

    @property
    def tasks(self) -> int:
        """The number of Dask tasks. For each block, map_overlap has one for each neighbour and two more."""
        neighbours = math.prod(3 for reach, n in zip(self.array_pass.reaches, self.grid.counts) if reach.halo and n > 1)
        return self.grid.size * (1 if self.halo_route == "read" else neighbours + 2)

    @functools.cached_property
    def cache_bytes(self) -> int:
        """The size of a worker's cache of decoded chunks.

        A worker goes through a group layer by layer, along the axis that varies slowest. The cache holds the chunks of
        the layers that its threads are working on, and of the blocks that they have begun in the next layer::

            . . # + -       . done, and no longer cached      + begun
            . . # + -       # in progress                     - not begun
            . . # - -
        """
        if self.shared:
            return self.shared.cache
        uncached_decodes = self.traffic().decodes
        if self.halo_route == "overlap" or uncached_decodes < _LEAST_CACHE_GAIN * self.decodes:
            return 0
        slowest = next(axis for axis in self.grid.order if self.group[axis] > 1)
        blocks_per_layer = math.prod(self.group) // self.group[slowest]
        depth = min(self.group[slowest], 1 + int(_BEGUN_SHARE * self.threads) // blocks_per_layer)
        touched = self.traffic(self._extent(tuple(depth if a == slowest else n for a, n in enumerate(self.group))))
        whole = self.traffic(self._extent(self.group))
        with_next_layer = touched.touched_bytes * (1 + _BEGUN_SHARE * min(1, self.threads / blocks_per_layer))
        return int(_CACHE_MARGIN * min(whole.touched_bytes, with_next_layer))

    @property
    def too_long_for_chunk_kernels(self) -> bool:
        """True if a block, or the chunks that it reads, have more values than the GPU's chunk kernels can index."""
        touched = self.traffic().touched_bytes // self.array_pass.source.array.dtype.itemsize
        return max(touched, math.prod(self.grid.block)) > MOST_VALUES

    def with_block(self, block: Shape) -> Self:
        return dataclasses.replace(self, grid=self.grid._replace(block=block))

    def with_group(self, group: Shape, keep_bricks: bool) -> Self:
        """This candidate with another group. Unless `keep_bricks`, the blocks are numbered group by group."""
        return dataclasses.replace(
            self, group=group, grid=self.grid if keep_bricks else self.grid._replace(brick=group)
        )
