"""Reads Zarr arrays: with tensorstore where it can, and otherwise chunk by chunk."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from haloconv.array_io.array import IoResources, Reader, chunk_reader
from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.array import Chunks, ZarrArray, in_memory
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

_SLACK_BYTES = 1 << 16


def _decode_rare(array: ZarrArray, content: bytes) -> Array:
    """Let zarr-python decode one chunk, as the only chunk of an array in memory."""
    names = [name.removeprefix("numcodecs.") for name, _ in array.codec_list()]
    if names[-1:] == ["blosc"]:
        content = codecs.whole_blosc(content)
    outermost = names[-2] if names[-1:] == ["crc32c"] and len(names) > 1 else names[-1] if names else ""
    body = memoryview(content)[:-4] if names[-1:] == ["crc32c"] else content
    # A filter may store a value in more bytes than it has, though never in over 16.
    codecs.check_expansion(outermost, body, 16 * math.prod(array.chunks) + _SLACK_BYTES)
    metadata: dict[str, Any] = {**array.metadata, "shape": array.chunks}
    if array.zarr_format == 3:
        metadata["chunk_grid"] = {"name": "regular", "configuration": {"chunk_shape": array.chunks}}
        metadata["codecs"] = array.chunk_codecs
    key = array.object_key((0,) * len(array.shape))[len(array.key) :].lstrip("/")
    return in_memory(metadata, {key: content})[...]


def careful_reader(array: ZarrArray, io: IoResources) -> Reader:
    """Works on any store and encoding, and names a chunk that it can't decode."""
    chunks = Chunks(array)
    common = array.common

    def load(index: Shape) -> Array | None:
        with chunks.blaming(index):
            content = chunks.fetch(index)
            if content is None or common is None:
                return None if content is None else _decode_rare(array, content)
            codecs.decode(content, common, values := np.empty(array.chunks, array.dtype))
            return values

    return chunk_reader(array, io, io.pool_for(array.store), load)


def _check_blosc_headers(array: ZarrArray, region: Region) -> None:
    """tensorstore allocates whatever a Blosc header says. Raises JobError."""
    if array.common and array.common.is_blosc and not array.sharding:
        for key in array.keys_in(region):
            codecs.check_expansion("blosc", array.store.read(key, 0, 8) or b"", array.chunk_bytes)


def zarr_reader(array: ZarrArray, io: IoResources) -> Reader:
    if array.store.local_path():
        import tensorstore as ts

        from haloconv.array_io.zarr import tensor

        with contextlib.suppress(ValueError):
            fast = tensor.open_array(array, io, tensor.key_values(array, io), cached=True)
            careful = careful_reader(array, io)

            def read(region: Region, out: Array) -> None:
                for part in tensor.batches(region, array.chunks, array.dtype.itemsize, io.batch_bytes):
                    view = out[part.slices(region)]
                    try:
                        _check_blosc_headers(array, part)
                        ts.array(view, copy=False, write=True).write(fast[part.slices()].translate_to[0]).result()
                    except (OSError, ValueError):
                        careful(part, view)

            return read
    return careful_reader(array, io)
