"""Finds what a FITS output takes from the other HDUs of its input: cards, tables and whole extensions."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from haloconv.inputs.conventions import beams, wcs
from haloconv.inputs.conventions.fits_axes import spectral_and_stokes
from haloconv.inputs.conventions.fits_extensions import EXTENSIONS, Extension, extensions_of
from haloconv.inputs.formats.plain_or_gzipped import open_content
from haloconv.inputs.model.description import Card, FitsHeader, Selected
from haloconv.outputs.attributes import names_in_of
from haloconv.outputs.image import ImageRequest
from haloconv.outputs.inherited import is_untrue
from haloconv.outputs.own_cards import SoleExtra
from haloconv_workers.core.errors import InputError, JobError
from haloconv_workers.core.grid import AxisMap

_NAMES_A_TABLE = re.compile(r"PS\d+_0[A-Z]?")
_DISTORTIONS = {"CPDIS": "WCSDVARR", "D2IMDIS": "D2IMARR"}
"""The extension that holds a distortion's lookup table, by the keyword that declares the distortion."""
_STRUCTURAL = re.compile(
    r"SIMPLE|BITPIX|NAXIS\d*|EXTEND|BSCALE|BZERO|BLANK|CHECKSUM|DATASUM|NEXTEND|EXTNAME|EXTVER|COMMENT|HISTORY|"
)
_OF_INPUT_VALUES = re.compile(r"(.*[_ .-])?(ERR\w*|UNCERT\w*|I?VAR\w*|STAT|SIGMA|STD\w*|RMS|NOISE|WHT|WEIGHTS?|PSF\w*)")
"""The names of extensions that hold the errors or the PSF of the input's values, and so don't hold for a result."""
RECORD_BYTES = 2880
_COPY_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Extensions:
    """The HDUs that follow the result."""

    tables: Sequence[Any] = ()
    """astropy's HDUs for the header's tables, which have followed the result's grid."""
    source: str = ""
    copied: Sequence[Extension] = ()
    """The HDUs of the file `source` that are copied unchanged."""

    def shared_with(self, other: Extensions) -> Extensions:
        """The HDUs that follow two results: the tables that either needs, and the copies that are true of both."""
        tables = {(table.name, table.ver): table for table in self.tables}
        for table in other.tables:
            first = tables.setdefault((table.name, table.ver), table)
            if first.header != table.header or first.data.tobytes() != table.data.tobytes():
                cause = f"the results lie on different grids, and a file has only one table {table.name} for them all."
                raise JobError(cause, "Give each result an output of its own.")
        copied = [extension for extension in self.copied if extension in other.copied]
        return Extensions(list(tables.values()), self.source, copied)

    def append_to(self, fits: Any, path: str) -> None:
        """Write the HDUs at the end of a file. `fits` is astropy's module."""
        for table in self.tables:
            fits.append(path, table.data, table.header, verify=False)
        if not self.copied:
            return
        with open_content(self.source) as source, open(path, "ab") as target:
            for extension in self.copied:
                source.seek(extension.start)
                for start in range(extension.start, extension.stop, _COPY_BYTES):
                    count = min(_COPY_BYTES, extension.stop - start)
                    content = source.read(count)
                    # Some programs leave out the padding of a file's last record.
                    if len(content) < count and start + len(content) <= extension.stop - RECORD_BYTES:
                        raise InputError(f"{self.source} is cut short in HDU {extension.number}.", "Copy it again.")
                    target.write(content.ljust(count, b"\0"))


def _needed_extensions(cards: Sequence[Card]) -> set[str]:
    """The names of the extensions without which the header's world coordinates can't be read."""
    names = {str(card.value).upper() for card in cards if _NAMES_A_TABLE.fullmatch(card.keyword)}
    return names | {name for start, name in _DISTORTIONS.items() for card in cards if card.keyword.startswith(start)}


def _moved(table: Any, request: ImageRequest) -> Any:
    """A table of the header, on the result's pixels. CRVAL and CDELT tie a distortion's table to the pixels."""
    if table.name not in _DISTORTIONS.values():
        return table
    ndim = len(request.image.axes)
    axes = {number: ndim - number for number in (1, 2) if number <= ndim}
    for axis in axes.values():
        indices = request.image.indices(axis)
        if not isinstance(indices, range) or indices.step != 1:
            raise JobError("the header's distortion table can't follow a selection with gaps.", "Select a range.")
    maps = {number: request.result_grid.stored_map(axis) for number, axis in axes.items()}
    if not math.isclose(maps[1].scale, maps[len(maps)].scale):
        cause = "the header's distortion table can't follow pixels that change their shape."
        raise JobError(cause, "Bin or resample both axes of the sky by the same factor.")
    header = table.header
    for number, grid in maps.items():
        if grid != AxisMap():
            # FITS counts pixels from 1.
            header[f"CRVAL{number}"] = grid.index_of(header.get(f"CRVAL{number}", 0.0) - 1) + 1
            header[f"CDELT{number}"] = header.get(f"CDELT{number}", 1.0) / grid.scale
    # The table's values are shifts in pixels.
    table.data = (table.data / maps[1].scale).astype(table.data.dtype)
    return table


def _inherited(primary: Any, cards: Sequence[Card]) -> list[Card]:
    """The cards that an extension inherits from a primary HDU without data, such as the telescope and the date."""
    own = {card.keyword for card in cards}
    header = primary.header
    header_is_shared = not header.get("NAXIS")
    inherited = []
    for card in header.cards if header_is_shared else ():
        card.verify("silentfix+ignore")
        is_plain = isinstance(card.value, str | int | float | complex)
        if is_plain and card.keyword not in own and not _STRUCTURAL.fullmatch(card.keyword):
            inherited.append(Card(card.keyword, card.value, card.comment))
    return inherited


def _inherits(header: FitsHeader) -> bool:
    return bool(header.hdu) and header.by_keyword().get("INHERIT") is not False


def _inherited_by_extra(fits: Any, extra: SoleExtra, cards: Sequence[Card]) -> list[Card]:
    """The cards that an extra input inherits from its primary HDU, as far as they are true of the result."""
    if extra.header.path is None or not _inherits(extra.header):
        return []
    with warnings.catch_warnings(action="ignore"), fits.open(extra.header.path, memmap=False) as hdus:
        inherited = _inherited(hdus[0], cards)
    return [
        card for card in inherited if not (wcs.describes_grid(card.keyword) or is_untrue(card.keyword, extra.quantity))
    ]


def _on_result_pixels(cards: Sequence[Card], request: ImageRequest) -> list[Card]:
    """Inherited cards, with the size that the result's pixels have."""
    header, ndim = request.image.description.fits, len(request.image.axes)
    assert header is not None
    first, second = (
        request.result_grid.stored_map(ndim - number).scale if number <= ndim else 1
        for number in wcs.sky_axes(header.by_keyword(), ndim)
    )
    values = wcs.with_pixel_sizes({card.keyword: card.value for card in cards}, (first, second))
    return [card._replace(value=values[card.keyword]) for card in cards if card.keyword in values]


def _beam_table(fits: Any, table: Any, request: ImageRequest) -> Any:
    """The table of beams with only the selected channels and polarisations, numbered afresh."""
    image = request.image
    assert image.description.fits is not None
    axes = spectral_and_stokes(image.description.fits.by_keyword(), len(image.axes))
    if not image.selected.keys() & set(axes):
        return table
    stored = {key: row for row, key in enumerate(beams.row_indices(table))}
    channels, polarisations = (
        image.indices(axis) if axis is not None and any(key[i] for key in stored) else [0]
        for i, axis in enumerate(axes)
    )
    keys = {(i, k): (c, p) for k, p in enumerate(polarisations) for i, c in enumerate(channels) if (c, p) in stored}
    cut = fits.BinTableHDU(table.data[[stored[key] for key in keys.values()]], table.header)
    for i, (column, count, indices) in enumerate((("CHAN", "NCHAN", channels), ("POL", "NPOL", polarisations))):
        cut.header[count] = len(indices)
        if column in map(str.upper, cut.columns.names):
            cut.data[column] = [key[i] for key in keys]
    return cut


def _table_names(request: ImageRequest) -> set[str]:
    """The names of the extensions that belong to the result's header."""
    header = request.selected.description.fits
    if header is None:
        return set()
    return _needed_extensions(header.cards) | ({beams.TABLE} if header.has_beam_table else set())


def _is_replaced(extension: Extension, request: ImageRequest) -> bool:
    """Tell if one of the output's results has the name of an HDU of the input."""
    return extension.name in map(str.upper, names_in_of(request.spec))


def _can_be_copied(extension: Extension, request: ImageRequest) -> bool:
    """Tell if an HDU of the input is still true beside the result."""
    image = request.image
    is_whole = all(image.indices(axis) == range(length) for axis, length in enumerate(image.array.shape))
    is_outdated = request.quantity != "stored" and _OF_INPUT_VALUES.fullmatch(extension.name)
    # The result replaces the primary HDU, and readers would apply a MASK of bytes to it.
    is_displaced = extension.number == 0 or (extension.name == "MASK" and extension.bitpix == 8)
    is_on_same_grid = is_whole and not request.result_grid.changed_axes
    return is_on_same_grid and not (is_outdated or is_displaced or _is_replaced(extension, request))


def with_kept_extensions(held: Selected, request: ImageRequest) -> Selected:
    """The description `held`, with those of the input's extensions that a FITS output has."""
    tables = _table_names(request)
    kept = {
        label: extension
        for label, extension in extensions_of(request.selected.description).items()
        if extension.name in tables or _is_replaced(extension, request) or _can_be_copied(extension, request)
    }
    return held._replace(description=dataclasses.replace(held.description, extras={EXTENSIONS: kept}))


def from_other_hdus(fits: Any, request: ImageRequest, cards: Sequence[Card]) -> tuple[list[Card], Extensions]:
    """More cards for the header, and the HDUs that follow the image. `fits` is astropy's module."""
    source = request.selected.description.fits
    if source is None or source.path is None:
        return [], Extensions()
    names = _table_names(request)
    others = extensions_of(request.selected.description).values()
    copied = [other for other in others if other.name not in names and _can_be_copied(other, request)]
    extra = request.sole_extra
    is_foreign = extra and not extra.shares_file_with(request.image)
    own = _inherited_by_extra(fits, extra, cards) if extra and is_foreign else []
    if not (source.hdu or names):
        return own, Extensions((), source.path, copied)
    with warnings.catch_warnings(action="ignore"), fits.open(source.path, memmap=False) as hdus:
        tables = [_moved(hdu.copy(), request) for hdu in (hdus if names else ()) if hdu.name in names - {beams.TABLE}]
        if source.has_beam_table:
            tables.append(_beam_table(fits, beams.read_table(source), request))
        inherited = _on_result_pixels(_inherited(hdus[0], cards), request) if _inherits(source) else []
    true_cards = [card for card in inherited if not is_untrue(card.keyword, request.quantity)]
    if is_foreign:
        true_cards = [card for card in true_cards if wcs.describes_grid(card.keyword)]
    return [*true_cards, *own], Extensions(tables, source.path, copied)
