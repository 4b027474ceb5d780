"""Stores a copy of the voxels that a percentile is taken of, in chunks that suit it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.crop import Crop
from haloconv_workers.steps.reduction.phases import even_box

_BLOCK_VOXELS = 1 << 25
"""A block that holds whole chunks of the copy, and the reduced axes whole, needs no more voxels than this."""
_SOURCE_VOXELS = 1 << 26
"""A chunk of the copy is made from chunks of the source that have no more voxels than this."""
_CHUNK_VOXELS = 1 << 19
"""The most voxels in a chunk of the copy."""


@dataclass(frozen=True)
class Copy(Crop):
    """The whole source, to be stored in these chunks."""

    chunks: Shape

    @classmethod
    def across(cls, volume: Shape, axes: Sequence[int], width: float) -> Copy:
        """A copy whose chunks are narrow across the reduced `axes`. Those of the source are `width` voxels across."""
        reduced = tuple(length if axis in axes else 1 for axis, length in enumerate(volume))
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(volume))
        narrow = even_box(kept, kept, min(_CHUNK_VOXELS, _BLOCK_VOXELS // math.prod(reduced)))
        deep = even_box(reduced, reduced, int(min(_CHUNK_VOXELS / math.prod(narrow), _SOURCE_VOXELS / width)))
        return cls(Region.whole(volume), tuple(map(max, narrow, deep)))
