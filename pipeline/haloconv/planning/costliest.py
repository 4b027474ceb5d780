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
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from haloconv.design.passes import Pass
from haloconv.planning.grid import BlockGrid
from haloconv.planning.planned_pass import PlannedPass
from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import Reach
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.cpu.runtime import SPECTRA_BYTES
from haloconv_workers.executor import BlockCost
from haloconv_workers.program import Program

_MOST_ESTIMATES = 256
"""Every kind of block is tried if the kinds times the program's nodes are at most this. Three axes give 216 kinds."""


class Demand(NamedTuple):
    """The most memory that any one of a set of blocks needs on a worker. Sizes are in bytes."""

    peak: int
    """The memory on the device, including the block's input and result."""
    host_scratch: int
    """The temporary memory on the host, for steps that leave the device."""
    spectra: int
    """The transformed weights that stay in the CPU's cache, which all threads share."""


def _kinds_along(size: int, length: int, volume: int, reach: Reach) -> list[int]:
    """One index for each kind of block along an axis. The block that holds the most input comes first."""
    last = ceil_div(length, size) - 1
    stride = size * reach.scale
    last_at_first_face = (reach.halo - reach.offset) // stride
    first_at_last_face = ceil_div(volume - reach.halo - reach.offset, stride) - 1
    # Blocks between the two faces' are all alike. Of those at a face, the outermost and the innermost are tried.
    indices = (last // 2, last_at_first_face + 1, last_at_first_face, first_at_last_face, 0, last)
    kinds: dict[tuple[int, int, int], int] = {}
    for index in (min(max(index, 0), last) for index in indices):
        start, stop = index * size, min(length, (index + 1) * size)
        low = start * reach.scale + reach.offset - reach.halo
        high = stop * reach.scale + reach.offset + reach.halo
        faces = (low <= 0) + (high >= volume) if reach.halo else 0
        held = high - low if reach.wraps else min(high, volume) - max(low, 0)
        kinds.setdefault((held, faces, stop - start), index)
    return [kinds[kind] for kind in sorted(kinds, reverse=True)]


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
    writing = array_pass.shape, array_pass.sink.unit, array_pass.sink.arrangement, target.dtype, target.chunks
    return array_pass.program.cost_class, array_pass.reaches, reading, writing, planned.decoding, planned.encoding


class BlockCosts:
    """What the blocks of one pass cost on one device. Each block is estimated once."""

    def __init__(self, array_pass: Pass, device: Device) -> None:
        self._pass = array_pass
        self._device = device
        self._costs: dict[Region, BlockCost] = {}
        self._demands: dict[Shape, Demand] = {}

    @functools.cached_property
    def weights_bytes(self) -> int:
        return pickled_array_bytes([self._pass.program])

    def _cost(self, grid: BlockGrid, position: Shape) -> BlockCost:
        block = grid.covering(Region(position, tuple(index + 1 for index in position)))
        if block not in self._costs:
            self._costs[block] = self._pass.estimate(self._device, block)
        return self._costs[block]

    def _kinds(self, grid: BlockGrid) -> list[list[int]]:
        axes = zip(grid.block, grid.shape, self._pass.source.shape, self._pass.reaches)
        return list(itertools.starmap(_kinds_along, axes))

    def _candidates(self, grid: BlockGrid) -> Iterator[BlockCost]:
        """The cost of every kind of block. Where that would take long, the costliest is sought axis by axis."""
        kinds = self._kinds(grid)
        nodes = len(self._pass.program.nodes)
        if nodes * math.prod(map(len, kinds)) <= _MOST_ESTIMATES:
            yield from (self._cost(grid, position) for position in itertools.product(*kinds))
            return
        best = tuple(indices[0] for indices in kinds)
        for axis, indices in enumerate(kinds):
            positions = [(*best[:axis], index, *best[axis + 1 :]) for index in indices]
            costs = [self._cost(grid, position) for position in positions]
            peaks = [cost.peak for cost in costs]
            best = positions[peaks.index(max(peaks))]
            yield from costs

    def typical(self, grid: BlockGrid) -> BlockCost:
        """The cost of a block that holds the most input. Most blocks of a large volume are like it."""
        return self._cost(grid, tuple(indices[0] for indices in self._kinds(grid)))

    def of_typical(self, grid: BlockGrid) -> Demand:
        """The typical block's demand. It is quick to find, and never exceeds the costliest block's demand."""
        return _demand([self.typical(grid)])

    def of_costliest(self, grid: BlockGrid) -> Demand:
        if grid.block not in self._demands:
            self._demands[grid.block] = _demand(list(self._candidates(grid)))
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
