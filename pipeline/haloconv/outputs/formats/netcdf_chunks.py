"""Puts the chunks of a netCDF-4 file's variables into it, through h5py.

Uncompressed chunks lie one after another, so their offsets are known before the file is made::

    | dimensions, variables, index of chunks | chunks of each variable | coordinates and attributes |

Deflated chunks get their offsets from HDF5 at the end, once their sizes are known.
"""

from __future__ import annotations

import itertools
import math
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.base.extras import require
from haloconv.outputs.formats.cf_variables import variable_of
from haloconv.outputs.formats.file_format import FileContent
from haloconv.outputs.formats.sparse_file import SparseFile
from haloconv.outputs.image import OutputImage
from haloconv.outputs.tiling import TILE, file_chunks
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div, round_up, slab_shape

_PAGE_BYTES = 4096
_LEAST_CHUNK_BYTES = 4096
"""HDF5 packs much smaller chunks into any gap of the file."""
_DEFINITION_BYTES = 2048
"""An upper bound for the definition of the file, or of one variable, or of one dimension of a variable."""
_NODE_CHUNKS = 64
"""A node of HDF5's index of chunks has room for so many, and is at least half full."""
_CHUNKS_AT_ONCE = 4096
"""HDF5 takes a few kilobytes of memory for each chunk of one write."""


def hdf5_library() -> Any:
    return require("h5py", "netcdf", "Writing netCDF")


def _has_tiles(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-2] * shape[-1] > TILE * TILE


def uncompressed_chunks(shape: Shape) -> Shape:
    """The chunks of an uncompressed variable: tiles of one plane, or whole planes that keep the array in C order."""
    chunks = list(file_chunks(shape))
    if not _has_tiles(shape):
        # HDF5 fills up a chunk that reaches beyond the array, which is harmless only at the array's end.
        for axis in range(len(shape)):
            while math.prod(shape[:axis]) > 1 and shape[axis] % chunks[axis]:
                chunks[axis] -= 1
    return tuple(chunks)


def _chunk_counts(shape: Shape) -> Shape:
    return tuple(map(ceil_div, shape, uncompressed_chunks(shape)))


def _chunk_bytes(output: OutputImage) -> int:
    return math.prod(uncompressed_chunks(output.layout.shape)) * output.layout.dtype.itemsize


def _header_room(output: OutputImage) -> int:
    """An upper bound for the bytes of a variable's definition, and of its index of chunks."""
    ndim = len(output.layout.shape)
    # A node has a header, and for each chunk its address, its size and its position along each axis and in a value.
    node_bytes = 8 * (_NODE_CHUNKS + 2) * (ndim + 3)
    nodes = 1 + ceil_div(math.prod(_chunk_counts(output.layout.shape)), _NODE_CHUNKS // 2 - 1)
    return (1 + ndim) * _DEFINITION_BYTES + nodes * node_bytes


def planned_layouts(images: Sequence[OutputImage]) -> list[RawLayout]:
    """The layout of each variable of an uncompressed file. The list is empty if any has tiny chunks."""
    if min(map(_chunk_bytes, images)) < _LEAST_CHUNK_BYTES:
        return []
    layouts = []
    offset = round_up(_DEFINITION_BYTES + sum(map(_header_room, images)), _PAGE_BYTES)
    for output in images:
        shape = output.layout.shape
        tile = uncompressed_chunks(shape)[-2:] if _has_tiles(shape) else ()
        layouts.append(RawLayout(shape, output.layout.dtype.newbyteorder("<"), offset, tile))
        offset += math.prod(_chunk_counts(shape)) * _chunk_bytes(output)
    return layouts


def _variable(file: Any, output: OutputImage) -> Any:
    """A variable's data set, with its full length along any unlimited dimension."""
    variable = variable_of(output)
    # netCDF renames a variable that has the name of a dimension and is not its coordinate.
    renamed = f"_nc4_non_coord_{variable.name}"
    data_set = file[renamed if renamed in file else variable.name]
    data_set.resize(output.layout.shape)
    return data_set


def _allocate(data_set: Any) -> None:
    """Make HDF5 allocate every chunk, by writing its first value. Without filling or a cache, it writes no more."""
    counts = _chunk_counts(data_set.shape)
    for box in Region.whole(counts).split(slab_shape(counts, _CHUNKS_AT_ONCE)):
        firsts = tuple(slice(start * n, stop * n, n) for (start, stop), n in zip(box.spans, data_set.chunks))
        data_set[firsts] = np.zeros(box.shape, data_set.dtype)


def _lies_at(data_set: Any, offset: int, chunk_bytes: int) -> bool:
    """True if a data set's chunks follow each other in C order from this offset on."""
    expected = itertools.count(offset, chunk_bytes)
    # h5py goes on until the function returns something.
    return not data_set.id.chunk_iter(lambda chunk: chunk.byte_offset != next(expected) or None)


def _allocate_as_planned(path: str, images: Sequence[OutputImage], layouts: Sequence[RawLayout]) -> bool:
    """Allocate all chunks of a file that has only its definitions. False if HDF5 has put any elsewhere."""
    if not layouts or (room := layouts[0].offset - os.path.getsize(path)) <= 0:
        return False
    # HDF5 sets one block of this size aside for its index, so no node of that comes to lie between the chunks.
    with hdf5_library().File(path, "r+", meta_block_size=room, rdcc_nbytes=0) as file:
        for output, raw in zip(images, layouts):
            _allocate(data_set := _variable(file, output))
            if not _lies_at(data_set, raw.offset, _chunk_bytes(output)):
                return False
    return True


def add_uncompressed(path: str, content: FileContent) -> None:
    """Give the variables their values, or leave holes for those that are in place."""
    layouts = planned_layouts(content.images)
    if _allocate_as_planned(path, content.images, layouts):
        for output, raw in zip(content.images, layouts):
            content.write_values(path, output.levels[0], raw)
        return
    with hdf5_library().File(path, "r+") as file:
        for output in content.images:
            data_set = _variable(file, output)
            for region, values in content.pieces(output.levels[0]):
                data_set[region.slices()] = values


def _set_room_aside(data_set: Any, sizes: Array) -> Array:
    """Make HDF5 allocate chunks of these sizes, by writing zeros to them. Returns their offsets in the file."""
    chunks = data_set.chunks
    zeros = memoryview(bytes(int(sizes.max())))
    for index in np.ndindex(sizes.shape):
        data_set.id.write_direct_chunk(tuple(map(operator.mul, index, chunks)), zeros[: sizes[index]])
    offsets = np.zeros(sizes.shape, np.int64)

    def note(chunk: Any) -> None:
        index = tuple(map(operator.floordiv, chunk.chunk_offset, chunks))
        if chunk.size == sizes[index]:
            offsets[index] = chunk.byte_offset

    data_set.id.chunk_iter(note)
    if not offsets.all():
        raise ValueError("HDF5 doesn't list the chunks that it was given")
    return offsets


def add_deflated(path: str, content: FileContent) -> None:
    """Leave holes for the chunks that workers have encoded, and say where each belongs."""
    with SparseFile(path) as sparse, hdf5_library().File(sparse, "r+") as file:
        for output in content.images:
            level = output.levels[0]
            content.tiles.place(level, _set_room_aside(_variable(file, output), content.tiles.sizes(level)))
