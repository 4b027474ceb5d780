"""Decompresses the commonest TIFF strips straight into their place.

Each call of tifffile's decoder takes several turns at the GIL, which keeps most cores idle. All other strips, and any
that fail here, are left to tifffile.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from haloconv.base.extras import require
from haloconv_workers.core.layout import Array, DType

_DECOMPRESSORS = {5: "lzw_decode", 8: "deflate_decode", 32946: "deflate_decode", 50000: "zstd_decode"}
"""imagecodecs' functions, by TIFF's number for the compression."""
_NO_PREDICTOR = 1
_DIFFERENCES = 2


def _decode_into(decompress: Any, sum_rows: Any, dtype: DType, width: int, content: memoryview, out: Array) -> bool:
    if out.dtype != dtype or not out.flags.c_contiguous:
        return False
    try:
        if len(decompress(content, out=out.data.cast("B"))) != out.nbytes:
            return False
    except RuntimeError:
        return False
    if sum_rows:
        rows = out.reshape(-1, width)
        sum_rows(rows, out=rows)
    return True


@functools.cache
def _library() -> Any:
    return require("imagecodecs", "tiff", "A compressed TIFF file") if importlib.util.find_spec("imagecodecs") else None


def direct_decoder(page: Any) -> Callable[[memoryview, Array], bool] | None:
    """A `Segments.decode_into` for a page whose strips hold one plain number for each pixel. Otherwise None."""
    dtype = page.dtype
    has_differences = page.predictor == _DIFFERENCES and dtype.kind in "iu"
    is_plain = (
        not page.is_tiled
        and page.samplesperpixel == 1
        and page.fillorder == 1
        and dtype.kind in "iuf"
        and page.bitspersample == 8 * dtype.itemsize
        and dtype.newbyteorder(page.parent.byteorder).isnative
        and (page.predictor == _NO_PREDICTOR or has_differences)
    )
    if not is_plain or page.compression not in _DECOMPRESSORS or not (library := _library()):
        return None
    decompress = getattr(library, _DECOMPRESSORS[page.compression])
    sum_rows = library.delta_decode if has_differences else None
    return functools.partial(_decode_into, decompress, sum_rows, dtype, page.imagewidth)
