"""What a FITS output takes from the other HDUs of its input."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

from haloconv.inputs import beams
from haloconv.inputs.description import Card
from haloconv.inputs.fits_axes import spectral_and_stokes
from haloconv.outputs.image import ImageRequest

_NAMES_A_TABLE = re.compile(r"PS\d+_0[A-Z]?")
_DISTORTIONS = {"CPDIS": "WCSDVARR", "D2IMDIS": "D2IMARR"}
"""By the keyword that declares it, the extension that holds a distortion's lookup table."""
_STRUCTURAL = re.compile(
    r"SIMPLE|BITPIX|NAXIS\d*|EXTEND|BSCALE|BZERO|BLANK|CHECKSUM|DATASUM|NEXTEND|EXTNAME|EXTVER|COMMENT|HISTORY|"
)


def _needed_extensions(cards: Sequence[Card]) -> set[str]:
    """The names of the extensions without which the header's world coordinates can't be read."""
    names = {str(card.value).upper() for card in cards if _NAMES_A_TABLE.fullmatch(card.keyword)}
    return names | {name for start, name in _DISTORTIONS.items() for card in cards if card.keyword.startswith(start)}


def _moved(table: Any, request: ImageRequest) -> Any:
    """A distortion's table is tied to the image's pixels by its CRVAL and CDELT."""
    for axis, indices in request.image.selected.items():
        number = len(request.image.axes) - axis
        if table.name in _DISTORTIONS.values() and number <= 2:
            if not isinstance(indices, range) or indices.step != 1:
                raise ValueError("the header's distortion table can't follow a selection with gaps. Select a range.")
            table.header[f"CRVAL{number}"] = table.header.get(f"CRVAL{number}", 0.0) - indices.start
    return table


def _inherited(primary: Any, cards: Sequence[Card]) -> list[Card]:
    """An image in an extension often leaves the telescope and the date to a primary HDU that has no data."""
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


def _beam_table(fits: Any, table: Any, request: ImageRequest) -> Any:
    """The rows of the selected channels and polarisations, numbered afresh."""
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


def from_other_hdus(fits: Any, request: ImageRequest, cards: Sequence[Card]) -> tuple[list[Card], list[Any]]:
    """More cards for the header, and the HDUs that follow the image. `fits` is astropy's module."""
    source = request.selected.description.fits
    names = _needed_extensions(cards)
    keeps_beams = source is not None and source.has_beam_table and not isinstance(request.resolution, beams.Beam)
    if source is None or source.path is None or not (source.hdu or names or keeps_beams):
        return [], []
    with warnings.catch_warnings(action="ignore"), fits.open(source.path, memmap=False) as hdus:
        inherits = source.hdu and source.by_keyword().get("INHERIT") is not False
        tables = [_moved(hdu.copy(), request) for hdu in hdus if hdu.name in names] if names else []
        if keeps_beams:
            tables.append(_beam_table(fits, hdus[beams.TABLE].copy(), request))
        return _inherited(hdus[0], cards) if inherits else [], tables
