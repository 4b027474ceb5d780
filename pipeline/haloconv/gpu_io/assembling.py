"""Assembles a region on the GPU from whole chunks, which are kept there for the blocks that follow."""

from __future__ import annotations

from collections.abc import Callable

from haloconv.array_io.array import StoredArray
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.staging import Staging
from haloconv_workers.codecs.chunks import Decoded, assemble
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

ChunkLoader = Callable[[list[Shape]], dict[Shape, Decoded]]
"""Brings these chunks onto the device. Those that aren't stored are left out of the result."""


def read_by_chunk(
    array: StoredArray, staging: Staging, load: ChunkLoader, region: Region, out: Array, watch: Stopwatch
) -> None:
    chunks = staging.decoded.get(array.cache_name, list(array.chunks_in(region)), array.chunk_bytes, load)
    array.check_unchanged(region)
    watch.lap("read")
    first = tuple(a % n for a, n in zip(region.start, array.chunks))
    assemble(staging.runtime, chunks, first, array.chunks, array.fill, out)
    # Other threads may free these chunks as soon as this one lets go of them.
    staging.runtime.wait()
    watch.lap("upload")
