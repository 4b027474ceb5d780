"""Lays out the arrays of a hidden store, so that a file can be written from them from front to back.

A chunk is a few tiles of one plane, or a few whole planes. A shard reaches along all spatial axes, so blocks do too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from haloconv.array_io.array import StoredArray
from haloconv.array_io.zarr import codecs
from haloconv.axes.axis import Axes
from haloconv.outputs.layout import StorageLayout, grown_chunks, limited_span
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Region, Shape, ceil_div, round_up, slab_shape

TILE = 256
"""The side of a TIFF's tiles."""
_PIECE_BYTES = 4 << 20
"""The size of the pieces in which an array is handed to the writer of its file."""
_BAND_BYTES = 32 << 20


def file_chunks(shape: Shape) -> Shape:
    """The shape of a few tiles of one plane, or of a few whole planes."""
    if len(shape) < 2 or shape[-2] * shape[-1] <= TILE * TILE:
        return slab_shape(shape, TILE * TILE)
    *outer, rows, columns = shape
    height = TILE * max(1, TILE // columns)
    width = TILE * max(1, TILE // rows)
    return *(1,) * len(outer), min(rows, height), min(columns, width)


def hidden_layout(shape: Shape, axes: Axes, dtype: DType, fill: float | None, coarseness: Shape = ()) -> StorageLayout:
    """The layout of an array from which a file is written. `limited_span` explains `coarseness`."""
    chunks = limited_span(file_chunks(shape), coarseness)
    grown = limited_span(grown_chunks(chunks, shape, axes, dtype.itemsize), coarseness)
    shards = tuple(map(round_up, grown, chunks))
    compression = codecs.UNCOMPRESSED._replace(checksum=True)
    return StorageLayout(shape, dtype, chunks, None if shards == chunks else shards, compression, 3, fill, "/")


def _piece_shape(layout: StorageLayout) -> Shape:
    chunks = file_chunks(layout.shape)
    counts = tuple(map(ceil_div, layout.shape, chunks))
    slab = slab_shape(counts, _PIECE_BYTES // (math.prod(chunks) * layout.dtype.itemsize))
    return tuple(count * length for count, length in zip(slab, chunks))


def pieces_of(layout: StorageLayout) -> Iterator[Region]:
    """The pieces of an array, in the order of a TIFF's tiles. A piece with whole rows is contiguous in the array."""
    return pieces_in(Region.whole(layout.shape), layout)


def pieces_in(box: Region, layout: StorageLayout) -> Iterator[Region]:
    """The parts of an array's pieces that lie in a box."""
    return box.split(_piece_shape(layout))


def bands_of(array: StoredArray) -> Iterator[Region]:
    """An array in boxes of whole objects, with long rows. Reading those fetches each object from a bucket once."""
    counts = tuple(map(ceil_div, array.shape, array.objects))
    slab = slab_shape(counts, _BAND_BYTES // (math.prod(array.objects) * array.dtype.itemsize))
    return Region.whole(array.shape).split([count * length for count, length in zip(slab, array.objects)])
