"""Chooses the blocks in which this process computes a region of a program's result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from haloconv.base.amounts import format_bytes
from haloconv.design.extents import finest_shape, result_halo
from haloconv_workers import executor
from haloconv_workers.core.device import Device, Gpu
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.program import Program
from haloconv_workers.steps.base import Slab

LEAST_BLOCK = 1 << 19
"""The number of values that is worth a thread."""
_LARGE_BLOCK = 1 << 24
"""A block of values that must be read is cut down to this many, unless its halo would then cost more."""
_CARD_SHARE = 8
"""A host array goes through the GPU in blocks of at most this fraction of its memory."""
_SURELY_FITS = 1 << 20
_MOST_WORK = 2
"""More cores aren't worth their memory once a block with its halo is this many times the block."""
_MOST_WORK_TO_BALANCE = 1.1
"""The same limit once every core has a block, when more blocks only even out the load."""
_BLOCKS_A_CORE = 4
"""This many blocks for each core keep all cores busy, even if the number isn't a multiple of theirs."""


class Blocking:
    """The sizes of a program's blocks. They count in voxels of its result."""

    def __init__(self, program: Program, volume: Shape, dtypes: Sequence[DType]) -> None:
        self._program = program
        self._volume = volume
        self._dtypes = [dtype.newbyteorder("=") for dtype in dtypes]
        self.grid = program.output_grid(volume)
        self.finest = finest_shape(program, volume)
        """The shape of the largest grid that the result is computed from."""
        self.weight = math.prod(self.finest) / max(1, math.prod(self.grid.shape))
        """The number of that grid's voxels for each voxel of the result."""

    @functools.cached_property
    def halo(self) -> Shape:
        return result_halo(self._program, self._volume)

    def _halved(self, block: Shape) -> Shape:
        """The block, halved along the axis where that adds the least halo."""
        longest = max(range(len(block)), key=lambda axis: (block[axis] - 1) / (self.halo[axis] + 1))
        return tuple(ceil_div(length, 2) if axis == longest else length for axis, length in enumerate(block))

    def _work(self, block: Shape, shape: Shape) -> float:
        """The voxels of a block with its halo, over those of the block, within a region of this shape."""
        held = (min(length, size + 2 * reach) for length, size, reach in zip(shape, block, self.halo))
        return math.prod(held) / math.prod(block)

    def peak(self, device: Device, wanted: Region, block: Shape) -> int:
        """The bytes that the first block of a region takes."""
        first = Region.whole(block).moved(wanted.start)
        slabs = list(map(Slab.contiguous, self._program.input_regions(first, self._volume), self._dtypes))
        return executor.estimate(self._program, device, self._volume, slabs, first).peak

    def for_cores(self, shape: Shape, cores: int) -> Shape:
        """Blocks of a region that the cores can share evenly, unless they would be small or mostly halo."""
        block = shape
        while cores > 1 and max(block) > 1 and math.prod(block) * self.weight >= 2 * LEAST_BLOCK:
            count = math.prod(map(ceil_div, shape, block))
            is_even = count % cores == 0 or count >= _BLOCKS_A_CORE * cores
            if is_even or self._work(block, shape) > (_MOST_WORK if count < cores else _MOST_WORK_TO_BALANCE):
                break
            block = self._halved(block)
        return block

    def within_memory(self, device: Device, wanted: Region, block: Shape, memory: int) -> Shape:
        """The block, halved until it fits this many bytes. Raises JobError if it would have to be mostly halo."""
        while (
            self._program.is_independent_of_blocks and max(block) > 1 and math.prod(block) * self.weight > _LARGE_BLOCK
        ):
            if self._work(self._halved(block), wanted.shape) > _MOST_WORK:
                break
            block = self._halved(block)
        while (needed := self.peak(device, wanted, block)) > memory:
            if all(length <= max(1, reach) for length, reach in zip(block, self.halo)):
                raise JobError(
                    f"A part of the result needs {format_bytes(needed)} with its halo, and "
                    f"{format_bytes(memory)} can be spared.",
                    "Use a smaller halo, or run the job.",
                )
            block = self._halved(block)
        return block

    def for_gpu(self, gpu: Gpu, wanted: Region) -> Shape:
        """The largest block that leaves room on a GPU."""
        program = self._program

        def is_too_large(block: Shape) -> bool:
            values = math.prod(block) * self.weight
            if values * program.arithmetic.itemsize * (1 + len(program.names)) * _CARD_SHARE > gpu.memory:
                return True
            return len(program.nodes) > 1 and values >= _SURELY_FITS and 2 * self.peak(gpu, wanted, block) > gpu.memory

        block = wanted.shape
        while max(block) > 1 and is_too_large(block):
            block = self._halved(block)
        return block
