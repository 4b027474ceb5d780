"""Writes the header and the directories of a tiled BigTIFF whose tiles are in the file already.

tifffile puts each directory between the tiles, so a tile's offset isn't known until the file is written.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from haloconv.array_io.tiles.tile_index import one_after_another
from haloconv.outputs.formats.tiff_tiles import StoredTiles
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import round_up

_COMPRESSIONS = {"none": 1, "gzip": 8, "zstd": 50000}
_PREDICTORS = {"differences": 2, "float differences": 3}
_HEADER = struct.Struct("<2sHHHQ")
"""The byte order, the version, the size of an offset, a zero, and the offset of the first directory."""
_ENTRY = struct.Struct("<HHQ8s")
"""A tag, the type and the number of its values, and the values themselves or else their offset."""
_OFFSET = struct.Struct("<Q")
_ASCII, _SHORT, _LONG, _RATIONAL, _LONG8, _IFD8 = 2, 3, 4, 5, 16, 18
_NUMPY_TYPES = {_SHORT: "<u2", _LONG: "<u4", _LONG8: "<u8", _IFD8: "<u8"}
_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3, "c": 6}
_BLACK_IS_ZERO = 1
_REDUCED_IMAGE = 1
_NO_UNIT = 1
_TAGS = {
    "NewSubfileType": 254,
    "ImageWidth": 256,
    "ImageLength": 257,
    "BitsPerSample": 258,
    "Compression": 259,
    "PhotometricInterpretation": 262,
    "ImageDescription": 270,
    "SamplesPerPixel": 277,
    "XResolution": 282,
    "YResolution": 283,
    "ResolutionUnit": 296,
    "Predictor": 317,
    "TileWidth": 322,
    "TileLength": 323,
    "TileOffsets": 324,
    "TileByteCounts": 325,
    "SubIFDs": 330,
    "SampleFormat": 339,
}


class _Field(NamedTuple):
    """The values of one tag."""

    type: int
    length: int
    """The number of values."""
    content: bytes
    """The values. A field that is to lie elsewhere has their offset instead."""


def _numbers(kind: int, values: int | Sequence[int] | Array) -> _Field:
    numbers = np.asarray(values, _NUMPY_TYPES[kind])
    return _Field(kind, numbers.size, numbers.tobytes())


def _common_fields(level: StoredTiles) -> dict[str, _Field]:
    """The fields that all planes of a level share."""
    one = _Field(_RATIONAL, 1, struct.pack("<II", 1, 1))
    encoding = level.encoding
    predictor = _PREDICTORS.get(encoding.filter)
    return {
        **({"Predictor": _numbers(_SHORT, predictor)} if predictor else {}),
        "ImageWidth": _numbers(_LONG, level.shape[-1]),
        "ImageLength": _numbers(_LONG, level.shape[-2]),
        "BitsPerSample": _numbers(_SHORT, 8 * level.dtype.itemsize),
        "Compression": _numbers(_SHORT, _COMPRESSIONS[encoding.compressor]),
        "PhotometricInterpretation": _numbers(_SHORT, _BLACK_IS_ZERO),
        "SamplesPerPixel": _numbers(_SHORT, 1),
        "XResolution": one,
        "YResolution": one,
        "ResolutionUnit": _numbers(_SHORT, _NO_UNIT),
        "TileWidth": _numbers(_LONG, encoding.tile[-1]),
        "TileLength": _numbers(_LONG, encoding.tile[-2]),
        "SampleFormat": _numbers(_SHORT, _SAMPLE_FORMATS[level.dtype.kind]),
    }


def _plane_fields(level: StoredTiles) -> Callable[[int], dict[str, _Field]]:
    """A function that gives the fields of a level's plane, by its number."""
    common = _common_fields(level)
    sizes = level.sizes
    starts = one_after_another(level.offset, sizes.sum(axis=1, dtype=np.int64))

    def fields(plane: int) -> dict[str, _Field]:
        offsets = one_after_another(starts[plane], sizes[plane])
        return common | {"TileOffsets": _numbers(_LONG8, offsets), "TileByteCounts": _numbers(_LONG, sizes[plane])}

    return fields


def _append_directory(file: BinaryIO, fields: dict[str, _Field], following: int) -> int:
    """Write a directory after those of its values that don't fit into it, and return its offset.

    `following` is the offset of the next directory in its chain, or 0 for the last.
    """
    entries = []
    for name in sorted(fields, key=_TAGS.__getitem__):
        kind, length, content = fields[name]
        if len(content) > _OFFSET.size:
            offset = file.tell()
            file.write(content)
            content = _OFFSET.pack(offset)
        entries.append(_ENTRY.pack(_TAGS[name], kind, length, content))
    offset = file.tell()
    file.write(b"".join([_OFFSET.pack(len(entries)), *entries, _OFFSET.pack(following)]))
    return offset


def _link(file: BinaryIO, at: int, directory: int) -> None:
    """Put a directory's offset at an earlier position of the file."""
    end = file.tell()
    file.seek(at)
    file.write(_OFFSET.pack(directory))
    file.seek(end)


def write_directories(file: BinaryIO, end: int, images: Sequence[Sequence[StoredTiles]], description: bytes) -> None:
    """Write the header, and from `end` on a directory for each plane of each image, and last the description.

    An image is a list of levels. The coarser levels of a plane become its sub-directories.
    """
    file.seek(0)
    file.write(_HEADER.pack(b"II", 43, _OFFSET.size, 0, 0))
    link_at = _HEADER.size - _OFFSET.size
    description_at = 0
    file.seek(round_up(end, _OFFSET.size))
    for levels in images:
        full, *coarser = map(_plane_fields, levels)
        for plane in range(math.prod(levels[0].shape[:-2])):
            below: list[int] = []
            for level in reversed(coarser):
                fields = level(plane) | {"NewSubfileType": _numbers(_LONG, _REDUCED_IMAGE)}
                below.insert(0, _append_directory(file, fields, below[0] if below else 0))
            fields = full(plane) | ({"SubIFDs": _numbers(_IFD8, below)} if below else {})
            if not description_at:
                fields["ImageDescription"] = _Field(_ASCII, len(description) + 1, _OFFSET.pack(0))
            directory = _append_directory(file, fields, 0)
            if not description_at:
                entries = sum(_TAGS[name] <= _TAGS["ImageDescription"] for name in fields)
                # The directory's count before its entries is as long as the offset at the end of an entry.
                description_at = directory + entries * _ENTRY.size
            _link(file, link_at, directory)
            link_at = file.tell() - _OFFSET.size
    _link(file, description_at, file.tell())
    file.write(description + b"\0")
