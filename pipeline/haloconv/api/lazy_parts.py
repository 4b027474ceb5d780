"""Builds the Dask graph of a program that changes the grid, or whose inputs lie on several grids.

Each part of the program becomes a Dask array. Each of its blocks gathers just the region of each input that it needs.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.delayed import Delayed, delayed
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from haloconv.api.lazy import compute_block
from haloconv.api.tables import TableForm, rows_in
from haloconv.api.zarr_chunks import ZarrChunks
from haloconv.evaluating.parts import ProgramPart
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape

_Cut = tuple[int, slice, slice]
"""Along one axis: a chunk's index, a range in that chunk, and the position of that range in a region."""


def _edges(chunks: Sequence[Sequence[int]]) -> list[list[int]]:
    return [[0, *itertools.accumulate(sizes)] for sizes in chunks]


def _cuts(edges: Sequence[int], start: int, stop: int) -> list[_Cut]:
    """The pieces of a span that may wrap round the faces. An axis of length 1 has one, which is broadcast."""
    if edges[-1] == 1:
        start, stop = 0, 1
    cuts = []
    position = start
    while position < stop:
        inside = position % edges[-1]
        index = int(np.searchsorted(edges, inside, "right")) - 1
        length = min(stop - position, edges[index + 1] - inside)
        first, target = inside - edges[index], position - start
        cuts.append((index, slice(first, first + length), slice(target, target + length)))
        position += length
    return cuts


def _joined(targets: Sequence[tuple[slice, ...]], *pieces: Array) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    whole = np.empty_like(pieces[0], shape=[span.stop for span in targets[-1]], order="C")
    for target, piece in zip(targets, pieces):
        whole[target] = piece
    return whole


def _read(region: Region, chunks: ZarrChunks) -> Array:
    return chunks.read(region)


@dataclass(frozen=True)
class _SharedByTasks:
    """What every task of one part shares. It is one object in the graph."""

    part: ProgramPart
    volume: Shape
    device: DeviceRequest
    dtypes: Sequence[DType]
    is_on_gpu: bool


def _compute(wanted: Region, shared: _SharedByTasks, *read: Array) -> Array:
    program = shared.part.program
    regions = program.input_regions(wanted, shared.volume)
    given = iter(read)
    inputs = [
        np.zeros((1,) * len(shared.volume), shared.dtypes[position]) if number is None else next(given)
        for position, number in enumerate(shared.part.sources[: len(regions)])
    ]
    return compute_block(program, shared.device, shared.volume, inputs, regions, wanted, shared.is_on_gpu)


class _Graph:
    """The tasks of one part."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.tasks: dict[Any, Any] = {}

    def gathering(self, source: Any, region: Region) -> tuple[Any, ...]:
        """A task that gives a region of a source. Pieces are cut where their chunks lie, so that only they travel."""
        if isinstance(source, Delayed):
            return functools.partial(_read, region), source.key
        keys = []
        targets = []
        for cuts in itertools.product(*map(_cuts, _edges(source.chunks), region.start, region.stop)):
            index, within, target = zip(*cuts)
            key: Any = source.name, *index
            if any(span.stop - span.start < sizes[i] for span, sizes, i in zip(within, source.chunks, index)):
                chunk, key = key, (f"{self._name}-piece", len(self.tasks))
                self.tasks[key] = operator.itemgetter(within), chunk
            keys.append(key)
            targets.append(target)
        return functools.partial(_joined, targets), *keys


def _chunks(x: Any, part: ProgramPart) -> tuple[Shape, ...]:
    """Chunks that cover about as much of the input as its own do, and are no longer than those."""
    grid = part.program.output_grid(x.shape)
    sizes = [max(1.0, math.hypot(*column)) for column in zip(*part.grains(x.shape).matrix)]
    lengths = tuple(math.ceil(max(own) / size) * side for own, size, side in zip(x.chunks, sizes, part.grain))
    return tuple(
        x.chunks[axis] if part.grain[axis] == 1 and grid.keeps(axis, x.shape) else own
        for axis, own in enumerate(normalize_chunks(lengths, grid.shape))
    )


def _array_of(x: Any, part: ProgramPart, sources: Sequence[Any], shared: _SharedByTasks, token: str) -> Any:
    program = part.program
    name = f"haloconv-part-{token}"
    holder = delayed(shared, name=f"haloconv-program-{token}", traverse=False)
    chunks = _chunks(x, part)
    edges = _edges(chunks)
    bank = [(len(program.names),)] if program.names else []
    graph = _Graph(name)
    for index in np.ndindex(*map(len, chunks)):
        wanted = Region.of([(along[i], along[i + 1]) for along, i in zip(edges, index)])
        regions = zip(part.sources, program.input_regions(wanted, x.shape))
        reads = [graph.gathering(sources[number], region) for number, region in regions if number is not None]
        graph.tasks[name, *[0] * len(bank), *index] = functools.partial(_compute, wanted), holder.key, *reads
    read = [holder, *(sources[number] for number in part.sources if number is not None)]
    meta = x._meta.astype(program.output).reshape((0,) * (x.ndim + len(bank)))
    return da.Array(HighLevelGraph.from_collections(name, graph.tasks, read), name, (*bank, *chunks), meta=meta)


def computed_in_parts(
    x: Any, extras: Sequence[Any], parts: Sequence[ProgramPart], device: DeviceRequest, stored: Any
) -> Any:
    """The lazy result of a program's parts. `stored` is the Zarr array that `x` reads, if there is one."""
    is_on_gpu = hasattr(x._meta, "__cuda_array_interface__")
    sources = [x, *(own if isinstance(own, da.Array) else da.from_array(own, x.chunksize) for own in extras)]
    dtypes = [source.dtype for source in sources]
    token = tokenize(sources, parts, device, stored is None)
    for number, part in enumerate(parts):
        if stored is not None and not is_on_gpu:
            # Each part reads the store itself, so Dask needn't hold the volume from one reading to the next.
            sources[0] = delayed(ZarrChunks)(stored, x.dtype, dask_key_name=f"haloconv-chunks-{number}-{token}")
        shared = _SharedByTasks(part, x.shape, device, dtypes, is_on_gpu)
        sources.append(_array_of(x, part, sources, shared, f"{number}-{token}"))
    return sources[-1]


def lazy_table(arrays: Any, form: TableForm) -> Any:
    """The table of the lazy arrays of a result that is a table, as a Delayed."""
    edges = _edges(arrays.chunks[1:])
    blocks = arrays.to_delayed()[0]
    rows = [
        delayed(rows_in, pure=True)(blocks[index], tuple(along[i] for along, i in zip(edges, index)))
        for index in np.ndindex(blocks.shape)
    ]
    return delayed(form.table)(rows)
