"""FITS images: plain, tile-compressed, or compressed by gzip or bzip2."""

from __future__ import annotations

import contextlib
import io
import math
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.files.array import FileArray, unchunked_shape
from haloconv.array_io.files.bzipped import BZIP2_MAGIC
from haloconv.array_io.files.segments import gathered
from haloconv.base.amounts import format_shape
from haloconv.base.extras import require
from haloconv.base.version import Correction
from haloconv.inputs.conventions import beams, fits_axes
from haloconv.inputs.conventions.fits_extensions import EXTENSIONS, PROVENANCE_PREFIX, list_extensions
from haloconv.inputs.formats.fits_headers import checked_headers
from haloconv.inputs.formats.fits_tile_table import find_tile_table
from haloconv.inputs.formats.fits_tiles import TiledFits
from haloconv.inputs.formats.plain_or_gzipped import raw_values
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.model.description import Card, Description, FitsHeader
from haloconv.inputs.model.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv.stores.inflating import GZIP_MAGIC
from haloconv_workers.core.errors import JobError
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
_SUFFIXES = (".fits", ".fit", ".fts")
_WRAPPERS = {".gz": GZIP_MAGIC, ".bz2": BZIP2_MAGIC}
_MASK_IGNORED = Correction("0.3.0", "the pixels that a MASK extension marks were taken for values")


def _open(file: str | io.RawIOBase) -> Any:
    return require("astropy.io.fits", "fits", "A FITS file").open(file, memmap=False, do_not_scale_image_data=True)


@dataclass(frozen=True)
class CompressedFits(FileArray):
    """A tile-compressed image in an unusual form. astropy holds all its tiles in memory, and decodes one at a time."""

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        hdu = files.enter_context(_open(self.name))[self.member]
        lock = threading.Lock()

        def read(region: Region) -> Array:
            with lock:
                return hdu.section[region.slices()]

        return read


@dataclass(frozen=True)
class MaskedFits(FileArray):
    """An image's stored values as floats, with NaN where its mask is not 0."""

    values: FileArray
    mask: FileArray

    @classmethod
    def of(cls, values: FileArray, mask: FileArray) -> MaskedFits:
        dtype = np.result_type(values.dtype, np.float32)
        # However the two are stored, each can be read in stretches.
        chunks = unchunked_shape(values.shape, dtype.itemsize)
        kind = f"{values.description}, masked"
        return cls(
            values.name, values.shape, dtype, chunks, math.nan, values.member, kind, values, mask, reading="masked"
        )

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        values, mask = self.values.opened(files), self.mask.opened(files)
        return lambda region: np.where(mask(region), self.dtype.type(math.nan), values(region))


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


def _mask_number(hdus: Any) -> int | None:
    """The HDU that marks the primary image's bad pixels, as astropy's CCDData saves it.

    A MASK of wider integers holds flags, and only its user knows which of those are bad.
    """
    for number, hdu in enumerate(hdus):
        if number and hdu.name == "MASK" and hdu.is_image and hdu.shape and hdu.shape == hdus[0].shape:
            return number if hdu.header["BITPIX"] == 8 and not hdu.header.get("BZERO") else None
    return None


def _is_result(hdu: Any) -> bool:
    """Whether an HDU is the result of a job. The extensions that follow it are then those of that job's input."""
    return bool(hdu.is_image and hdu.shape) and any(
        str(line).startswith(PROVENANCE_PREFIX) for line in hdu.header.get("HISTORY", ())
    )


def _choose(spec: Input, hdus: Any) -> int:
    """The number of the image that is asked for: by number, by name, or by name and version as in "SCI,2"."""
    if spec.hdu is None and (_is_result(hdus[0]) or _mask_number(hdus)):
        return 0
    images = {str(i): hdu for i, hdu in enumerate(hdus) if hdu.is_image and hdu.shape}
    asked = str(spec.hdu).upper().replace(" ", "")
    named = [i for i, hdu in images.items() if asked in _names(hdu)]
    candidates = {i: f"{hdu.name} {format_shape(hdu.shape)}".strip() for i, hdu in images.items()}
    if len(named) > 1 and spec.hdu is not None and asked not in images:
        choices = "".join(f"\n  hdu: {i}  ({candidates[i]}, version {images[i].ver})" for i in named)
        raise JobError(f'{spec.path} has {len(named)} HDUs named "{spec.hdu}".', f"Choose one by its number:{choices}")
    return int(choose(spec.path, "hdu", candidates, named[0] if len(named) == 1 else spec.hdu))


def _names(hdu: Any) -> tuple[str, str]:
    name = hdu.name.upper().replace(" ", "")
    return name, f"{name},{hdu.ver}"


def _array(path: str, index: int, hdu: Any) -> FileArray:
    shape = tuple(hdu.shape)
    dtype = np.dtype(_DTYPES[hdu.header["BITPIX"]])
    if not hasattr(hdu, "tile_shape"):
        return raw_values(path, "FITS", shape, dtype, hdu.fileinfo()["datLoc"], index)
    tile = tuple(map(int, hdu.tile_shape))
    common = path, shape, dtype.newbyteorder("="), gathered(tile, shape, dtype.itemsize), 0, index
    if table := find_tile_table(path, hdu.fileinfo()["hdrLoc"], shape, tile):
        return TiledFits(*common, f"FITS, {hdu.compression_type}", table)
    return CompressedFits(*common, f"FITS, {hdu.compression_type}, decoded by astropy on one core")


def _unpack(header: Any, dtype: DType) -> Unpack:
    blank = header.get("BLANK")
    has_blank = dtype.kind != "f" and isinstance(blank, int) and storable(blank, dtype) is not None
    return Unpack((blank,) if has_blank else (), float(header.get("BSCALE", 1)), float(header.get("BZERO", 0)))


def _open_dataset(spec: Input) -> Dataset:
    with warnings.catch_warnings(action="ignore"), _open(checked_headers(spec.path)) as hdus:
        index = _choose(spec, hdus)
        header = hdus[index].header
        array = _array(spec.path, index, hdus[index])
        unpack = _unpack(header, array.dtype)
        mask = _mask_number(hdus) if index == 0 and spec.nodata != "none" else None
        if mask:
            array = MaskedFits.of(array, _array(spec.path, mask, hdus[mask]))
        values = _cards(header)
        axes = fits_axes.understood_axes(fits_axes.plain_axes(values, len(array.shape)), values)
        extensions = list_extensions(hdus, {index, mask or index})
        extras = {EXTENSIONS: extensions} if extensions else {}
        description = Description(fits=_header(hdus, spec.path, index), extras=extras)
    corrections = (_MASK_IGNORED,) if mask else ()
    image = Image(array, axes, {"fits_header": values}, unpack=unpack, description=description, corrections=corrections)
    return Dataset("FITS", (image,), spec.path, chosen_by=("hdu",))


def _recognises(path: str, head: bytes) -> bool:
    name, wrapper = os.path.splitext(path.lower())
    is_wrapped = wrapper in _WRAPPERS and head.startswith(_WRAPPERS[wrapper]) and name.endswith(_SUFFIXES)
    return is_wrapped or head.startswith(b"SIMPLE  =")


FITS = InputFormat("FITS", _recognises, _open_dataset)
