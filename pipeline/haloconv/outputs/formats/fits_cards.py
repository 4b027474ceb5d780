"""Turns cards, and the attributes that a job gives, into the text of a FITS header."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from haloconv.inputs.model.description import Card
from haloconv.outputs.attributes import UNITS, GivenAttributes, as_text
from haloconv_workers.core.errors import JobError

_STANDARD_KEYWORD = re.compile(r"[A-Z0-9_-]{1,8}")
_STRUCTURAL = re.compile(
    r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|N?EXTEND|[PG]COUNT|GROUPS|BSCALE|BZERO|BLANK"
    r"|CHECKSUM|DATASUM|END|CONTINUE|HIERARCH",
    re.IGNORECASE,
)
_COMMENTARY = ("COMMENT", "HISTORY")


def printable(text: object) -> str:
    """The text with escapes for all but printable ASCII, since FITS allows nothing else."""
    return re.sub(r"[^ -~]", lambda match: match[0].encode("unicode_escape").decode(), str(text))


def commentary(keyword: str, text: str) -> Card:
    """A card of COMMENT or HISTORY. Its bars are escaped, so that no line of it begins like a card of provenance."""
    return Card(keyword, printable(text).replace("|", r"\x7c"))


def with_card(cards: Sequence[Card], card: Card) -> list[Card]:
    """The cards with this one added. It replaces any card that has its keyword."""
    if all(old.keyword != card.keyword for old in cards):
        return [*cards, card]
    return [card if old.keyword == card.keyword else old for old in cards]


def _card_text(fits: Any, card: Card) -> str:
    value = printable(card.value) if isinstance(card.value, str) else card.value
    if isinstance(value, float) and not math.isfinite(value):
        value = None
    return str(fits.Card(card.keyword, value, printable(card.comment)).image)


def header_text(fits: Any, cards: Iterable[Card]) -> str:
    """The cards as a file holds them. `fits` is astropy's module."""
    with warnings.catch_warnings(action="ignore"):
        return "".join(_card_text(fits, card) for card in cards)


def _reads_back(fits: Any, card: Card) -> bool:
    """Tell if a card's text gives its value back. astropy cuts off what doesn't fit."""
    try:
        with warnings.catch_warnings(action="ignore"):
            found = fits.Card.fromstring(header_text(fits, [card]))
            value = found.value
    except (ValueError, fits.VerifyError):
        return False
    if found.field_specifier:
        # astropy reads text such as "gain: 2" as a record with a number, but the card holds the text.
        return card.value in found.image
    # A number is rounded to the 20 characters of its field.
    return math.isclose(value, card.value) if isinstance(value, float) else bool(value == card.value)


def _attribute_card(fits: Any, keyword: str, value: Any) -> Card:
    """The card of an attribute. Raises JobError."""
    card = Card(
        keyword if _STANDARD_KEYWORD.fullmatch(keyword) else f"HIERARCH {keyword}",
        value if isinstance(value, int | float) else printable(as_text(value)).rstrip(),
    )
    if not _reads_back(fits, card):
        raise JobError(f"a FITS card can't hold {keyword} with this value.", "Shorten the name or the value.")
    return card


def with_attributes(fits: Any, cards: Sequence[Card], given: GivenAttributes) -> list[Card]:
    """The cards with a job's attributes. `units` is BUNIT, and any other name is its keyword. Raises JobError."""
    given.refuse(_STRUCTURAL.fullmatch, "FITS")
    cards = list(cards)
    for name, value in {**given.common, **given.flat()}.items():
        keyword = "BUNIT" if name == UNITS else name.upper()
        if keyword in _COMMENTARY and value is not None:
            cards.append(commentary(keyword, as_text(value)))
            continue
        cards = [card for card in cards if card.keyword.upper().removeprefix("HIERARCH ") != keyword]
        if value is not None:
            cards.append(_attribute_card(fits, keyword, value))
    return cards
