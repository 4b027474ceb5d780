"""Finds the costliest block of a pass, for which a plan must have room.

Blocks of one grid cost differently in two ways. A block at a face has less halo, may be cut short, and in a
deconvolution gains a margin; this module tries each such kind of block. Weights may also differ by channel or by
position, and for that each step's `Estimate` counts its costliest weights.
"""

from __future__ import annotations

import functools
import itertools
import math
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from haloconv.design.rows import RowSink
from haloconv.planning.grid import BlockGrid
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.traffic import TrafficCounter
from haloconv_workers.core.device import Device
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.cpu.runtime import SPECTRA_BYTES
from haloconv_workers.executor import BlockCost
from haloconv_workers.program import Program

_MOST_ESTIMATES = 256
"""Every kind of block is tried if the kinds times the program's nodes are at most this. Three axes give 216 kinds."""
_SHEAR_MARGIN = 1.05
"""Of a sheared grid only a sample of blocks is tried. The others may read a few planes more, and this allows for it."""


class Demand(NamedTuple):
    """The most memory that any one of a set of blocks needs on a worker. Sizes are in bytes."""

    peak: int
    """The memory on the device, including the block's input and result."""
    host_scratch: int
    """The temporary memory on the host, for steps that leave the device."""
    spectra: int
    """The transformed weights that stay in the CPU's cache, which all threads share."""


def pickled_array_bytes(programs: Iterable[Program]) -> int:
    """The bytes of the weights and other arrays that travel to each worker with these programs."""
    buffers: list[pickle.PickleBuffer] = []
    pickle.dumps(list(programs), protocol=5, buffer_callback=buffers.append)
    return sum(memoryview(buffer).nbytes for buffer in buffers)


def likeness(planned: PlannedPass) -> Hashable:
    """A key of all that a pass's memory depends on. Passes with equal keys, such as a plate's fields, share a plan."""
    array_pass = planned.array_pass
    reading = tuple((view.shape, view.array.chunks, view.array.dtype, tuple(view.picks)) for view in array_pass.inputs)
    target = array_pass.sink.array
    sink = array_pass.sink
    writing = array_pass.window, isinstance(sink, RowSink), sink.unit, sink.arrangement, target.dtype, target.chunks
    return array_pass.program.cost_class, array_pass.reaches, reading, writing, planned.decoding, planned.encoding


class BlockCosts:
    """What the blocks of one pass and its siblings cost on one device. Each block is estimated once."""

    def __init__(self, planned: PlannedPass, device: Device) -> None:
        self._planned = planned
        self.traffic = TrafficCounter(planned)
        self._device = device
        self._costs: dict[Region, BlockCost] = {}
        self._demands: dict[Shape, Demand] = {}

    @functools.cached_property
    def weights_bytes(self) -> int:
        return pickled_array_bytes(self._planned.joint.programs)

    def _kinds(self, grid: BlockGrid) -> list[tuple[Shape, ...]]:
        """For each group of axes, the position of one block of each kind."""
        return [along.kinds for along in self.traffic.of(grid.block).by_axes]

    def _block(self, grid: BlockGrid, kind: Sequence[Shape]) -> Region:
        """The block that has these positions on the groups of axes."""
        indices = dict(zip(itertools.chain(*self.traffic.groups), itertools.chain(*kind)))
        return grid.covering(Region.of([(index, index + 1) for _, index in sorted(indices.items())]))

    def _cost(self, block: Region) -> BlockCost:
        if block not in self._costs:
            self._costs[block] = self._planned.joint.estimate(self._device, self._planned.member_blocks(block))
        return self._costs[block]

    def _candidates(self, grid: BlockGrid) -> Iterator[BlockCost]:
        """The cost of every kind of block. Where that would take long, the costliest is sought axis by axis."""
        kinds = self._kinds(grid)
        nodes = len(self._planned.joint.programs[0].nodes)
        if nodes * math.prod(map(len, kinds)) <= _MOST_ESTIMATES:
            yield from (self._cost(self._block(grid, kind)) for kind in itertools.product(*kinds))
            return
        best = tuple(positions[0] for positions in kinds)
        for group, positions in enumerate(kinds):
            options = [(*best[:group], position, *best[group + 1 :]) for position in positions]
            costs = [self._cost(self._block(grid, kind)) for kind in options]
            peaks = [cost.peak for cost in costs]
            best = options[peaks.index(max(peaks))]
            yield from costs

    def typical_block(self, grid: BlockGrid) -> Region:
        """A block that holds the most input. Most blocks of a large volume are like it."""
        return self._block(grid, [positions[0] for positions in self._kinds(grid)])

    def typical(self, grid: BlockGrid) -> BlockCost:
        return self._cost(self.typical_block(grid))

    def of_typical(self, grid: BlockGrid) -> Demand:
        """The typical block's demand. It is quick to find, and never exceeds the costliest block's demand."""
        return _demand([self.typical(grid)])

    def of_costliest(self, grid: BlockGrid) -> Demand:
        if grid.block not in self._demands:
            demand = _demand(list(self._candidates(grid)))
            if any(len(axes) > 1 for axes in self.traffic.groups):
                demand = demand._replace(peak=int(_SHEAR_MARGIN * demand.peak))
            self._demands[grid.block] = demand
        return self._demands[grid.block]


def _demand(costs: list[BlockCost]) -> Demand:
    estimates = [estimate for cost in costs for estimate in cost.nodes.values()]
    schemes = [choice.scheme for estimate in estimates for choice in estimate.choices]
    # Blocks that choose the same patches for a node share its spectra.
    spectra = {(node, estimate.spectra) for cost in costs for node, estimate in cost.nodes.items()}
    # The cache keeps its newest entry even if that alone is over the limit.
    most_spectra = max([SPECTRA_BYTES, *(scheme.spectra for scheme in schemes)])
    return Demand(
        peak=max(cost.peak for cost in costs),
        host_scratch=max(cost.host_scratch for cost in costs),
        spectra=min(most_spectra, sum(nbytes for _, nbytes in spectra)),
    )
