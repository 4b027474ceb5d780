"""Decodes the tiles of a FITS image on any thread, with no lock. See section 10 of the FITS standard 4.0.

astropy's decoders are not public, so imagecodecs undoes Rice and gzip. Each read fetches its own rows of the table, and
so a reader's memory doesn't grow with the file. Tiles are mostly single rows, so all the rest is done for many at once.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.files.array import Filler, FillingArray
from haloconv.array_io.files.segments import read_bytes, read_segments
from haloconv.base.extras import require
from haloconv.inputs.formats.fits_tile_table import TILES, UNQUANTISED_TILES, TileTable
from haloconv_workers.core.boxes import equal_boxes
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, ceil_div

_RANDOM_NUMBERS = 10_000
_FIRST_RANDOM_NUMBERS = 500
"""A tile's dither starts at one of these."""
_EXACT_ZERO = -2147483646
"""The stored value for 0.0 under the second method of dithering."""
_RICE_GUARD = b"\xff" * 256
"""The Rice decoder looks for a tile's end only after each block. In a damaged tile it runs into these bytes."""
_INTEGERS = {1: "u1", 2: ">i2", 4: ">i4", 8: ">i8"}


def _codecs() -> Any:
    return require("imagecodecs", "fits", "A tile-compressed FITS file")


@functools.cache
def _random_numbers() -> tuple[memoryview, list[int]]:
    """The standard's random numbers in float32, and for each of them the position of the number that it points to."""
    modulus = 2**31 - 1
    seeds = itertools.accumulate(itertools.repeat(16807, _RANDOM_NUMBERS), lambda seed, factor: seed * factor % modulus)
    numbers = (np.array(list(seeds)) / modulus).astype(np.float32)
    return numbers.data, (numbers * _FIRST_RANDOM_NUMBERS).astype(int).tolist()


def _dither(first_seeds: Array, size: int) -> Array:
    """The random numbers that were added to some tiles, as one row for each tile."""
    numbers, starts = _random_numbers()
    runs = []
    for seed in first_seeds.tolist():
        missing = size
        while missing:
            start = starts[seed % _RANDOM_NUMBERS]
            runs.append(numbers[start : start + missing])
            missing -= len(runs[-1])
            seed += 1
    return np.frombuffer(b"".join(runs), np.float32).reshape(-1, size)


def _gunzipped(contents: Iterator[memoryview], size: int, is_shuffled: bool, has_floats: bool) -> Array:
    """Tiles of `size` values, as one row for each. Only a tile's length says how wide its values are."""
    decode = _codecs().gzip_decode
    room = np.empty(size * max(_INTEGERS), np.uint8).data
    tiles = [bytes(decode(content, out=room)) for content in contents]
    width = len(tiles[0]) // size
    if width not in ((4, 8) if has_floats else _INTEGERS) or any(len(tile) != width * size for tile in tiles):
        raise ValueError(f"a tile doesn't hold {size} values")
    stored = np.frombuffer(b"".join(tiles), np.uint8)
    if is_shuffled:
        stored = np.stack(list(stored.reshape(-1, width, size).swapaxes(0, 1)), axis=-1)
    return stored.view(f">f{width}" if has_floats else _INTEGERS[width]).reshape(-1, size)


@dataclass(frozen=True)
class TiledFits(FillingArray):
    """A tile-compressed image in one of the usual forms. Its member is the number of its HDU."""

    table: TileTable

    def _contents(self, descriptor: int, entries: Array) -> Iterator[memoryview]:
        sizes, offsets = entries.T.tolist()
        return read_segments(descriptor, [self.table.heap + offset for offset in offsets], sizes)

    def _stored(self, descriptor: int, rows: Array, size: int) -> Array:
        """The numbers in these tiles, as one row for each."""
        table = self.table
        contents = self._contents(descriptor, rows[TILES])
        if table.algorithm != "RICE_1":
            has_floats = self.dtype.kind == "f" and not table.is_quantised
            return _gunzipped(contents, size, table.algorithm == "GZIP_2", has_floats)
        decode = _codecs().rcomp_decode
        stored = np.empty((len(rows), size), f"i{table.rice_bytes}")
        for content, tile in zip(contents, stored):
            decode(memoryview(bytes(content) + _RICE_GUARD)[: len(content)], nblock=table.rice_block, out=tile)
        return stored

    def _floats(self, stored: Array, rows: Array, numbers: Array) -> Array:
        """The values that the stored numbers of some tiles stand for."""
        table = self.table
        values = stored.astype(np.float64)
        if table.is_quantised:
            if table.dither:
                values -= _dither(numbers + (table.seed - 1) % _RANDOM_NUMBERS, stored.shape[1])
                values += 0.5
            values *= rows["ZSCALE"][:, None]
            values += rows["ZZERO"][:, None]
            if table.dither == 2:
                np.copyto(values, 0, where=stored == _EXACT_ZERO)
        if table.blank is not None:
            np.copyto(values, np.nan, where=stored == table.blank)
        return values

    def _tiles(self, descriptor: int, numbers: Array, size: int) -> Array:
        """The values of the tiles with these rising numbers, as one row for each. Each tile has `size` values."""
        table = self.table
        first, count = int(numbers[0]), int(numbers[-1] - numbers[0]) + 1
        content = read_bytes(descriptor, table.start + first * table.row.itemsize, count * table.row.itemsize)
        rows = np.frombuffer(content, table.row)[numbers - first]
        values = np.empty((len(numbers), size), self.dtype)
        has_floats = self.dtype.kind == "f"
        is_usual = rows[TILES][:, 0] > 0
        if is_usual.any():
            stored = self._stored(descriptor, rows[is_usual], size)
            values[is_usual] = self._floats(stored, rows[is_usual], numbers[is_usual]) if has_floats else stored
        if not is_usual.all():
            if UNQUANTISED_TILES not in (table.row.names or ()):
                raise ValueError("a tile is empty")
            contents = self._contents(descriptor, rows[UNQUANTISED_TILES][~is_usual])
            values[~is_usual] = _gunzipped(contents, size, False, has_floats)
        return values

    def _fill(self, descriptor: int, region: Region, out: Array) -> None:
        tile = self.table.tile
        indices = [range(start // n, ceil_div(stop, n)) for (start, stop), n in zip(region.spans, tile)]
        numbers = np.ravel_multi_index(np.ix_(*indices), tuple(map(ceil_div, self.shape, tile)))
        cover = Region.of([(own.start * n, min(end, own.stop * n)) for own, n, end in zip(indices, tile, self.shape)])
        values = out if cover == region else np.empty(cover.shape, self.dtype)
        # The tiles at the far faces are cut short.
        for filled, taken, box in equal_boxes(cover.shape, tile):
            counts = numbers[taken].shape
            tiles = self._tiles(descriptor, numbers[taken].ravel(), math.prod(box)).reshape(*counts, *box)
            interleaved = [axis + side for axis in range(len(box)) for side in (0, len(box))]
            values[filled] = tiles.transpose(interleaved).reshape(values[filled].shape)
        if values is not out:
            out[...] = values[region.slices(cover)]

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        return functools.partial(self._fill, self.descriptor(files))
