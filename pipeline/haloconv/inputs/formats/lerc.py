"""Decodes the LERC strips and tiles of a TIFF file as libtiff does. The arguments are tifffile's objects.

LERC keeps a mask beside its values, which tifffile ignores. libtiff uses that mask for NaN, and for an alpha band that
is only 0 or 255. If interleaved bands have NaN in different places, libtiff stores one band after another.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from haloconv.base.extras import require
from haloconv.base.version import Correction
from haloconv_workers.core.layout import Array

_LERC = 34887
"""A value of the tag Compression."""
_OPAQUE = 255


def is_lerc(page: Any) -> bool:
    return bool(page.compression == _LERC and page.tiledepth == 1)


def _is_swapped(page: Any) -> bool:
    """Whether libtiff gave LERC the values with their bytes reversed, as it does in a big-endian file."""
    return bool(page.parent.byteorder == ">" and page.dtype.itemsize > 1)


def corrections(page: Any) -> tuple[Correction, ...]:
    is_affected = is_lerc(page) and (page.dtype.kind == "f" or _is_swapped(page))
    return (
        (Correction("0.3.0", "a TIFF with LERC was misread where it had NaN or was big-endian"),) if is_affected else ()
    )


def decode(content: memoryview, page: Any, width: int, samples: int) -> Array:
    """A strip or tile of a page, as rows, columns and samples."""
    values, valid = require("imagecodecs", "tiff", "A TIFF file with LERC").lerc_decode(content, masks=True)
    if valid is not None and valid.ndim == 3:
        values, valid = np.moveaxis(values, 0, -1), np.moveaxis(valid, 0, -1)
    values = np.atleast_3d(values)
    if values.dtype == np.uint8 and values.shape[1:] == (width, samples - 1):
        alpha = np.full(values.shape[:2], _OPAQUE, np.uint8)
        values = np.dstack([values, alpha])
    if valid is not None:
        values[~valid] = np.nan if values.dtype.kind == "f" else 0
    decoded: Array = values.reshape(-1, width, samples)
    return decoded.byteswap() if _is_swapped(page) else decoded
