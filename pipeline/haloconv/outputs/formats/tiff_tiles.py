"""Chooses how a TIFF's tiles are encoded, and gives them their place in the file."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.array_io.tiles.encoding import Filter, TileEncoding
from haloconv.array_io.tiles.tile_index import one_after_another
from haloconv.outputs.formats.file_format import FileContent
from haloconv.outputs.formats.tiff_directories import LONG, SHORT, Field, Tag
from haloconv.outputs.image import Level
from haloconv.settings.output import Output
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape

REDUCED_IMAGE: dict[int, Field] = {Tag.NEW_SUBFILE_TYPE: Field.of(LONG, 1)}
"""The field that marks a directory as a coarser level of another."""
_COMPRESSIONS = {"none": 1, "gzip": 8, "zstd": 50000}
_PREDICTORS = {"differences": 2, "float differences": 3}
_WIDEST_PREDICTED_INTEGER = 4
"""Before version 4.4, libtiff has no predictor for integers of more bytes than this."""


class StoredTiles(NamedTuple):
    """The tiles of all planes of one level, which follow each other in the file from `offset` on."""

    shape: Shape
    dtype: DType
    encoding: TileEncoding
    offset: int
    sizes: Array
    """The bytes of each tile, with one row for each plane."""

    @property
    def end(self) -> int:
        """The offset of the first byte after the tiles."""
        return self.offset + int(self.sizes.sum(dtype=np.int64))


def _predictor(dtype: DType, predicts_floats: bool) -> Filter:
    if dtype.kind in "iu" and dtype.itemsize <= _WIDEST_PREDICTED_INTEGER:
        return "differences"
    return "float differences" if dtype.kind == "f" and predicts_floats else "none"


def tiff_encoding(spec: Output, level: Level, tile: Shape, predicts_floats: bool) -> TileEncoding:
    """The encoding of a level in tiles of these rows and columns."""
    layout = level.layout
    tile = (1,) * (len(layout.shape) - 2) + tile
    if not spec.compressor or spec.compressor.name == "none":
        return TileEncoding(tile)
    return TileEncoding(tile, spec.compressor.name, spec.compressor.level, _predictor(layout.dtype, predicts_floats))


def tiling_fields(shape: Shape, encoding: TileEncoding) -> dict[int, Field]:
    """The fields that give a level's size, and say how its tiles are encoded."""
    fields: dict[int, Field] = {
        Tag.IMAGE_WIDTH: Field.of(LONG, shape[-1]),
        Tag.IMAGE_LENGTH: Field.of(LONG, shape[-2]),
        Tag.COMPRESSION: Field.of(SHORT, _COMPRESSIONS[encoding.compressor]),
        Tag.TILE_WIDTH: Field.of(LONG, encoding.tile[-1]),
        Tag.TILE_LENGTH: Field.of(LONG, encoding.tile[-2]),
    }
    if encoding.filter in _PREDICTORS:
        fields[Tag.PREDICTOR] = Field.of(SHORT, _PREDICTORS[encoding.filter])
    return fields


def raw_tiles(level: Level, encoding: TileEncoding, offset: int) -> RawLayout:
    """The layout of a level's uncompressed tiles."""
    return RawLayout(level.layout.shape, level.layout.dtype.newbyteorder("<"), offset, encoding.tile[-2:])


def add_tiles(path: str, content: FileContent, level: Level, encoding: TileEncoding, offset: int) -> StoredTiles:
    """Give a level's tiles the room from `offset` on. Those that workers have written or encoded are joined later."""
    layout = level.layout
    *planes, rows, columns = encoding.counts(layout.shape)
    by_plane = math.prod(planes), rows * columns
    if encoding.compressor == "none":
        content.write_values(path, level, raw_tiles(level, encoding, offset))
        sizes = np.broadcast_to(np.uint32(math.prod(encoding.tile) * layout.dtype.itemsize), by_plane)
    else:
        sizes = content.tiles.sizes(level)
        content.tiles.place(level, one_after_another(offset, sizes))
    return StoredTiles(layout.shape, layout.dtype, encoding, offset, sizes.reshape(by_plane))
