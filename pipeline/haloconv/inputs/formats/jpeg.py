"""Decodes the JPEG strips and tiles of a TIFF file that tifffile gets wrong. The arguments are tifffile's objects.

libtiff stores bands as they are, unless a page's colours are YCbCr. tifffile would convert any three bands but RGB as
if they were YCbCr, and would decode each separate plane of an RGB page as if it had three colours.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from haloconv.base.extras import require
from haloconv.base.version import Correction
from haloconv_workers.core.layout import Array

_JPEG = 7
"""A value of the tag Compression."""
_SEPARATE_PLANES = 2
"""A value of the tag PlanarConfiguration."""
_RGB_AND_YCBCR = (2, 6)
"""Values of the tag PhotometricInterpretation."""


def _has_three_plain_bands(page: Any) -> bool:
    """True for three interleaved bands that aren't RGB. With a JFIF marker, as tifffile writes, they are YCbCr."""
    has_three = page.compression == _JPEG and page.shaped[-1] == 3
    return bool(has_three and page.photometric not in _RGB_AND_YCBCR and not page.is_jfif)


def needs_own_decoder(page: Any) -> bool:
    return bool(page.compression == _JPEG and page.planarconfig == _SEPARATE_PLANES) or _has_three_plain_bands(page)


def corrections(page: Any) -> tuple[Correction, ...]:
    is_affected = _has_three_plain_bands(page)
    return (Correction("0.3.0", "three bands of a TIFF with JPEG were taken for YCbCr"),) if is_affected else ()


def decode(content: memoryview, tables: bytes | None, samples: int) -> Array:
    """A strip or tile of a page, as rows, columns and samples."""
    # libjpeg converts nothing if the stored and the wanted colours are the same.
    colours = "RGB" if samples == 3 else None
    library = require("imagecodecs", "tiff", "A TIFF file with JPEG")
    return np.atleast_3d(library.jpeg_decode(content, tables=tables, colorspace=colours, outcolorspace=colours))
