"""The table in which a tile-compressed FITS image says where its tiles lie. See section 10 of the FITS standard 4.0."""

from __future__ import annotations

import importlib.util
import math
import re
from typing import Any, NamedTuple

import numpy as np

from haloconv.base.extras import require
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape, ceil_div

TILES = "COMPRESSED_DATA"
UNQUANTISED_TILES = "GZIP_COMPRESSED_DATA"
"""The column for the tiles of floats that couldn't be quantised, such as constant ones."""

_BYTES_IN_HEAP = {"PB": "2>u4", "QB": "2>u8"}
_FORMS = {TILES: _BYTES_IN_HEAP, UNQUANTISED_TILES: _BYTES_IN_HEAP, "ZSCALE": {"D": ">f8"}, "ZZERO": {"D": ">f8"}}
"""The usual columns, with the dtype of each usual TFORM. A tile's entry is its size and its offset in the heap."""
_ALGORITHMS = {"RICE_1": "RICE_1", "RICE_ONE": "RICE_1", "GZIP_1": "GZIP_1", "GZIP_2": "GZIP_2"}
_DITHERS = {"NO_DITHER": 0, "SUBTRACTIVE_DITHER_1": 1, "SUBTRACTIVE_DITHER_2": 2}
_RICE_BLOCKS = (16, 32)
_RICE_BYTES = (1, 2, 4)


class TileTable(NamedTuple):
    """How an image's tiles are stored. The table has one row for each tile, in C order."""

    tile: Shape
    row: DType
    start: int
    heap: int
    """The positions in the file of the table's first row, and of the tiles' bytes."""
    algorithm: str
    rice_block: int
    rice_bytes: int
    dither: int
    """The number of the method of subtractive dithering, or 0 for none."""
    seed: int
    blank: int | None
    """The stored value that stands for NaN in an image of floats."""

    @property
    def is_quantised(self) -> bool:
        return "ZSCALE" in (self.row.names or ())


def _row_dtype(header: Any) -> DType | None:
    """A row of the table, or None if it has an unusual column."""
    columns = {}
    for number in range(1, header["TFIELDS"] + 1):
        name = header.get(f"TTYPE{number}")
        form = re.fullmatch(r"1?([A-Z]+)(\(\d*\))?", str(header.get(f"TFORM{number}")))
        if not form or form[1] not in _FORMS.get(name, ()) or f"TSCAL{number}" in header or f"TZERO{number}" in header:
            return None
        columns[name] = _FORMS[name][form[1]]
    row = np.dtype(list(columns.items()))
    is_complete = TILES in columns and ("ZSCALE" in columns) == ("ZZERO" in columns)
    return row if is_complete and row.itemsize == header["NAXIS1"] else None


def _parameters(header: Any) -> dict[str, Any]:
    numbers = [key.removeprefix("ZNAME") for key in header if key.startswith("ZNAME")]
    return {str(header[f"ZNAME{number}"]).upper(): header.get(f"ZVAL{number}") for number in numbers}


def _is_usual(table: TileTable, bitpix: int) -> bool:
    numbers = table.heap, table.rice_block, table.rice_bytes, table.seed, table.blank or 0
    if not all(isinstance(number, int) for number in numbers) or table.heap < table.start:
        return False
    if table.is_quantised and (bitpix > 0 or table.dither < 0 or (table.dither and table.seed < 1)):
        return False
    holds_integers = table.is_quantised or 0 < bitpix <= 8 * table.rice_bytes
    is_usual_rice = holds_integers and table.rice_block in _RICE_BLOCKS and table.rice_bytes in _RICE_BYTES
    return is_usual_rice or table.algorithm != "RICE_1"


def find_tile_table(path: str, header_offset: int, shape: Shape, tile: Shape) -> TileTable | None:
    """The table of the image with this checked header, or None if only astropy can read the image."""
    with open(path, "rb") as file:
        is_plain_file = file.read(6) == b"SIMPLE"
        if not is_plain_file or not importlib.util.find_spec("imagecodecs"):
            return None
        file.seek(header_offset)
        header = require("astropy.io.fits", "fits", "A FITS file").Header.fromfile(file)
        start = file.tell()
    row = _row_dtype(header)
    count = math.prod(map(ceil_div, shape, tile))
    heap = header.get("THEAP", header["NAXIS1"] * count)
    if row is None or header["NAXIS2"] != count or header["ZCMPTYPE"] not in _ALGORITHMS or not isinstance(heap, int):
        return None
    parameters = _parameters(header)
    table = TileTable(
        tile,
        row,
        start,
        start + heap,
        _ALGORITHMS[header["ZCMPTYPE"]],
        parameters.get("BLOCKSIZE", 32),
        parameters.get("BYTEPIX", 4),
        _DITHERS.get(header.get("ZQUANTIZ", "NO_DITHER"), -1),
        header.get("ZDITHER0", 0),
        header.get("ZBLANK", header.get("BLANK")),
    )
    return table if _is_usual(table, header["ZBITPIX"]) else None
