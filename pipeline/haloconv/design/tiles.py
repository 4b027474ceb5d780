"""Decides which results workers store as the encoded tiles of their file, and not as plain chunks."""

from __future__ import annotations

from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.tiles.array import TiledArray
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.design.in_place import with_levels
from haloconv.design.storing import StoredResult, Target
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.image import Level
from haloconv.publishing.ledger import Arrays


def _level_in_tiles(target: Target, level: Level, begun: Arrays) -> Level:
    assert isinstance(target.format, FileFormat)
    chunked = level.array
    tiling = target.format.tile_encoding(target.member.job.first_output, level)
    if tiling is None and chunked.store.local_path() is None:
        # The client fetches an object of tiles from a bucket in one request, and a shard in one for each chunk.
        tiling = TileEncoding(chunked.chunks)
    if tiling is None or isinstance(chunked, InPlaceArray) or (chunked.key, len(chunked.shape)) in begun:
        return level
    # The objects of a very coarse result are smaller than a tile, so that a block can read all the input under one.
    if any(size % side and size < length for size, side, length in zip(chunked.objects, tiling.tile, chunked.shape)):
        return level
    # The key differs from that of the plain chunks, so a claim shows which a job has.
    key = f"{chunked.key}-tiles"
    array = TiledArray(
        name=chunked.store.label(key),
        shape=chunked.shape,
        dtype=chunked.dtype,
        chunks=chunked.objects,
        fill=chunked.fill,
        store=chunked.store,
        key=key,
        metadata=chunked.metadata,
        sharding=None,
        tiling=tiling,
        folder=target.member.folder,
    )
    return level._replace(array=array)


def in_tiles_if_possible(target: Target, result: StoredResult, begun: Arrays) -> StoredResult:
    """A result whose levels are stored as the tiles of its file, if that has tiles.

    `begun` has the arrays of the store's claim. A level that has begun with chunks, as in 0.2.0, goes on with them.
    """
    output = result.output
    if output is None or not isinstance(target.format, FileFormat):
        return result
    return with_levels(result, tuple(_level_in_tiles(target, level, begun) for level in output.levels))
