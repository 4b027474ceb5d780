"""Keeps the float64 values that many regions of a result depend on, such as a statistic of the whole volume."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable

import numpy as np

from haloconv.design.cutting import cut_values
from haloconv.design.extents import finest_shapes, whole_where_wrapped
from haloconv.design.passes import Computation
from haloconv.steps.reference import Exact, Keeper, Sampler
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.region import Region, Shape, tile_with_halo
from haloconv_workers.program import Value, pruned
from haloconv_workers.steps.reduction.step import Reduce

_KEPT_BYTES = 1 << 30
_CHUNK_SOURCE_VOXELS = 1 << 20
"""A chunk is computed from about this many voxels, or is a single voxel."""


class KeptValues:
    """The latest chunks of those values. All the outputs of a job share them."""

    def __init__(self) -> None:
        self._chunks: Cache[Exact] = Cache(_KEPT_BYTES, lambda chunk: sum(array.nbytes for array in chunk))
        self._numbers: dict[Hashable, int] = {}

    def _read(self, number: int, chunk: Shape, needed: Region, compute: Sampler, region: Region) -> Exact:
        result = None
        for piece in region.split(chunk):
            corner = [index - index % length for index, length in zip(piece.start, chunk)]
            # A reference may read further than the engines do.
            box = Region.whole(chunk).moved(corner).intersection(needed).hull(piece)
            part = self._chunks.get((number, box), functools.partial(compute, box))
            result = result or Exact(*(np.empty(region.shape, array.dtype) for array in part))
            for whole, array in zip(result, part):
                whole[piece.slices(region)] = array[piece.slices(box)]
        assert result is not None
        return result

    def keepers(self, computation: Computation, image: int) -> dict[Value, Keeper]:
        """A keeper for each reduction, and for each coarse value that a job stores. `image` is the input's number."""
        program = computation.program
        volume = computation.source.shape
        reductions = [Value(number) for number, (step, _) in enumerate(program.nodes) if isinstance(step, Reduce)]
        grids = program.grids(volume)
        finest = finest_shapes(program, grids)
        regions = program.regions(computation.window, grids)
        keepers: dict[Value, Keeper] = {}
        for value in cut_values(program, volume, reductions):
            shape = grids[value].shape
            voxels = _CHUNK_SOURCE_VOXELS * math.prod(shape) // math.prod(finest[value])
            chunk = tile_with_halo(shape, (1,) * len(shape), max(1, voxels))
            meaning = image, pruned(program.nodes, [value]).nodes, value.position
            number = self._numbers.setdefault(meaning, len(self._numbers))
            keepers[value] = functools.partial(self._read, number, chunk, whole_where_wrapped(regions[value], shape))
        return keepers
