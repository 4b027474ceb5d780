"""A FITS file, with the result as its primary HDU."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

from haloconv.inputs.conventions.fits_extensions import PROVENANCE_PREFIX
from haloconv.inputs.model.description import Card, Selected
from haloconv.outputs.formats import fits_header
from haloconv.outputs.formats.file_format import FileContent, FileFormat, check_length, write_values
from haloconv.outputs.formats.fits_extensions import RECORD_BYTES, from_other_hdus, with_kept_extensions
from haloconv.outputs.formats.fits_header import printable
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv.outputs.provenance import history_line, provenance_text
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape, round_up

_HISTORY_LENGTH = 72
"""The characters that one HISTORY card holds."""
_EXTENSION = b"XTENSION"


def _zero(dtype: DType) -> int:
    """The BZERO for a dtype. FITS has unsigned bytes and signed wider integers, and offsets the others."""
    if dtype.kind == "f" or (dtype.kind == "u") == (dtype.itemsize == 1):
        return 0
    return -128 if dtype.kind == "i" else 1 << (8 * dtype.itemsize - 1)


def _stored(values: Array) -> Array:
    """Values as FITS stores them. Subtracting BZERO is the same as flipping the highest bit."""
    zero = _zero(values.dtype)
    return (values ^ values.dtype.type(zero) if zero else values).astype(values.dtype.newbyteorder(">"))


def _storage_cards(output: OutputImage, shape: Shape) -> list[Card]:
    dtype = output.layout.dtype
    cards = [Card("SIMPLE", True), Card("BITPIX", 8 * dtype.itemsize * (-1 if dtype.kind == "f" else 1))]
    cards += [Card("NAXIS", len(shape)), *(Card(f"NAXIS{i}", n) for i, n in enumerate(reversed(shape), 1))]
    cards.append(Card("EXTEND", True))
    if zero := _zero(dtype):
        cards += [Card("BSCALE", 1), Card("BZERO", zero)]
    return cards if output.hole is None else [*cards, Card("BLANK", int(output.hole) - zero)]


def _history_cards(provenance: dict[str, Any]) -> Iterator[Card]:
    # A long line goes on in further cards. With its bars escaped, none of those can begin like a card of provenance.
    yield Card("HISTORY", printable(history_line(provenance)).replace("|", r"\x7c"))
    # radio-beam takes any line of history with BMAJ for AIPS's beam. In JSON, the escape stands for the same letter.
    text = provenance_text(provenance).replace("BMAJ", r"\u0042MAJ")
    room = _HISTORY_LENGTH - len(PROVENANCE_PREFIX)
    for start in range(0, len(text), room):
        yield Card("HISTORY", PROVENANCE_PREFIX + text[start : start + room])


def _card_image(fits: Any, card: Card) -> str:
    is_text = isinstance(card.value, str)
    value = printable(card.value) if is_text else card.value
    if isinstance(value, float) and not math.isfinite(value):
        value = None
    return str(fits.Card(card.keyword, value, printable(card.comment)).image)


class Fits(FileFormat):
    title = "FITS"
    suffixes = (".fits", ".fit", ".fts")
    library = ("astropy.io.fits", "fits")
    dtypes = ("float32", "float64", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
    keeps_results_apart = True

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"SIMPLE  =")

    def held(self, request: ImageRequest) -> Selected:
        units = {name: value for name, value in request.selected.attributes.items() if name == "units"}
        held = holding(request.selected, "fits", "voxel sizes", "channel names")._replace(attributes=units)
        return with_kept_extensions(held, request)

    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        axes = request.result_axes
        header = request.selected.description.fits
        # The axes of a FITS input keep their order. Otherwise the spatial axes go last, where viewers look for them.
        order = sorted(range(len(axes)), key=lambda axis: header is None and axes[axis].kind == "space")
        shape = [request.result_shape[axis] for axis in order]
        if header and request.result_names:
            ndim = len(request.image.axes)
            shape[1:1] = [1] * (fits_header.world_axes(header, ndim) - ndim)
        fits = self.module()
        cards = fits_header.header_cards(request, order)
        inherited, extensions = from_other_hdus(fits, request, cards)
        with warnings.catch_warnings(action="ignore"):
            text = "".join(_card_image(fits, card) for card in (*cards, *inherited))
        return request.for_export(order, {"shape": tuple(shape), "header": text, "extensions": extensions})

    def write(self, path: str, content: FileContent) -> None:
        fits = self.module()
        output = content.images[0]
        first = "".join(_card_image(fits, card) for card in _storage_cards(output, output.metadata["shape"]))
        last = "".join(_card_image(fits, card) for card in _history_cards(content.provenance))
        header = f"{first}{output.metadata['header']}{last}END".encode("ascii")
        offset = round_up(len(header), RECORD_BYTES)
        with open(path, "xb") as file:
            file.write(header.ljust(offset))
        layout = output.layout
        pieces = ((region, _stored(values)) for region, values in content.pieces(output.levels[0]))
        write_values(path, offset, layout.shape, pieces)
        os.truncate(path, offset + round_up(math.prod(layout.shape) * layout.dtype.itemsize, RECORD_BYTES))
        output.metadata["extensions"].append_to(fits, path)

    def check_whole(self, path: str) -> None:
        with self.module().open(path, memmap=False) as hdus:
            last = hdus[-1].fileinfo()
        check_length(path, end := last["datLoc"] + last["datSpan"])
        with open(path, "rb") as file:
            file.seek(end)
            # astropy leaves out an extension whose header it can't read.
            if (rest := file.read(len(_EXTENSION))) and _EXTENSION.startswith(rest):
                raise ValueError("it is cut short in the header of an extension")

    def read_provenance(self, path: str) -> str | None:
        with warnings.catch_warnings(action="ignore"):
            history = map(str, self.module().Header.fromfile(path).get("HISTORY", ()))
            return "".join(
                line.removeprefix(PROVENANCE_PREFIX) for line in history if line.startswith(PROVENANCE_PREFIX)
            )
