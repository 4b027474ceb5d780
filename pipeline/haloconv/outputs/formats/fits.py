"""A FITS file. One result is its primary HDU. Several results are named extensions, after a primary without data."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.inputs.conventions.fits_extensions import PROVENANCE_PREFIX
from haloconv.inputs.model.description import Card, Selected
from haloconv.outputs.formats import fits_header
from haloconv.outputs.formats.file_format import PROVENANCE_ROOM, FileContent, FileFormat, check_length
from haloconv.outputs.formats.fits_cards import commentary, header_text, with_attributes
from haloconv.outputs.formats.fits_extensions import RECORD_BYTES, Extensions, from_other_hdus, with_kept_extensions
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv.outputs.provenance import history_line, provenance_text
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape, round_up

_HISTORY_LENGTH = 72
"""The characters that one HISTORY card holds."""
_EXTENSION = b"XTENSION"
_EMPTY_PRIMARY = Card("SIMPLE", True), Card("BITPIX", 8), Card("NAXIS", 0), Card("EXTEND", True)


def _zero(dtype: DType) -> int:
    """The BZERO for a dtype. FITS has unsigned bytes and signed wider integers, and offsets the others."""
    if dtype.kind == "f" or (dtype.kind == "u") == (dtype.itemsize == 1):
        return 0
    return -128 if dtype.kind == "i" else 1 << (8 * dtype.itemsize - 1)


def _raw_layout(output: OutputImage, offset: int) -> RawLayout:
    """The layout of an HDU's values. Subtracting BZERO is the same as flipping the highest bit."""
    dtype = output.layout.dtype
    return RawLayout(output.layout.shape, dtype.newbyteorder(">"), offset, flipped_bits=_zero(dtype))


class _Hdu(NamedTuple):
    """A result's HDU, as far as it is known before the values are."""

    name: str
    shape: Shape
    header: str
    """The cards that describe the result. Those that say how it is stored are added as it is written."""
    inherited: str
    """The cards that come from the input's primary HDU. They are in `header` too."""
    extensions: Extensions


def _hdu(output: OutputImage) -> _Hdu:
    hdu: _Hdu = output.metadata["hdu"]
    return hdu


def _extensions(images: Sequence[OutputImage]) -> Extensions:
    """The HDUs that follow the last result. Raises JobError."""
    return functools.reduce(Extensions.shared_with, (_hdu(output).extensions for output in images))


def _storage_cards(output: OutputImage, is_primary: bool) -> list[Card]:
    dtype = output.layout.dtype
    shape = _hdu(output).shape
    cards = [Card("SIMPLE", True) if is_primary else Card("XTENSION", "IMAGE")]
    cards.append(Card("BITPIX", 8 * dtype.itemsize * (-1 if dtype.kind == "f" else 1)))
    cards += [Card("NAXIS", len(shape)), *(Card(f"NAXIS{i}", n) for i, n in enumerate(reversed(shape), 1))]
    cards += [Card("EXTEND", True)] if is_primary else [Card("PCOUNT", 0), Card("GCOUNT", 1)]
    if zero := _zero(dtype):
        cards += [Card("BSCALE", 1), Card("BZERO", zero)]
    return cards if output.hole is None else [*cards, Card("BLANK", int(output.hole) - zero)]


def _history_cards(provenance: dict[str, Any]) -> Iterator[Card]:
    yield commentary("HISTORY", history_line(provenance))
    # radio-beam takes any line of history with BMAJ for AIPS's beam. In JSON, the escape stands for the same letter.
    text = provenance_text(provenance).replace("BMAJ", r"\u0042MAJ")
    room = _HISTORY_LENGTH - len(PROVENANCE_PREFIX)
    for start in range(0, len(text), room):
        yield Card("HISTORY", PROVENANCE_PREFIX + text[start : start + room])


def _image_header(fits: Any, output: OutputImage, is_primary: bool) -> str:
    return header_text(fits, _storage_cards(output, is_primary)) + _hdu(output).header


def _header_room(header: str) -> int:
    """The bytes of the records that a primary header takes with the provenance."""
    return round_up(len(header) + PROVENANCE_ROOM, RECORD_BYTES)


def _append_header(path: str, text: str) -> int:
    """Write a header at the end of a file, and return the offset at which its values begin."""
    header = f"{text}END".encode("ascii")
    with open(path, "ab") as file:
        file.write(header.ljust(round_up(len(header), RECORD_BYTES)))
        return file.tell()


def _append_image(path: str, header: str, output: OutputImage, content: FileContent) -> None:
    raw = _raw_layout(output, _append_header(path, header))
    content.write_values(path, output.levels[0], raw)
    os.truncate(path, round_up(raw.end, RECORD_BYTES))


class Fits(FileFormat):
    title = "FITS"
    suffixes = (".fits", ".fit", ".fts")
    library = ("astropy.io.fits", "fits")
    dtypes = ("float32", "float64", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
    readers_mask_holes = True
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
        with located(request.where("output.attributes")):
            cards = with_attributes(fits, [*cards, *inherited], request.attributes)
        name = next((str(card.value).upper() for card in cards if card.keyword == "EXTNAME"), "")
        hdu = _Hdu(name, tuple(shape), header_text(fits, cards), header_text(fits, inherited), extensions)
        return request.for_export(order, {"hdu": hdu})

    def check_together(self, images: Sequence[OutputImage]) -> None:
        super().check_together(images)
        names = [_hdu(output).name for output in images]
        tables = [table.name for table in _extensions(images).tables]
        for name in names:
            if [*names, *tables].count(name) > 1:
                cause = f'two extensions would be named "{name}", since FITS has only capital letters.'
                raise JobError(cause, "Give a result another name.")

    def raw_layouts(self, spec: Output, images: Sequence[OutputImage]) -> list[RawLayout]:
        output, *others = images
        if others:
            return []
        return [_raw_layout(output, _header_room(_image_header(self.module(), output, is_primary=True)))]

    def write(self, path: str, content: FileContent) -> None:
        fits = self.module()
        history = header_text(fits, _history_cards(content.provenance))
        is_primary = len(content.images) == 1
        extensions = _extensions(content.images)
        if not is_primary:
            count = Card("NEXTEND", len(content.images) + len(extensions.tables) + len(extensions.copied))
            first = _hdu(content.images[0])
            _append_header(path, header_text(fits, [*_EMPTY_PRIMARY, count]) + first.inherited + history)
        for output in content.images:
            header = _image_header(fits, output, is_primary)
            if is_primary:
                # Blank cards fill the room that is left, up to the record that has the END card.
                header = (header + history).ljust(_header_room(header) - RECORD_BYTES)
            _append_image(path, header, output, content)
        extensions.append_to(fits, path)

    def input_keys(self, images: Sequence[OutputImage], image: int, level: int) -> dict[str, Any]:
        return {"hdu": image + 1} if len(images) > 1 else {}

    def check_whole(self, stored: StoredFile) -> None:
        with stored.open() as file, self.module().open(file, memmap=False) as hdus:
            last = hdus[-1].fileinfo()
            # A file that ends after a whole extension is valid, so only this count shows that others are missing.
            if len(hdus) - 1 < (count := hdus[0].header.get("NEXTEND", 0)):
                raise ValueError(f"it is cut short, with {len(hdus) - 1} of {count} extensions")
        check_length(stored, end := last["datLoc"] + last["datSpan"])
        with stored.open() as file:
            file.seek(end)
            # astropy leaves out an extension whose header it can't read.
            if (rest := file.read(len(_EXTENSION))) and _EXTENSION.startswith(rest):
                raise ValueError("it is cut short in the header of an extension")

    def read_provenance(self, stored: StoredFile) -> str | None:
        with stored.open() as file, warnings.catch_warnings(action="ignore"):
            history = map(str, self.module().Header.fromfile(file).get("HISTORY", ()))
            return "".join(
                line.removeprefix(PROVENANCE_PREFIX) for line in history if line.startswith(PROVENANCE_PREFIX)
            )
