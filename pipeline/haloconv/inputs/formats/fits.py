"""FITS images: plain, tile-compressed or gzipped."""

from __future__ import annotations

import contextlib
import io
import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.file_array import FileArray, unchunked_shape
from haloconv.base.extras import require
from haloconv.base.units import format_shape
from haloconv.inputs import beams, fits_axes
from haloconv.inputs.description import Card, Description, FitsHeader
from haloconv.inputs.formats.fits_headers import checked_headers
from haloconv.inputs.formats.plain_or_gzipped import raw_values
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region
from haloconv_workers.steps.unpack import Unpack, storable

_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
_LAYOUT = (
    "SIMPLE",
    "XTENSION",
    "BITPIX",
    "NAXIS",
    "EXTEND",
    "PCOUNT",
    "GCOUNT",
    "BSCALE",
    "BZERO",
    "BLANK",
    "CHECKSUM",
    "DATASUM",
    "COMMENT",
    "HISTORY",
)


def _open(file: str | io.RawIOBase) -> Any:
    return require("astropy.io.fits", "fits", "A FITS file").open(file, memmap=False, do_not_scale_image_data=True)


@dataclass(frozen=True)
class CompressedFits(FileArray):
    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        hdu = files.enter_context(_open(self.name))[self.member]
        lock = threading.Lock()

        def read(region: Region) -> Array:
            with lock:
                return hdu.section[region.slices()]

        return read


def _cards(header: Any) -> dict[str, Any]:
    cards = {}
    for key in header:
        with contextlib.suppress(Exception):  # astropy refuses cards that break the standard
            value = header[key]
            if key and not key.startswith(_LAYOUT) and (isinstance(value, str | int) or math.isfinite(value)):
                cards[key] = value
    return cards


def _header(hdus: Any, path: str, index: int) -> FitsHeader:
    cards = []
    for card in hdus[index].header.cards:
        with contextlib.suppress(Exception):  # astropy refuses cards that break the standard
            if card.keyword in ("COMMENT", "HISTORY") or not card.keyword.startswith(_LAYOUT):
                value = card.value if isinstance(card.value, str | int | float | complex) else None
                cards.append(Card(card.keyword, value, card.comment))
    return FitsHeader(tuple(cards), path, index, beams.TABLE in hdus)


def _choose(spec: Input, hdus: Any) -> int:
    """By number, by name, or by name and version as in "SCI,2"."""
    images = {str(i): hdu for i, hdu in enumerate(hdus) if hdu.is_image and hdu.shape}
    asked = str(spec.hdu).upper().replace(" ", "")
    named = [i for i, hdu in images.items() if asked in _names(hdu)]
    candidates = {i: f"{hdu.name} {format_shape(hdu.shape)}".strip() for i, hdu in images.items()}
    if len(named) > 1 and spec.hdu is not None and asked not in images:
        choices = "".join(f"\n  hdu: {i}  ({candidates[i]}, version {images[i].ver})" for i in named)
        raise ValueError(f'{spec.path} has {len(named)} HDUs named "{spec.hdu}". Choose one by its number:{choices}')
    return int(choose(spec.path, "hdu", candidates, named[0] if len(named) == 1 else spec.hdu))


def _names(hdu: Any) -> tuple[str, str]:
    name = hdu.name.upper().replace(" ", "")
    return name, f"{name},{hdu.ver}"


def _array(path: str, index: int, hdu: Any) -> FileArray:
    shape = tuple(hdu.shape)
    dtype = np.dtype(_DTYPES[hdu.header["BITPIX"]])
    if not hasattr(hdu, "tile_shape"):
        return raw_values(path, "FITS", shape, dtype, hdu.fileinfo()["datLoc"], index)
    chunks = tuple(map(max, unchunked_shape(shape, dtype.itemsize), map(int, hdu.tile_shape)))
    return CompressedFits(path, shape, dtype.newbyteorder("="), chunks, 0, index, "FITS, compressed")


def _unpack(header: Any, dtype: DType) -> Unpack:
    blank = header.get("BLANK")
    has_blank = dtype.kind != "f" and isinstance(blank, int) and storable(blank, dtype) is not None
    return Unpack((blank,) if has_blank else (), float(header.get("BSCALE", 1)), float(header.get("BZERO", 0)))


def _mask_notes(path: str, hdus: Any, index: int) -> tuple[str, ...]:
    """astropy's CCDData saves its mask as an extension."""
    image = hdus[index]
    masks = (
        hdu for hdu in hdus if hdu.name == "MASK" and hdu is not image and getattr(hdu, "shape", ()) == image.shape
    )
    note = (
        f"{path} has an extension MASK, which is not applied. To make holes of it, give it in extra_inputs as mask, "
        'and begin with the step compute: "where(mask != 0, nan, x)".'
    )
    return (note,) if next(masks, None) is not None else ()


def _open_dataset(spec: Input) -> Dataset:
    with warnings.catch_warnings(action="ignore"), _open(checked_headers(spec.path)) as hdus:
        index = _choose(spec, hdus)
        header = hdus[index].header
        array = _array(spec.path, index, hdus[index])
        values = _cards(header)
        axes = fits_axes.understood_axes(fits_axes.plain_axes(values, len(array.shape)), values)
        description = Description(fits=_header(hdus, spec.path, index))
        image = Image(
            array, axes, {"fits_header": values}, unpack=_unpack(header, array.dtype), description=description
        )
        notes = _mask_notes(spec.path, hdus, index)
    return Dataset("FITS", (image,), spec.path, notes=notes, chosen_by=("hdu",))


def _recognises(path: str, head: bytes) -> bool:
    is_gzipped = head.startswith(b"\x1f\x8b") and path.lower().endswith((".fits.gz", ".fit.gz", ".fts.gz"))
    return is_gzipped or head.startswith(b"SIMPLE  =")


FITS = InputFormat("FITS", _recognises, _open_dataset)
