"""Computes any region of a program's result in this process, from inputs that are read as they are needed.

A value that a job would store between passes, such as a statistic of the whole volume, is kept in memory instead. It is
computed in chunks, when a region first needs them.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from haloconv.axes.axis import Axes
from haloconv.design.hidden_arrays import chunks_by_size
from haloconv.evaluating.blocking import Blocking
from haloconv.evaluating.cores import free_cores
from haloconv.evaluating.parts import ProgramPart
from haloconv_workers import executor
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime

_BLOCKS_SHARE = 1 / 2
"""The share of the free memory that the blocks under way may take, if their inputs must be read."""
_KEPT_SHARE = 1 / 4
"""The share of the free memory that the kept values may take together."""


class Source(ABC):
    """One input of a program."""

    dtype: DType
    is_in_memory = False

    @abstractmethod
    def read(self, region: Region) -> Array:
        """A region that may wrap round the faces, on the host. An axis may have length 1, and is then broadcast."""

    def prepare(self, region: Region) -> None:  # noqa: B027
        """Do, on all cores, what reading the region would otherwise do on one."""


def wrapped_part(x: Array, region: Region) -> Array:
    """A view of a region, or a copy where it wraps round a face. An axis of length 1 stays so, to be broadcast."""
    spans = [(0, 1) if length == 1 else span for length, span in zip(x.shape, region.spans)]
    wrapping = [axis for axis, (start, stop) in enumerate(spans) if start < 0 or stop > x.shape[axis]]
    part = x[tuple(slice(None) if axis in wrapping else slice(*span) for axis, span in enumerate(spans))]
    for axis in wrapping:
        part = part[(*(slice(None),) * axis, np.arange(*spans[axis]) % x.shape[axis])]
    return part


class InMemory(Source):
    """A NumPy array."""

    is_in_memory = True

    def __init__(self, array: Array) -> None:
        self._array = array
        self.dtype = array.dtype

    def read(self, region: Region) -> Array:
        return wrapped_part(self._array, region)


class Evaluation:
    """A program with its inputs."""

    def __init__(self, part: ProgramPart, volume: Shape, sources: Sequence[Source], runtime: Runtime) -> None:
        """`sources` has the whole program's inputs, and then the values of the earlier parts."""
        self.program = part.program
        self._volume = volume
        self._runtime = runtime
        self._sources = [
            InMemory(np.zeros((1,) * len(volume), sources[position].dtype)) if number is None else sources[number]
            for position, number in enumerate(part.sources)
        ]

    @functools.cached_property
    def blocking(self) -> Blocking:
        return Blocking(self.program, self._volume, [source.dtype for source in self._sources])

    def prepare(self, wanted: Region) -> None:
        """Compute the kept values that a region needs, as far as they fit the memory."""
        for source, region in zip(self._sources, self.program.input_regions(wanted, self._volume)):
            source.prepare(region)

    def compute_block(self, block: Region, out: Array, threads: int = 1) -> None:
        """Fill a host array with one block. This many `threads` compute it, or copy it to and from a GPU."""
        regions = self.program.input_regions(block, self._volume)
        inputs = [source.read(region) for source, region in zip(self._sources, regions)]
        executor.run_block(self.program, self._runtime, self._volume, inputs, regions, block, out, threads)

    def for_each(self, blocks: Sequence[Region], compute: Callable[[Region, int], object], cores: int) -> None:
        """Call `compute` with each block and a number of threads: side by side on the CPU, and in turn on a GPU."""
        if isinstance(self._runtime.device, Gpu) or len(blocks) == 1 or cores == 1:
            for block in blocks:
                compute(block, cores)
            return
        with ThreadPoolExecutor(cores, "haloconv") as pool:
            list(pool.map(lambda block: compute(block, 1), blocks))

    def _block(self, wanted: Region, cores: int) -> Shape:
        device = self._runtime.device
        if isinstance(device, Gpu):
            block = self.blocking.for_gpu(device, wanted)
        else:
            block = self.blocking.for_cores(wanted.shape, cores if self.program.is_independent_of_blocks else 1)
        if all(source.is_in_memory for source in self._sources):
            return block
        memory = device.memory if isinstance(device, Gpu) else int(psutil.virtual_memory().available * _BLOCKS_SHARE)
        return self.blocking.within_memory(device, wanted, block, memory)

    def _threads(self, wanted: Region, block: Shape, cores: int) -> int:
        """The number of blocks that fit the memory at once."""
        device = self._runtime.device
        if isinstance(device, Gpu) or block == wanted.shape or all(own.is_in_memory for own in self._sources):
            return cores
        memory = psutil.virtual_memory().available * _BLOCKS_SHARE
        return max(1, min(cores, int(memory / self.blocking.peak(device, wanted, block))))

    def compute(self, wanted: Region, out: Array) -> None:
        """Fill a host array with a region of the result. Raises JobError if that can't fit the memory."""
        self.prepare(wanted)
        with free_cores() as cores:
            block = self._block(wanted, cores)
            blocks = [own.moved(wanted.start) for own in Region.whole(wanted.shape).split(block)]
            self.for_each(
                blocks,
                lambda own, threads: self.compute_block(own, out[..., *own.slices(wanted)], threads),
                self._threads(wanted, block, cores),
            )


class _Kept(Source):
    """The value of one part. Its latest chunks stay in memory, and one that was dropped is computed again."""

    def __init__(self, evaluation: Evaluation, needed: Region, chunk: Shape, memory: int, is_in_memory: bool) -> None:
        self._evaluation = evaluation
        self._needed = needed
        self.dtype = evaluation.program.output
        self.is_in_memory = is_in_memory
        self._shape = evaluation.blocking.grid.shape
        self._chunk = chunk
        self._chunks: Cache[Array] = Cache(memory, lambda chunk: chunk.nbytes)

    def _chunk_around(self, position: Shape) -> Region:
        corner = [index - index % length for index, length in zip(position, self._chunk)]
        return Region.whole(self._chunk).moved(corner).intersection(self._needed)

    def _pieces(self, region: Region) -> list[tuple[Region, Region, Region]]:
        """Each piece of a region that lies in one chunk: its position in the region and in the grid, and the chunk."""
        pieces = []
        for copy in region.split(self._shape):
            inside = copy.folded(self._shape)
            back = [start - folded - corner for start, folded, corner in zip(copy.start, inside.start, region.start)]
            pieces += [(own.moved(back), own, self._chunk_around(own.start)) for own in inside.split(self._chunk)]
        return pieces

    def _values(self, chunk: Region, threads: int = 1) -> Array:
        def compute() -> Array:
            self._evaluation.compute_block(chunk, values := np.empty(chunk.shape, self.dtype), threads)
            return values

        return self._chunks.get(chunk, compute)

    def prepare(self, region: Region) -> None:
        chunks = list(dict.fromkeys(chunk for _, _, chunk in self._pieces(region)))
        if not (missing := [chunk for chunk in chunks if chunk not in self._chunks]):
            return
        self._evaluation.prepare(functools.reduce(Region.hull, missing))
        if len(chunks) == 1 or sum(chunk.size for chunk in chunks) * self.dtype.itemsize <= self._chunks.limit:
            with free_cores() as cores:
                self._evaluation.for_each(missing, self._values, cores)

    def read(self, region: Region) -> Array:
        values = np.empty(region.shape, self.dtype)
        for target, piece, chunk in self._pieces(region):
            values[target.slices()] = self._values(chunk)[piece.slices(chunk)]
        return values


def with_kept_values(
    parts: Sequence[ProgramPart], volume: Shape, inputs: Sequence[Source], axes: Axes, runtime: Runtime
) -> list[Source]:
    """The sources of the last part: the whole program's inputs, and then the value of each earlier part."""
    sources = list(inputs)
    is_in_memory = all(source.is_in_memory for source in inputs)
    for part in parts[:-1]:
        memory = math.floor(psutil.virtual_memory().available * _KEPT_SHARE / (len(parts) - 1))
        evaluation = Evaluation(part, volume, sources, runtime)
        counts = chunks_by_size(part.grains(volume).shape, evaluation.blocking.finest, axes)
        chunk = tuple(count * side for count, side in zip(counts, part.grain))
        sources.append(_Kept(evaluation, part.needed, chunk, memory, is_in_memory))
    return sources
