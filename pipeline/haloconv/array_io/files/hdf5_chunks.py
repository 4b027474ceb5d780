"""Reads an HDF5 data set. h5py holds one lock while it decodes, so chunks with the usual filters are decoded here."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.files.array import FileArray, Filler, FillingArray, unchunked_shape
from haloconv.array_io.files.hdf5_file import load_filters, open_hdf5
from haloconv.array_io.files.segments import SegmentedArray, Segments, gathered
from haloconv.array_io.zarr import codecs
from haloconv.base.extras import require
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape, ceil_div

_MOST_CHUNKS = 1 << 21
"""A data set with more chunks is left to h5py, since the table of their positions would take too much memory."""
_SHUFFLE = 2
"""HDF5's number for the filter that sorts the bytes of a chunk's values by their significance."""

_Decompress = Callable[[memoryview, Array], None]


def _decompress_lz4(content: memoryview, out: Array) -> None:
    """HDF5's LZ4 filter stores the chunk's size, the size of its blocks, and then each block after its own size."""
    import numcodecs

    total, block_bytes = struct.unpack_from(">QI", content)
    if total != out.nbytes or not block_bytes:
        raise ValueError(f"a chunk holds {total} bytes, not {out.nbytes}")
    position = 12
    for start in range(0, total, block_bytes):
        block = out[start : start + block_bytes]
        (size,) = struct.unpack_from(">I", content, position)
        stored = content[position + 4 :][:size]
        position += 4 + size
        if size == block.nbytes:
            block[:] = stored
        else:
            numcodecs.LZ4().decode(struct.pack("<I", block.nbytes) + stored, block)


def _as_in_zarr(name: str) -> _Decompress:
    return lambda content, out: codecs.decode(content, codecs.Compression(name), out)


def _inflate(content: memoryview, out: Array) -> None:
    """libdeflate is over twice as quick as zlib, and writes straight into `out`."""
    size = len(require("imagecodecs", "hdf5", "An HDF5 file with gzip").deflate_decode(content, out=out.data))
    if size != out.nbytes:
        raise ValueError(f"a chunk holds {size} bytes, not {out.nbytes}")


_COMPRESSORS = {
    1: _inflate if importlib.util.find_spec("imagecodecs") else _as_in_zarr("zlib"),
    32001: _as_in_zarr("blosc-lz4"),
    32004: _decompress_lz4,
    32015: _as_in_zarr("zstd"),
}
"""By HDF5's number for the filter. A Blosc container names its own compressor."""


def _decode(
    filters: Sequence[int], skipped: Array, shape: Shape, dtype: DType, content: memoryview, number: int
) -> Array:
    """`skipped` has, for each chunk, a bit for each filter that was not applied to it."""
    applied = [own for position, own in enumerate(filters) if not skipped[number] >> position & 1]
    data = np.frombuffer(content, np.uint8)
    if applied and applied[-1] != _SHUFFLE:
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        _COMPRESSORS[applied[-1]](content, data)
    if _SHUFFLE in applied:
        data = np.stack(np.split(data, dtype.itemsize), axis=1)
    return data.view(dtype).reshape(shape)


def _usual_filters(dataset: Any) -> list[int] | None:
    """A data set's filters if they are a known compressor, perhaps after a shuffle, or none at all."""
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(position)[0] for position in range(settings.get_nfilters())]
    return filters if not filters or (filters[-1] in _COMPRESSORS and filters[:-1] in ([], [_SHUFFLE])) else None


def _has_plain_numbers(dataset: Any) -> bool:
    """Tell whether NumPy reads the stored bytes as HDF5 does. HDF5 also has numbers with spare bits and odd floats."""
    usual_type = require("h5py", "hdf5", "An HDF5 file").h5t.py_create
    return dataset.dtype.kind in "iuf" and bool(dataset.id.get_type().equal(usual_type(dataset.dtype)))


def _lists_chunks_rightly(dataset: Any) -> bool:
    """Tell whether HDF5's list of a data set's chunks can be trusted.

    Releases differ in whether a position counts the user block. HDF5 2.0 also gives wrong indices for a data set that
    can grow along just one axis, unless that is the first.
    """
    is_unlimited = [most is None for most in dataset.maxshape]
    has_wrong_indices = sum(is_unlimited) == 1 and not is_unlimited[0]
    return hasattr(dataset.id, "chunk_iter") and not dataset.file.userblock_size and not has_wrong_indices


def locate_chunks(dataset: Any) -> Segments | None:
    """Where a data set's chunks lie, or None if only h5py can read them."""
    if not dataset.chunks or not _lists_chunks_rightly(dataset):
        return None
    shape = dataset.chunks
    counts = tuple(map(ceil_div, dataset.shape, shape))
    filters = _usual_filters(dataset)
    if filters is None or math.prod(counts) > _MOST_CHUNKS or not _has_plain_numbers(dataset):
        return None
    offsets, sizes, skipped = (np.zeros(counts, dtype) for dtype in (np.uint64, np.uint32, np.uint8))

    def note(chunk: Any) -> None:
        index = tuple(start // length for start, length in zip(chunk.chunk_offset, shape))
        offsets[index], sizes[index], skipped[index] = chunk.byte_offset, chunk.size, chunk.filter_mask & 0xFF

    dataset.id.chunk_iter(note)
    # A writer may leave the chunks at the edges unfiltered without marking them, and only HDF5 can tell.
    if filters and (sizes[skipped == 0] == math.prod(shape) * dataset.dtype.itemsize).any():
        return None
    decode = functools.partial(_decode, filters, skipped.ravel(), shape, dataset.dtype)
    return Segments(shape, counts, offsets.ravel().data, sizes.ravel().data, decode, dataset.fillvalue)


def chunks_of(dataset: Any, shape: Shape) -> Shape:
    """The chunks in which this much of a data set is read."""
    itemsize = dataset.dtype.itemsize
    return gathered(dataset.chunks, shape, itemsize) if dataset.chunks else unchunked_shape(shape, itemsize)


@dataclass(frozen=True)
class Hdf5Array(FillingArray):
    """A data set, or the corner of one. Its member is its key."""

    @property
    def key(self) -> str:
        return str(self.member)

    def located(self) -> FileArray:
        with open_hdf5(self.name) as file:
            segments = locate_chunks(file[self.key])
        return SegmentedArray.of(self, segments) if segments else self

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        dataset = files.enter_context(open_hdf5(self.name))[self.key]
        load_filters(dataset)
        return lambda region, out: np.copyto(out, dataset[region.slices()], "unsafe")
