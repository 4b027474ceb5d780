"""Encodes and decodes the tiles of a file: a TIFF's tiles, or HDF5's chunks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from haloconv.base.extras import require
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, ceil_div, slab_shape

Filter = Literal["none", "differences", "float differences", "shuffle"]
"""How values are made more compressible: by TIFF's predictors for integers and for floats, or by HDF5's shuffle."""
_SLAB_BYTES = 2 << 20
"""Tiles are filtered so many bytes at a time."""


def codec_library() -> Any:
    """imagecodecs, whose libdeflate is twice as quick as zlib. Raises JobError if it is not installed."""
    return require("imagecodecs", "tiff", "Compressing a file")


def _row_differences(rows: Array) -> Array:
    """Each value but a row's first, less the one before it. Integers wrap round."""
    differences = np.empty(rows.shape, rows.dtype)
    differences[..., 0] = rows[..., 0]
    np.subtract(rows[..., 1:], rows[..., :-1], out=differences[..., 1:])
    return differences


def _by_significance(values: Array, run: int, highest_first: bool) -> Array:
    """The bytes of little-endian values. Within each `run` of values they are sorted by their significance."""
    parts = np.ascontiguousarray(values).view(np.uint8).reshape(-1, run, values.itemsize)
    ordered = (parts[..., ::-1] if highest_first else parts).swapaxes(1, 2)
    return np.ascontiguousarray(ordered).reshape(len(parts), -1)


def _by_value(content: Array, itemsize: int, highest_first: bool) -> Array:
    """The reverse of `_by_significance`."""
    parts = content.reshape(len(content), itemsize, -1).swapaxes(0, 1)
    return np.stack(parts[:: -1 if highest_first else 1], axis=-1)


class TileEncoding(NamedTuple):
    """How an array is cut into tiles, and how each becomes bytes. Values are little-endian, and in C order."""

    tile: Shape
    """The shape of a tile, along all axes of the array. Tiles at the array's faces are filled up."""
    compressor: str = "none"
    """Either "none", "zstd", or "gzip" for deflate with zlib's header."""
    level: int = 1
    filter: Filter = "none"

    def counts(self, shape: Shape) -> Shape:
        """The number of tiles along each axis of an array."""
        return tuple(map(ceil_div, shape, self.tile))

    def tiles_in(self, region: Region) -> Region:
        """The indices of the tiles of a region, which begins at a tile's corner."""
        return Region.of([(start // n, ceil_div(stop, n)) for (start, stop), n in zip(region.spans, self.tile)])

    def _split(self, values: Array, fill: float) -> Array:
        """A view or a copy of an array with twice its axes: first those that count the tiles, then a tile's own."""
        counts = self.counts(values.shape)
        whole = tuple(count * n for count, n in zip(counts, self.tile))
        if values.shape != whole:
            part, values = values, np.full(whole, fill, values.dtype)
            values[tuple(map(slice, part.shape))] = part
        paired = values.reshape([length for pair in zip(counts, self.tile) for length in pair])
        return paired.transpose(*range(0, paired.ndim, 2), *range(1, paired.ndim, 2))

    def _filtered(self, tiles: Array) -> Array:
        """The bytes that are to be compressed, tile after tile."""
        if self.filter == "differences":
            tiles = _row_differences(tiles)
        elif self.filter == "float differences":
            tiles = _row_differences(_by_significance(tiles, self.tile[-1], highest_first=True))
        elif self.filter == "shuffle":
            tiles = _by_significance(tiles, math.prod(self.tile), highest_first=False)
        return np.ascontiguousarray(tiles).reshape(-1).view(np.uint8)

    def _unfiltered(self, content: Array, dtype: DType) -> Array:
        if self.filter == "differences":
            return codec_library().delta_decode(content.view(dtype).reshape(self.tile))
        if self.filter == "float differences":
            rows = codec_library().delta_decode(content.reshape(-1, self.tile[-1] * dtype.itemsize))
            content = _by_value(rows, dtype.itemsize, highest_first=True)
        elif self.filter == "shuffle":
            content = _by_value(content.reshape(1, -1), dtype.itemsize, highest_first=False)
        return content.view(dtype).reshape(self.tile)

    def _compressor(self) -> Callable[[Array], bytes]:
        if self.compressor == "none":
            return bytes
        library = codec_library()
        compress = library.zstd_encode if self.compressor == "zstd" else library.deflate_encode
        return functools.partial(compress, level=self.level)

    def _decompressed(self, content: bytes | memoryview, size: int) -> Array:
        if self.compressor != "none":
            library = codec_library()
            decompress = library.zstd_decode if self.compressor == "zstd" else library.deflate_decode
            content = decompress(content, out=size)
        return np.frombuffer(content, np.uint8)

    def encode(self, values: Array, fill: float) -> list[bytes]:
        """The tiles of an array, in C order. `fill` fills up those at its faces.

        Many threads do this at once, and each call into a library costs them a turn at the GIL. So tiles are filtered
        a slab at a time.
        """
        dtype = values.dtype.newbyteorder("<")
        tile_bytes = math.prod(self.tile) * dtype.itemsize
        counts = slab_shape(self.counts(values.shape), max(1, _SLAB_BYTES // tile_bytes))
        compress = self._compressor()
        tiles: list[bytes] = []
        for slab in Region.whole(values.shape).split([count * n for count, n in zip(counts, self.tile)]):
            content = self._filtered(self._split(values[slab.slices()].astype(dtype, copy=False), fill))
            tiles += map(compress, content.reshape(-1, tile_bytes))
        return tiles

    def decode(self, tiles: Sequence[bytes | memoryview], shape: Shape, dtype: DType) -> Array:
        """The array that `encode` has made these tiles of."""
        values = np.empty(shape, dtype)
        size = math.prod(self.tile) * dtype.itemsize
        for region, content in zip(Region.whole(shape).split(self.tile), tiles, strict=True):
            part = values[region.slices()]
            tile = self._unfiltered(self._decompressed(content, size), dtype.newbyteorder("<"))
            part[...] = tile[tuple(map(slice, part.shape))]
        return values
