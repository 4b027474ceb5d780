"""FITS images: plain, tile-compressed or gzipped."""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.file_array import FileArray, RawArray, unchunked_shape
from haloconv.base.axes import Axes, Axis
from haloconv.base.extras import require
from haloconv.base.units import Quantity, format_shape, lookup_unit
from haloconv.inputs.description import Card, Description, FitsHeader
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.steps.unpack import Unpack

_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
_SPECTRAL = ("FREQ", "WAVE", "AWAV", "VELO", "VRAD", "VOPT", "FELO", "ENER", "STOKES")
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


def _open(path: str) -> Any:
    return require("astropy.io.fits", "fits", "A FITS file").open(path, memmap=False, do_not_scale_image_data=True)


@dataclass(frozen=True)
class CompressedFits(FileArray):
    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        hdu = files.enter_context(_open(self.name))[self.member]
        lock = threading.Lock()

        def read(region: Region) -> Array:
            with lock:
                return hdu.section[region.slices()]

        return read


def _axes(header: Any, ndim: int) -> Axes:
    """In NumPy's order, the reverse of the header's. Spectral and Stokes axes are channels."""
    axes = []
    space = iter("xyz")
    for i in range(1, ndim + 1):
        kind = str(header.get(f"CTYPE{i}", "")).strip().upper()
        name = "time" if kind.startswith(("TIME", "UTC", "MJD")) else kind.lower().partition("-")[0]
        is_channel = kind.startswith(_SPECTRAL)
        axis = Axis.named(
            name if is_channel or name == "time" else next(space, f"axis{i}"), ("channel" if is_channel else "")
        )
        step = math.hypot(*(float(header.get(f"CD{j}_{i}", 0)) for j in range(1, ndim + 1))) or header.get(f"CDELT{i}")
        unit = str(header.get(f"CUNIT{i}") or ("deg" if kind.startswith(("RA--", "DEC-", "GLON", "GLAT")) else ""))
        known = isinstance(step, int | float) and step and lookup_unit(unit)
        axes.append(axis._replace(spacing=Quantity(abs(step), unit)) if known else axis)
    return tuple(reversed(axes))


def _cards(header: Any) -> dict[str, Any]:
    cards = {}
    for key in header:
        with contextlib.suppress(Exception):  # astropy refuses cards that break the standard
            value = header[key]
            if key and not key.startswith(_LAYOUT) and (isinstance(value, str | int) or math.isfinite(value)):
                cards[key] = value
    return cards


def _header(header: Any, path: str, index: int) -> FitsHeader:
    cards = []
    for card in header.cards:
        with contextlib.suppress(Exception):  # astropy refuses cards that break the standard
            if card.keyword in ("COMMENT", "HISTORY") or not card.keyword.startswith(_LAYOUT):
                value = card.value if isinstance(card.value, str | int | float | complex) else None
                cards.append(Card(card.keyword, value, card.comment))
    return FitsHeader(tuple(cards), path, index)


def _open_dataset(spec: Input) -> Dataset:
    with warnings.catch_warnings(action="ignore"), _open(spec.path) as hdus:
        images = {str(i): hdu for i, hdu in enumerate(hdus) if hdu.is_image and hdu.shape}
        named = [i for i, hdu in images.items() if hdu.name.upper() == str(spec.hdu).upper()]
        candidates = {i: f"{hdu.name} {format_shape(hdu.shape)}".strip() for i, hdu in images.items()}
        index = int(choose(spec.path, "hdu", candidates, named[0] if len(named) == 1 else spec.hdu))
        hdu = hdus[index]
        header = hdu.header
        shape = tuple(hdu.shape)
        dtype = np.dtype(_DTYPES[hdu.header["BITPIX"]])
        array: FileArray
        if hasattr(hdu, "tile_shape") or spec.path.lower().endswith(".gz"):
            chunks = tuple(
                map(
                    max, unchunked_shape(shape, dtype.itemsize), map(int, getattr(hdu, "tile_shape", (1,) * len(shape)))
                )
            )
            array = CompressedFits(spec.path, shape, dtype.newbyteorder("="), chunks, 0, index, "FITS, compressed")
        else:
            array = RawArray.at(spec.path, index, "FITS", shape, dtype, hdu.fileinfo()["datLoc"])
        blank = (header["BLANK"],) if dtype.kind != "f" and isinstance(header.get("BLANK"), int) else ()
        blank = tuple(value for value in blank if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)
        unpack = Unpack(blank, float(header.get("BSCALE", 1)), float(header.get("BZERO", 0)))
        image = Image(
            array,
            _axes(header, len(shape)),
            {"fits_header": _cards(header)},
            unpack=unpack,
            description=Description(fits=_header(header, spec.path, index)),
        )
    return Dataset("FITS", (image,), spec.path, chosen_by=("hdu",))


def _recognises(path: str, head: bytes) -> bool:
    is_gzipped = head.startswith(b"\x1f\x8b") and path.lower().endswith((".fits.gz", ".fit.gz", ".fts.gz"))
    return is_gzipped or head.startswith(b"SIMPLE  =")


FITS = InputFormat("FITS", _recognises, _open_dataset)
