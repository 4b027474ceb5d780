"""The restoring beam of a radio image, as its FITS file states it."""

from __future__ import annotations

import dataclasses
import re
import warnings
from typing import Any, NamedTuple

from haloconv.base.extras import require
from haloconv.base.units import Quantity
from haloconv.inputs.cropping import Selected, with_values
from haloconv.inputs.description import FitsHeader

TABLE = "BEAMS"
"""The extension in which CASA keeps a beam for each channel and polarisation."""
_KEYWORDS = ("BMAJ", "BMIN", "BPA")
_AIPS = re.compile(r"AIPS\s+CLEAN\s+BMAJ=\s*(\S+)\s+BMIN=\s*(\S+)\s+BPA=\s*(\S+)")
_PER_BEAM = re.compile(r"/\s*(beam|bm)\b|beam\s*(\*\*|\^)?\(?-1", re.IGNORECASE)


class Beam(NamedTuple):
    """A Gaussian's full widths at half maximum, and its major axis's angle from north through east. All in degrees."""

    major: float
    minor: float
    angle: float

    def __str__(self) -> str:
        return f"{3600 * self.major:.5g}x{3600 * self.minor:.5g} arcsec at {self.angle:.4g} deg"


def is_per_beam(header: FitsHeader) -> bool:
    return bool(_PER_BEAM.search(str(header.by_keyword().get("BUNIT", ""))))


def header_beam(header: FitsHeader) -> Beam | None:
    """AIPS states it only in the history."""
    values = header.by_keyword()
    if isinstance(major := values.get("BMAJ"), int | float):
        return Beam(major, float(values.get("BMIN") or major), float(values.get("BPA") or 0))
    found = [match for card in header.cards if card.keyword == "HISTORY" and (match := _AIPS.search(str(card.value)))]
    return Beam(*map(float, found[-1].groups())) if found else None


def read_table(header: FitsHeader) -> Any:
    """astropy's HDU, or None."""
    if not header.has_beam_table:
        return None
    fits = require("astropy.io.fits", "fits", "A table of beams")
    with warnings.catch_warnings(action="ignore"), fits.open(header.path, memmap=False) as hdus:
        return hdus[TABLE].copy()


def row_indices(table: Any) -> list[tuple[int, int]]:
    """Each row's channel and polarisation."""
    names = [name.upper() for name in table.columns.names]
    channels = table.data["CHAN"].tolist() if "CHAN" in names else range(len(table.data))
    polarisations = table.data["POL"].tolist() if "POL" in names else [0] * len(table.data)
    return list(zip(channels, polarisations))


def table_beams(table: Any) -> dict[tuple[int, int], Beam]:
    """By channel and polarisation. Raises ValueError."""
    columns = []
    for name, usual_unit in zip(_KEYWORDS, ("arcsec", "arcsec", "deg")):
        if name not in map(str.upper, table.columns.names):
            raise ValueError(f"its table {TABLE} has no column {name}. Add it.")
        unit = table.columns[name].unit or usual_unit
        if (degrees := Quantity(1, unit).in_units_of(Quantity(1, "deg"))) is None:
            raise ValueError(f'its table {TABLE} gives {name} in "{unit}", which is no angle. Correct its TUNIT.')
        columns.append([degrees * value for value in table.data[name].tolist()])
    return dict(zip(row_indices(table), map(Beam, *columns)))


def with_beam(selected: Selected, beam: Beam) -> Selected:
    """The description of an image that has been brought to this resolution."""

    def restated(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key != "CASAMBM"} | dict(zip(_KEYWORDS, beam))

    header = selected.description.fits
    assert header is not None
    description = dataclasses.replace(selected.description, fits=with_values(header, restated(header.by_keyword())))
    attributes = selected.attributes | {"fits_header": restated(selected.attributes.get("fits_header", {}))}
    return selected._replace(description=description, attributes=attributes)
