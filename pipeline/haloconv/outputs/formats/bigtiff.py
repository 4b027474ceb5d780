"""Writes the header and the directories of an OME-TIFF, which is a BigTIFF with its directories after its tiles."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import BinaryIO

import numpy as np

from haloconv.array_io.tiles.tile_index import one_after_another
from haloconv.outputs.formats.tiff_directories import ASCII, BIG, IFD8, LONG, RATIONAL, SHORT, Field, Fields, Tag
from haloconv.outputs.formats.tiff_tiles import REDUCED_IMAGE, StoredTiles, tiling_fields
from haloconv_workers.core.region import round_up

_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3, "c": 6}
_BLACK_IS_ZERO = 1
_NO_UNIT = 1


def _common_fields(level: StoredTiles) -> dict[int, Field]:
    """The fields that all planes of a level share."""
    one = Field(RATIONAL, 1, struct.pack("<II", 1, 1))
    return tiling_fields(level.shape, level.encoding) | {
        Tag.BITS_PER_SAMPLE: Field.of(SHORT, 8 * level.dtype.itemsize),
        Tag.PHOTOMETRIC: Field.of(SHORT, _BLACK_IS_ZERO),
        Tag.SAMPLES_PER_PIXEL: Field.of(SHORT, 1),
        Tag.X_RESOLUTION: one,
        Tag.Y_RESOLUTION: one,
        Tag.RESOLUTION_UNIT: Field.of(SHORT, _NO_UNIT),
        Tag.SAMPLE_FORMAT: Field.of(SHORT, _SAMPLE_FORMATS[level.dtype.kind]),
    }


def _plane_fields(level: StoredTiles) -> Callable[[int], dict[int, Field]]:
    """A function that gives the fields of a level's plane, by its number."""
    common = _common_fields(level)
    starts = one_after_another(level.offset, level.sizes.sum(axis=1, dtype=np.int64))

    def fields(plane: int) -> dict[int, Field]:
        sizes = level.sizes[plane]
        offsets = Field.of(BIG.offset_type, one_after_another(starts[plane], sizes))
        return common | {Tag.TILE_OFFSETS: offsets, Tag.TILE_BYTE_COUNTS: Field.of(LONG, sizes)}

    return fields


def _append_directory(file: BinaryIO, fields: Fields, following: int) -> int:
    """Write a directory after those of its values that don't fit into it, and return its offset."""
    start = file.tell()
    fitting, values = BIG.set_aside(fields, start)
    file.write(values + BIG.directory(fitting, following))
    return start + len(values)


def _link(file: BinaryIO, before: int, offset: int) -> None:
    """Put an offset into the bytes just before an earlier position of the file."""
    end = file.tell()
    file.seek(before - BIG.offset_bytes)
    file.write(BIG.offset(offset))
    file.seek(end)


def write_directories(file: BinaryIO, end: int, images: Sequence[Sequence[StoredTiles]], description: bytes) -> None:
    """Write the header, and from `end` on a directory for each plane of each image, and last the description.

    An image is a list of levels. The coarser levels of a plane become its sub-directories.
    """
    file.seek(0)
    link_end = file.write(BIG.header(0))
    description_end = 0
    file.seek(round_up(end, BIG.offset_bytes))
    for levels in images:
        full, *coarser = map(_plane_fields, levels)
        for plane in range(len(levels[0].sizes)):
            below: list[int] = []
            for level in reversed(coarser):
                below.insert(0, _append_directory(file, level(plane) | REDUCED_IMAGE, below[0] if below else 0))
            fields = full(plane)
            if below:
                fields[Tag.SUB_IFDS] = Field.of(IFD8, below)
            if not description_end:
                fields[Tag.IMAGE_DESCRIPTION] = Field(ASCII, len(description) + 1, BIG.offset(0))
            directory = _append_directory(file, fields, 0)
            description_end = description_end or directory + BIG.entry_end(fields, Tag.IMAGE_DESCRIPTION)
            _link(file, link_end, directory)
            link_end = file.tell()
    _link(file, description_end, file.tell())
    file.write(description + b"\0")
