"""Lays out a TIFF so that a reader on the web finds any tile with one request for the file's start::

| directories | their values | where the tiles lie | coarsest overview | ... | full image |
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import IO

import numpy as np

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.array_io.tiles.tile_index import one_after_another
from haloconv.outputs.formats.file_format import FileContent
from haloconv.outputs.formats.tiff_directories import BIG, CLASSIC, LONG, DirectoryReader, Field, Fields, Flavour, Tag
from haloconv.outputs.formats.tiff_tiles import REDUCED_IMAGE, add_tiles, raw_tiles, tiling_fields
from haloconv.outputs.image import Level
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import round_up

_MOST_CLASSIC_BYTES = 2_000_000_000
"""A file whose tiles have more bytes than this before compression is a BigTIFF."""
_PAGE_BYTES = 4096
"""The first tile begins at a multiple of this. Uncompressed tiles then fill whole pages, which are written faster."""
_DIRECTORY_BYTES = 1024
"""A bound on the size of one directory, without its values."""
_STRIP_TAGS = (Tag.STRIP_OFFSETS, Tag.ROWS_PER_STRIP, Tag.STRIP_BYTE_COUNTS)
_SAMPLE_TAGS = (
    Tag.BITS_PER_SAMPLE,
    Tag.PHOTOMETRIC,
    Tag.SAMPLES_PER_PIXEL,
    Tag.PLANAR_CONFIGURATION,
    Tag.COLOR_MAP,
    Tag.EXTRA_SAMPLES,
    Tag.SAMPLE_FORMAT,
    Tag.GDAL_NODATA,
)
"""The tags that say what the bands hold. Each overview repeats them."""


class CloudOptimised:
    """The layout of one image with its overviews, all in one encoding. Each band has tiles of its own."""

    def __init__(self, levels: Sequence[Level], encoding: TileEncoding) -> None:
        self._levels = levels
        self._encoding = encoding
        self._counts = [math.prod(encoding.counts(level.layout.shape)) for level in levels]
        tile_bytes = math.prod(encoding.tile) * levels[0].layout.dtype.itemsize
        self._flavour: Flavour = BIG if sum(self._counts) * tile_bytes > _MOST_CLASSIC_BYTES else CLASSIC

    def header_room(self, value_bytes: int) -> int:
        """The bytes in front of the tiles, if the fields that describe the image have at most so many."""
        spans = sum(self._counts) * (self._flavour.offset_bytes + np.dtype(np.uint32).itemsize)
        return round_up(len(self._levels) * _DIRECTORY_BYTES + value_bytes + spans, _PAGE_BYTES)

    def raw_layouts(self, room: int) -> list[RawLayout]:
        """Where each level's uncompressed tiles lie, after a header with this room."""
        layouts: list[RawLayout] = []
        for level in reversed(self._levels):
            layouts.insert(0, raw_tiles(level, self._encoding, layouts[0].end if layouts else room))
        return layouts

    def _span_fields(self, offsets: Array, sizes: Array) -> dict[int, Field]:
        return {
            Tag.TILE_OFFSETS: Field.of(self._flavour.offset_type, offsets),
            Tag.TILE_BYTE_COUNTS: Field.of(LONG, sizes),
        }

    def _header(self, described: Fields, spans: Sequence[Fields]) -> list[bytes]:
        """The parts of the file in front of its tiles. `spans` has the fields that locate each level's tiles."""
        flavour = self._flavour
        of_image = {tag: field for tag, field in described.items() if tag not in _STRIP_TAGS}
        of_overview = {tag: field for tag, field in described.items() if tag in _SAMPLE_TAGS} | REDUCED_IMAGE
        directories = [
            (of_overview if number else of_image) | tiling_fields(level.layout.shape, self._encoding)
            for number, level in enumerate(self._levels)
        ]
        starts = [len(flavour.header(0))]
        for fields, own_spans in zip(directories, spans):
            starts.append(starts[-1] + flavour.directory_bytes({**fields, **own_spans}))
        offset = starts.pop()
        values = []
        # The long lists of tiles go last, so that opening the file needs only its first bytes.
        for fields, moving in [*zip(directories, directories), *zip(directories, spans)]:
            fitting, aside = flavour.set_aside(moving, offset)
            fields.update(fitting)
            values.append(aside)
            offset += len(aside)
        return [flavour.header(starts[0]), *map(flavour.directory, directories, [*starts[1:], 0]), *values]

    def write(self, path: str, content: FileContent, described: Fields, room: int) -> None:
        """Write the file anew. `described` has the fields of a TIFF of any size with the same bands and metadata.

        The tiles begin after `room` bytes, or later if the header needs more.
        """
        blank = (self._span_fields(zeros := np.zeros(count, np.uint8), zeros) for count in self._counts)
        offset = max(room, round_up(sum(map(len, self._header(described, list(blank)))), _PAGE_BYTES))
        os.truncate(path, 0)
        spans: list[Fields] = []
        for level in reversed(self._levels):
            tiles = add_tiles(path, content, level, self._encoding, offset)
            spans.insert(0, self._span_fields(one_after_another(offset, tiles.sizes), tiles.sizes))
            offset = tiles.end
        with open(path, "r+b") as file:
            file.writelines(self._header(described, spans))


def tiles_end(file: IO[bytes], size: int) -> int:
    """The offset at which a TIFF's last tile or strip ends. Raises ValueError if some are not stored."""
    offsets, sizes = [], []
    for fields in DirectoryReader(file, size).directories():
        is_tiled = Tag.TILE_OFFSETS in fields
        tags = (Tag.TILE_OFFSETS, Tag.TILE_BYTE_COUNTS) if is_tiled else (Tag.STRIP_OFFSETS, Tag.STRIP_BYTE_COUNTS)
        if not all(tag in fields for tag in tags) or fields[tags[0]].length != fields[tags[1]].length:
            raise ValueError("its directories are damaged")
        offsets.append(fields[tags[0]].numbers())
        sizes.append(fields[tags[1]].numbers())
    if not offsets:
        raise ValueError("it has no directory")
    starts, lengths = (np.concatenate(parts, dtype=np.int64, casting="unsafe") for parts in (offsets, sizes))
    stops = starts + lengths
    starts.sort()
    stops.sort()
    # After a write that failed, GDAL puts the next tile at the same offset.
    if not lengths.all() or (stops[:-1] > starts[1:]).any():
        raise ValueError("some of its tiles are not stored")
    return int(stops[-1])
