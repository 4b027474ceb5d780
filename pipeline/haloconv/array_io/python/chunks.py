"""Computes the chunks of an array from Python, one at a time and in the calling thread."""

from __future__ import annotations

import bisect
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from dask.local import get_sync
from dask.optimization import cull

from haloconv.array_io.sampling import spread_over_grid
from haloconv.base.amounts import format_shape
from haloconv.base.python_arrays import library_of
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape

SAMPLED_CHUNKS = 3


class PythonChunks:
    """The chunks of a Dask array, or regular slices of any other."""

    def __init__(self, values: Any, shape: Shape, dtype: DType) -> None:
        self._values = values
        self._dtype = dtype
        self._graph: dict[Any, Any] | None = None
        self._edges: list[Sequence[int]]
        if library_of(values) == "dask":
            self._graph = dict(values.__dask_optimize__(values.__dask_graph__(), values.__dask_keys__()))
            self._edges = [(0, *itertools.accumulate(lengths)) for lengths in values.chunks]
        else:
            self._edges = [range(0, length + n, n) for length, n in zip(values.shape, shape)]

    @property
    def counts(self) -> Shape:
        return tuple(len(edges) - 1 for edges in self._edges)

    def region(self, index: Shape) -> Region:
        along = zip(self._edges, index, self._values.shape)
        return Region.of([(edges[i], min(length, edges[i + 1])) for edges, i, length in along])

    def touching(self, region: Region) -> Iterator[Shape]:
        spans = zip(self._edges, region.spans)
        indices = (range(bisect.bisect(edges, a) - 1, bisect.bisect_left(edges, b)) for edges, (a, b) in spans)
        return (index for index in itertools.product(*indices) if self.region(index).size)

    def _tasks(self, index: Shape) -> dict[Any, Any]:
        return dict(cull(self._graph, [(self._values.name, *index)])[0])

    def recipe(self, index: Shape) -> Any:
        """The tasks that compute a chunk, or the whole array if it has no tasks."""
        return self._values if self._graph is None else self._tasks(index)

    def compute(self, index: Shape) -> Array:
        region = self.region(index)
        if self._graph is None:
            chunk = self._values[region.slices()]
        else:
            chunk = get_sync(self._tasks(index), (self._values.name, *index))
        if np.ma.is_masked(chunk):
            if chunk.dtype.kind not in "fc":
                raise ValueError("it has masked integers, which need to be floats or be filled with input.nodata")
            chunk = chunk.filled(np.nan)
        values = np.asarray(chunk)
        if values.shape != region.shape or not np.can_cast(values.dtype, self._dtype, "same_kind"):
            raise ValueError(
                f"it is {format_shape(values.shape)} {values.dtype}, and the array says "
                f"{format_shape(region.shape)} {self._dtype}"
            )
        return values

    def _sampled(self) -> list[Shape]:
        return spread_over_grid(self.counts, SAMPLED_CHUNKS)

    def sample(self) -> str:
        """A digest of a few chunks."""
        digest = hashlib.sha256()
        for index in self._sampled():
            digest.update(self.compute(index).tobytes())
        return digest.hexdigest()

    def repetition(self) -> float:
        """About how often each of Dask's tasks runs, given that every chunk is computed on its own."""
        if not self._graph:
            return 1
        return min(len(self._tasks(index)) for index in self._sampled()) * math.prod(self.counts) / len(self._graph)
