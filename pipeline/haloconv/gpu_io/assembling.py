"""Assembles a region on the GPU from whole chunks, which are kept there for the blocks that follow."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from haloconv.array_io.array import StoredArray
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.staging import DeviceChunk, Staging
from haloconv_workers.codecs.chunks import Decoded, assemble
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

ChunkLoader = Callable[[list[Shape]], dict[Shape, Decoded]]
"""Brings these chunks onto the device. Those that aren't stored are left out of the result."""


def _chunks_on_device(array: StoredArray, staging: Staging, load: ChunkLoader, region: Region) -> list[Decoded | None]:
    """The chunks of a region. This thread loads, in one batch, those that no other thread has asked for."""
    claimed: dict[Shape, Future[Decoded | None]] = {}

    def claim(key: tuple[str, Shape]) -> DeviceChunk:
        _, index = key
        claimed[index] = Future()
        return DeviceChunk(claimed[index], array.chunk_bytes)

    chunks = staging.decoded.get_many([(array.cache_name, index) for index in array.chunks_in(region)], claim)
    try:
        loaded = load(list(claimed)) if claimed else {}
    except BaseException as error:
        # A later attempt must not find the failure in the cache.
        staging.decoded.clear()
        for future in claimed.values():
            future.set_exception(error)
        raise
    for index, future in claimed.items():
        future.set_result(loaded.get(index))
    return [chunk.decoded.result() for chunk in chunks]


def read_by_chunk(
    array: StoredArray, staging: Staging, load: ChunkLoader, region: Region, out: Array, watch: Stopwatch
) -> None:
    chunks = _chunks_on_device(array, staging, load, region)
    array.check_unchanged(region)
    watch.lap("read")
    first = tuple(a % n for a, n in zip(region.start, array.chunks))
    assemble(staging.runtime, chunks, first, array.chunks, array.fill, out)
    # Other threads may free these chunks as soon as this one lets go of them.
    staging.runtime.wait()
    watch.lap("upload")
