"""Drops the metadata of an input that is untrue of a result.

The same lists of names serve for Zarr and netCDF attributes, TIFF tags and FITS cards.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Set
from typing import Any

from haloconv.inputs.conventions.beams import without_beam
from haloconv.inputs.conventions.fits_axes import spectral_and_stokes
from haloconv.inputs.model.description import Selected
from haloconv.steps.quantity import ResultQuantity

_STATISTICS = r"""
    actual_range | valid_(range|min|max) | STATISTICS_.* | TIFFTAG_(MIN|MAX)SAMPLEVALUE
    | DATA(MIN|MAX|MEAN|MEDN|RMS|SKEW|KURT|P\d\d) | GOOD(MIN|MAX|MEAN)
"""
"""Names that state the range of the input's stored values. A selection, unpacking or another dtype changes that too."""
_CODES = r"flag_(values|masks|meanings)"
"""Names that say what single values stand for. A mean of such codes stands for nothing."""
_NAMES = r"""
    standard_name | long_name | positive | cell_methods | ancillary_variables | BTYPE | SATURATE
    | GRIB_(name|shortName|cfName|cfVarName|paramId)
"""
"""Names that say which quantity the values are."""
_UNITS = r"""
    units? | units_metadata | GRIB_units | UNITTYPE | BUNIT
    | PHOT(FLAM|FNU|MJSR|UJA2) | MAGZERO | MAGZPT? | FLUXMAG0 | FLUXCONV
"""
"""Names for the units of the values, and for the factors that turn the values into fluxes."""

_UNTRUE: dict[ResultQuantity, re.Pattern[str]] = {
    "stored": re.compile(_STATISTICS, re.VERBOSE),
    "same": re.compile("|".join([_STATISTICS, _CODES]), re.VERBOSE),
    "same units": re.compile("|".join([_STATISTICS, _CODES, _NAMES]), re.VERBOSE),
    "other": re.compile("|".join([_STATISTICS, _CODES, _NAMES, _UNITS]), re.VERBOSE),
}


def is_untrue(name: object, quantity: ResultQuantity) -> bool:
    """Tell if an attribute or a card of the input is untrue of a result."""
    # GDAL puts a variable's name before that of its attribute, as in `sst#units`.
    return bool(_UNTRUE[quantity].fullmatch(str(name).rpartition("#")[2]))


def true_attributes(attributes: Mapping[Any, Any], quantity: ResultQuantity) -> dict[Any, Any]:
    """The input's attributes, without those that are untrue of a result."""
    kept = {name: value for name, value in attributes.items() if not is_untrue(name, quantity)}
    if isinstance(kept.get("fits_header"), dict):
        kept["fits_header"] = true_attributes(kept["fits_header"], quantity)
    return kept


def follow_steps(selected: Selected, quantity: ResultQuantity) -> Selected:
    """The description of a result, made from the description of its input."""
    description = selected.description
    header = description.fits
    if header:
        header = header._replace(cards=tuple(card for card in header.cards if not is_untrue(card.keyword, quantity)))
    file_attributes = true_attributes(description.file_attributes, quantity)
    return selected._replace(
        attributes=true_attributes(selected.attributes, quantity),
        description=dataclasses.replace(description, fits=header, file_attributes=file_attributes),
    )


def without_merged_beams(selected: Selected, changed_axes: Set[int]) -> Selected:
    """A result's description, without a beam if the steps merged channels that each had their own."""
    header = selected.description.fits
    if not header or not header.has_beam_table:
        return selected
    if not changed_axes & set(spectral_and_stokes(header.by_keyword(), len(selected.axes))):
        return selected
    warning = (
        "The steps merge channels that each have their own beam, so the output states no beam. To keep one, first "
        "bring the channels to a common beam with the step beam."
    )
    return without_beam(selected)._replace(warnings=(*selected.warnings, warning))
