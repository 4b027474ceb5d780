"""The restoring beam of a radio image, as its FITS file states it."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes
from haloconv.axes.units import Quantity
from haloconv.base.extras import require
from haloconv.inputs.conventions.fits_extensions import EXTENSIONS, extensions_of
from haloconv.inputs.model.description import Card, FitsHeader, Selected, with_values
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

TABLE = "BEAMS"
"""The extension in which CASA keeps a beam for each channel and polarisation."""
SIGMA_A_FWHM = 1 / math.sqrt(8 * math.log(2))
KEYWORDS = ("BMAJ", "BMIN", "BPA")
_USUAL_UNITS = ("arcsec", "arcsec", "deg")
"""The units in which CASA writes those three in its table."""
_AIPS = re.compile(r"AIPS\s+CLEAN\s+BMAJ=\s*(\S+)\s+BMIN=\s*(\S+)\s+BPA=\s*(\S+)")
_IN_HISTORY = re.compile(r"BMAJ|restoration.*arcsec")
"""How AIPS and CASA note a beam in the history."""
_OF_BEAM = (*KEYWORDS, "CASAMBM")
_PER_BEAM = re.compile(
    r"""(/|per) [\s_]* (\([^)]* | clean[\s_]*)? (beam|bm) (?![a-z])   # Jy/beam.km/s, Jy km / (beam s)
    | jy \s*/\s* b (?![a-z])                                        # JY/B*M/S
    | (beam|bm) \s* (\*\*|\^)? [({]? -1                             # Jy beam-1
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PER_PIXEL = re.compile(r"(?<=/)\s*(pixel|pix|px)\b|\b(pixel|pix)(?=\s*(\*\*|\^)?\(?-1)", re.IGNORECASE)


class Beam(NamedTuple):
    """A Gaussian's full widths at half maximum, and its major axis's angle from north through east. All in degrees."""

    major: float
    minor: float
    angle: float

    def __str__(self) -> str:
        return f"{3600 * self.major:.5g}x{3600 * self.minor:.5g} arcsec at {self.angle:.4g} deg"

    def covariance(self) -> Array:
        """The Gaussian's covariance, in square degrees east and north."""
        east, north = math.sin(math.radians(self.angle)), math.cos(math.radians(self.angle))
        half_axes = np.array([[east * self.major, north * self.minor], [north * self.major, -east * self.minor]])
        return half_axes @ half_axes.T * SIGMA_A_FWHM**2


def is_per_beam(header: FitsHeader) -> bool:
    return bool(_PER_BEAM.search(str(header.by_keyword().get("BUNIT", ""))))


def is_model(header: FitsHeader) -> bool:
    """Whether an image is a model of the sky itself, in values per pixel. WSClean gives even those beam cards."""
    return not is_per_beam(header) and bool(_PER_PIXEL.search(str(header.by_keyword().get("BUNIT", ""))))


def restored_unit(unit: str) -> str:
    """The unit that a model has once it is restored."""
    return _PER_PIXEL.sub("beam", unit)


def has_beam(header: FitsHeader) -> bool:
    """Whether a header states a beam, or a unit that depends on one."""
    return header.has_beam_table or is_per_beam(header) or header_beam(header) is not None


def header_beam(header: FitsHeader) -> Beam | None:
    """The one beam that a header states. AIPS states it only in the history."""
    values = header.by_keyword()
    if isinstance(major := values.get("BMAJ"), int | float):
        return Beam(major, float(values.get("BMIN") or major), float(values.get("BPA") or 0))
    found = [match for card in header.cards if card.keyword == "HISTORY" and (match := _AIPS.search(str(card.value)))]
    return Beam(*map(float, found[-1].groups())) if found else None


def _made_table(fits: Any, degrees: Array) -> Any:
    """A table as CASA writes it, from beams by polarisation and channel. `fits` is astropy's module."""
    polarisations, channels = np.indices(degrees.shape[:2])
    sizes = (degrees * (3600, 3600, 1)).reshape(-1, 3).T
    columns = [fits.Column(name, "E", unit, array=own) for name, unit, own in zip(KEYWORDS, _USUAL_UNITS, sizes)]
    columns += [fits.Column("CHAN", "J", array=channels.ravel()), fits.Column("POL", "J", array=polarisations.ravel())]
    table = fits.BinTableHDU.from_columns(columns, name=TABLE)
    table.header.update(NCHAN=degrees.shape[1], NPOL=degrees.shape[0])
    return table


def read_table(header: FitsHeader) -> Any:
    """astropy's HDU, or None."""
    if not header.has_beam_table:
        return None
    fits = require("astropy.io.fits", "fits", "A table of beams")
    if header.joined_beams:
        return _made_table(fits, np.array(header.joined_beams))
    with warnings.catch_warnings(action="ignore"), fits.open(header.path, memmap=False) as hdus:
        return hdus[TABLE].copy()


def row_indices(table: Any) -> list[tuple[int, int]]:
    """Each row's channel and polarisation."""
    names = [name.upper() for name in table.columns.names]
    channels = table.data["CHAN"].tolist() if "CHAN" in names else range(len(table.data))
    polarisations = table.data["POL"].tolist() if "POL" in names else [0] * len(table.data)
    return list(zip(channels, polarisations))


def table_beams(table: Any) -> dict[tuple[int, int], Beam]:
    """By channel and polarisation. Raises JobError."""
    columns = []
    for name, usual_unit in zip(KEYWORDS, _USUAL_UNITS):
        if name not in map(str.upper, table.columns.names):
            raise JobError(f"its table {TABLE} has no column {name}.", "Add it.")
        unit = table.columns[name].unit or usual_unit
        if (degrees := Quantity(1, unit).in_units_of(Quantity(1, "deg"))) is None:
            raise JobError(f'its table {TABLE} gives {name} in "{unit}", which is no angle.', "Correct its TUNIT.")
        columns.append([degrees * value for value in table.data[name].tolist()])
    return dict(zip(row_indices(table), map(Beam, *columns)))


def _restated(selected: Selected, header: FitsHeader, cards: dict[str, Any]) -> Selected:
    """The description with this header, less all that states the input's beam. A value of None removes a card."""

    def changed(values: dict[str, Any]) -> dict[str, Any]:
        merged = values | dict.fromkeys(_OF_BEAM) | cards
        return {key: value for key, value in merged.items() if value is not None or key not in (*_OF_BEAM, *cards)}

    header = with_values(header, changed(header.by_keyword()))._replace(has_beam_table=False)
    others = {label: other for label, other in extensions_of(selected.description).items() if other.name != TABLE}
    extras = selected.description.extras | {EXTENSIONS: others}
    description = dataclasses.replace(selected.description, fits=header, extras=extras)
    attributes = selected.attributes | {"fits_header": changed(selected.attributes.get("fits_header", {}))}
    return selected._replace(description=description, attributes=attributes)


def with_beam(selected: Selected, beam: Beam, unit: str) -> Selected:
    """The description of an image that has been brought to this resolution. `unit` is empty if it isn't known."""
    header = selected.description.fits
    if header is None:
        return selected
    cards: dict[str, Any] = dict(zip(KEYWORDS, beam))
    if unit:
        cards["BUNIT"] = unit
    elif is_model(header):
        cards["BUNIT"] = None
    return _restated(selected, header, cards)


def loses_beam(header: FitsHeader | None, axes: Axes) -> bool:
    """Whether an image has a beam that a filter in space makes untrue. A spectrum keeps its beam."""
    return header is not None and has_beam(header) and any(axis.kind == "space" for axis in axes)


def without_beam(selected: Selected) -> Selected:
    """The description of an image whose resolution is no longer known. Only its history tells of the input's beam."""
    header = selected.description.fits
    if header is None or not loses_beam(header, selected.axes):
        return selected
    # Readers fall back on a beam in the history.
    cards = [card for card in header.cards if card.keyword != "HISTORY" or not _IN_HISTORY.search(str(card.value))]
    if beam := header_beam(header):
        cards.append(Card("HISTORY", f"Before filtering, the beam was {beam}"))
    if is_per_beam(header):
        cards.append(Card("HISTORY", f"Values are in {header.by_keyword()['BUNIT']}, of the beam before filtering"))
    return _restated(selected, header._replace(cards=tuple(cards)), {"BUNIT": None} if is_per_beam(header) else {})
