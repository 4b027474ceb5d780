"""Makes the header of a FITS output, from the input's header or else from its axes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

from haloconv.axes.axis import Axis
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.inputs.conventions.fits_extensions import PROVENANCE_PREFIX
from haloconv.inputs.model.description import Card, FitsHeader
from haloconv.outputs.formats.fits_cards import printable, with_card
from haloconv.outputs.image import ImageRequest

_OF_INPUT_FILE = ("NEXTEND", "INHERIT")
"""Keywords that describe how the input's file was put together."""
_OF_AXIS = re.compile(r"(?:CTYPE|CRVAL|CRPIX|CDELT)(\d)")
_UNITS = {"length": ("um", "nm", "Angstrom", "mm", "cm", "km", "m"), "time": ("s",), "angle": ("deg",)}
_LONGEST_GAP = 8
"""A longer run of blank cards is not a gap between sections, but room that the input had for further cards."""
_MOST_LABELS = 9999
"""The keyword of a channel's name has room for four digits."""


def _in_fits_unit(spacing: Quantity) -> Quantity | None:
    measure = lookup_unit(spacing.unit)
    if not measure or measure[0] not in _UNITS:
        return None
    names = _UNITS[measure[0]]
    unit = next((name for name in names if lookup_unit(name) == measure), names[-1])
    return Quantity(spacing.in_units_of(Quantity(1, unit)) or 0, unit)


def _axis_cards(number: int, axis: Axis, first: float) -> list[Card]:
    """The cards of a linear axis, whose first pixel lies `first` pixels from the origin."""
    cards = [Card(f"CNAME{number}", printable(axis.name))] if axis.name else []
    if axis.spacing and (size := _in_fits_unit(axis.spacing)):
        values = {"CUNIT": size.unit, "CRPIX": 1.0 - first, "CRVAL": 0.0, "CDELT": size.value}
        cards += [Card(f"{keyword}{number}", value) for keyword, value in values.items()]
    if axis.kind != "space":
        cards.append(Card(f"CTYPE{number}", "TIME" if axis.kind == "time" else "CHANNEL"))
    labels = axis.labels if len(axis.labels) <= _MOST_LABELS else ()
    return cards + [Card(f"CH{number}_{i}", printable(label)) for i, label in enumerate(labels, 1)]


def _made_cards(request: ImageRequest, order: Sequence[int]) -> list[Card]:
    maps = [request.result_grid.stored_map(axis) for axis in range(len(request.image.axes))]
    firsts = [0.0] * (len(order) - len(maps)) + [grid.first_centre / grid.scale for grid in maps]
    cards = []
    for number, axis in enumerate(reversed(order), 1):
        cards += _axis_cards(number, request.result_axes[axis], firsts[axis])
    unit = request.selected.attributes.get("units")
    return [*cards, Card("BUNIT", printable(unit))] if isinstance(unit, str) else cards


def world_axes(header: FitsHeader, ndim: int) -> int:
    """The number of axes that a header describes. It may exceed the image's, as for a radio image's frequency."""
    values = header.by_keyword()
    described = [int(match[1]) for keyword in values if (match := _OF_AXIS.fullmatch(keyword))]
    declared = values.get("WCSAXES")
    return max(ndim, declared if isinstance(declared, int) else 0, *described)


def _with_results_axis(cards: list[Card], number: int, axis: Axis) -> list[Card]:
    keywords = {card.keyword for card in cards}
    has_cd = any(re.fullmatch(r"CD\d+_\d+", keyword) for keyword in keywords)
    linear: dict[str, Any] = {f"CRPIX{number}": 1.0, f"CRVAL{number}": 1.0}
    linear[f"CD{number}_{number}" if has_cd else f"CDELT{number}"] = 1.0
    if "WCSAXES" in keywords:
        linear["WCSAXES"] = number
    for keyword, value in linear.items():
        cards = with_card(cards, Card(keyword, value))
    return cards + _axis_cards(number, axis, 0)


def _is_outdated(card: Card) -> bool:
    is_provenance = card.keyword == "HISTORY" and str(card.value).startswith(PROVENANCE_PREFIX)
    return is_provenance or card.keyword in _OF_INPUT_FILE


def _inherited_cards(header: FitsHeader) -> list[Card]:
    cards = []
    for is_blank, run in itertools.groupby(header.cards, lambda card: not (card.keyword or card.value)):
        own = [card for card in run if not _is_outdated(card)]
        if not is_blank or len(own) <= _LONGEST_GAP:
            cards += own
    return cards


def header_cards(request: ImageRequest, order: Sequence[int]) -> list[Card]:
    """The cards of a result's header, apart from the provenance and those that say how the values are stored."""
    header = request.selected.description.fits
    cards = _inherited_cards(header) if header else _made_cards(request, order)
    if header and request.result_names:
        cards = _with_results_axis(cards, world_axes(header, len(request.image.axes)) + 1, request.result_axes[0])
    return with_card(cards, Card("EXTNAME", request.name.upper())) if request.name else cards
