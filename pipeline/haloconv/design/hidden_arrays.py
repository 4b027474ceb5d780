"""Gives each value at a cut a hidden array and a pass. The arrays lie in the ledger's folder, and go with it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from haloconv.array_io.zarr import codecs
from haloconv.axes.axis import Axes, spatial
from haloconv.design.cutting import Cutter, cut_values
from haloconv.design.extents import finest_shape
from haloconv.design.passes import Computation, Pass
from haloconv.design.sinks import ArraySink
from haloconv.inputs.inventory import digest
from haloconv.inputs.model.image import View
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.layout import StorageLayout
from haloconv.publishing.ledger import VALUE_KEY_DIGITS, VALUES
from haloconv.stores.store import WritableStore, join
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.region import Shape
from haloconv_workers.program import Value, pruned
from haloconv_workers.reductions import in_phases
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.reduction.copying import Copy
from haloconv_workers.steps.reduction.histograms import MergeHistograms, TakeHistograms

_CHUNK_SOURCE_VOXELS = 1 << 23
"""A chunk is computed from about this many voxels. A block is whole chunks, so this bounds the smallest block."""
_MOST_LINED_UP_VOXELS = 1 << 26
"""A chunk lines up with an output's only if it is then computed from no more voxels than this."""
_LEAST_WIDENED_CHUNKS = 128
"""Lined-up chunks are widened only while there are this many, so that a small job still has blocks for all threads."""
_CHUNK_VOXELS = 1 << 19
"""The most voxels in a chunk, so that a later pass doesn't decode much more than its halo needs."""
COMPRESSION = codecs.UNCOMPRESSED._replace(checksum=True)
_COMPRESSED = (TakeHistograms, MergeHistograms, Copy)
"""The steps whose results are worth compressing: histograms are mostly empty, and a copy is as large as its source."""


class UncutResult(NamedTuple):
    """An uncut computation of a result that an output stores."""

    computation: Computation
    marked: Collection[Value]
    """The values that its steps ask to have stored."""
    unit: Shape | None
    """The smallest block that covers whole objects of the output. None for a table."""
    has_holes: bool
    """True if the input declares holes, or a step makes some. NaN is then the fill value of hidden floats."""


def chunks_by_size(shape: Shape, source_shape: Shape, axes: Axes, most_voxels: int = _CHUNK_VOXELS) -> Shape:
    """Chunks that are doubled along the axis on which they span the fewest source voxels, the spatial axes first."""
    scales = [max(1.0, source / length) for source, length in zip(source_shape, shape)]
    chunks = [1] * len(shape)

    def may_double() -> bool:
        voxels = 2 * math.prod(chunks)
        return voxels <= most_voxels and voxels * math.prod(scales) <= _CHUNK_SOURCE_VOXELS

    for group in (spatial(axes), range(len(shape))):
        while may_double() and (short := [axis for axis in group if chunks[axis] < shape[axis]]):
            axis = min(reversed(short), key=lambda axis: chunks[axis] * scales[axis])
            chunks[axis] = min(shape[axis], 2 * chunks[axis])
    return tuple(chunks)


def _chunks_lined_up(unit: Shape, grid: GridMap) -> Shape | None:
    """The chunks that line up with blocks of `unit`, on a grid whose voxels are boxes of the blocks' voxels."""
    scales = [round(row[axis]) for axis, row in enumerate(grid.matrix)]
    if min(scales) < 1 or not grid.is_close(GridMap.along_axes(grid.shape, scales, grid.offset)):
        return None
    return tuple(length // math.gcd(length, scale) for length, scale in zip(unit, scales))


def _widened(chunks: Shape, shape: Shape, source_voxels: int) -> Shape:
    """Chunks that are doubled from the last axis on, since a small object takes as long to store as a larger one.

    `source_voxels` is the number that the whole array is computed from.
    """
    wider = list(chunks)
    for axis in reversed(range(len(shape))):
        while wider[axis] < shape[axis]:
            share = 2 * math.prod(map(min, wider, shape)) / math.prod(shape)
            is_large = share * source_voxels > _CHUNK_SOURCE_VOXELS or 2 * math.prod(wider) > _CHUNK_VOXELS
            if is_large or share * _LEAST_WIDENED_CHUNKS > 1:
                return tuple(wider)
            wider[axis] *= 2
    return tuple(wider)


def _view(stored: Pass, shape: Shape) -> View:
    """A hidden array as the whole grid of its value. No block reads the indices that lie beyond the stored window."""
    picks = {
        axis: tuple(min(max(index, start), stop - 1) - start for index in range(length))
        for axis, ((start, stop), length) in enumerate(zip(stored.window.spans, shape))
        if stop - start < length
    }
    return View(stored.sink.array, picks)


class _Cut:
    """One result's computation, with the values at which it is cut."""

    def __init__(self, result: UncutResult) -> None:
        whole = result.computation
        source = whole.source
        expanded = in_phases(whole.program, source.shape, whole.input_dtypes, result.marked, source.array.chunks)
        program, marked = expanded
        self.reductions = marked
        """For each value that must be stored, the reduction that it is a phase of, if any."""
        if program is not whole.program:
            result = result._replace(computation=dataclasses.replace(whole, program=program), marked=marked)
        self.result = result
        self.values = cut_values(program, source.shape, marked)
        self.stages: dict[Value, int] = {}
        for value in self.values:
            self.stages[value] = self.stage_of([value])

    @functools.cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.result.computation)

    def stage_of(self, outputs: Sequence[Value]) -> int:
        """The stage of the pass that computes these values."""
        return 1 + max(self.stages.get(value, -1) for value in self.cutter.inputs_of(outputs, self.stages))


class HiddenArrays:
    """Cuts the computations of one image's results. A value that several results need is stored once."""

    def __init__(self, results: Sequence[UncutResult], store: WritableStore, image: int, axes: Axes) -> None:
        """`image` is the image's position in the job's input."""
        self._cuts = list(map(_Cut, results))
        self._store = store
        self._image = image
        self._axes = axes
        self._passes: dict[Hashable, Pass] = {}
        self.reductions: list[Step | None] = []
        """For each of the passes, the reduction that it is a phase of, if any."""
        self.computations = list(map(self._result_computation, self._cuts))
        """For each result, the computation that gives it from the job's inputs and the hidden arrays."""

    @property
    def passes(self) -> list[Pass]:
        """The passes that fill the hidden arrays. Each comes after those whose arrays it reads."""
        return list(self._passes.values())

    def _result_computation(self, cut: _Cut) -> Computation:
        """Add a pass for each of a result's cuts that has none yet, and return what is left to compute."""
        whole = cut.result.computation
        if not cut.values and not whole.extras:
            return whole
        nodes = whole.program.nodes
        stored: dict[Value, View] = {}
        for value in cut.values:
            key = pruned(nodes, [value]).nodes, value.position, cut.cutter.needed(value)
            if key not in self._passes:
                self._passes[key] = self._pass(cut, value, cut.cutter.of_value(value, stored))
                self.reductions.append(cut.reductions.get(value))
            stored[value] = _view(self._passes[key], cut.cutter.grids[value].shape)
        return cut.cutter.of_result(stored)

    def _chunks(self, cut: _Cut, value: Value, computation: Computation) -> Shape:
        """The chunks of a value's hidden array. A reduction's summary of one cell is never split between chunks."""
        grid = cut.cutter.grids[value]
        step = cut.result.computation.program.nodes[value.node].step
        if isinstance(step, Copy):
            return tuple(map(min, step.chunks, computation.shape))
        grain = step.grain(len(grid.shape))
        counts = self._summaries_per_chunk(cut, value, computation, grid.then(GridMap.of_boxes(grid.shape, grain)))
        return tuple(min(count * side, length) for count, side, length in zip(counts, grain, computation.shape))

    def _summaries_per_chunk(self, cut: _Cut, value: Value, computation: Computation, grid: GridMap) -> Shape:
        """The shape of a chunk, counted in summaries, which for most steps are single voxels.

        Chunks line up with those of an output of the same stage if they can, so that one block can serve both.
        """
        finest = finest_shape(computation.program, computation.source.shape)
        for other in self._cuts:
            outputs = other.result.computation.program.outputs
            if other.result.unit and other.stage_of(outputs) == cut.stages[value]:
                chunks = _chunks_lined_up(other.result.unit, grid.relative_to(other.cutter.grids[outputs[0]]))
                share = math.prod(map(min, chunks or grid.shape, grid.shape)) / math.prod(grid.shape)
                if chunks and share * math.prod(finest) <= _MOST_LINED_UP_VOXELS:
                    return _widened(chunks, grid.shape, math.prod(finest))
        return chunks_by_size(grid.shape, finest, self._axes)

    def _pass(self, cut: _Cut, value: Value, computation: Computation) -> Pass:
        """The pass that fills a new hidden array with a value."""
        dtype = computation.program.output
        # Chunks that hold only the fill value aren't stored, so the fill value is the one that empty regions have.
        fill = math.nan if cut.result.has_holes and dtype.kind == "f" else 0
        is_compressed = isinstance(computation.program.nodes[-1].step, _COMPRESSED)
        compression = codecs.Compression(checksum=True) if is_compressed else COMPRESSION
        layout = StorageLayout(
            computation.shape, dtype, self._chunks(cut, value, computation), None, compression, 3, fill, "/"
        )
        names = [None] * len(computation.shape)
        # An array of another layout has another key, so a release that cuts differently never reads it.
        name = digest([self._image, len(self._passes), layout.metadata(names)])[:VALUE_KEY_DIGITS]
        array = layout.array(self._store, join(VALUES, name), names)
        sink = ArraySink(array, Arrangement(tuple(range(len(computation.shape)))))
        return Pass.of(computation, sink)
