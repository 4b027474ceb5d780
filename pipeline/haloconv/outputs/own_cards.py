"""Gives a result that is made from one extra input alone the FITS cards of that input.

The result lies on a grid that follows from the main input's, so the cards that describe the grid stay the main input's.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from haloconv.inputs.conventions import wcs
from haloconv.inputs.conventions.fits_extensions import EXTENSIONS
from haloconv.inputs.model.description import Card, FitsHeader, Selected
from haloconv.inputs.model.image import Image
from haloconv.outputs.inherited import is_untrue
from haloconv.steps.quantity import ResultQuantity


class SoleExtra(NamedTuple):
    """The extra input from which alone a result is made."""

    image: Image
    quantity: ResultQuantity
    """Whether the result still measures what this extra input does."""

    @property
    def header(self) -> FitsHeader:
        return self.image.description.fits or FitsHeader(())

    def shares_file_with(self, main: Image) -> bool:
        """True if this is another HDU of the main input's file. It then belongs to the same observation."""
        header = main.description.fits
        return bool(header and header.path and header.path == self.header.path)


def _single_axes(main: Image, extra: Image) -> set[int]:
    """The FITS axes on which both images have one entry of the same kind, such as a radio image's frequency."""
    types = [(image.description.fits or FitsHeader(())).by_keyword() for image in (main, extra)]

    def is_single(number: int) -> bool:
        return all(number > len(image.axes) or image.array.shape[-number] == 1 for image in (main, extra))

    numbers = {int(key[5:]) for key in types[0] if key.startswith("CTYPE") and key[5:].isdecimal()}
    alike = {number for number in numbers if number and types[0][f"CTYPE{number}"] == types[1].get(f"CTYPE{number}")}
    return set(filter(is_single, alike)) - wcs.celestial_axes(types[0], max(numbers, default=0))


def with_cards_of(selected: Selected, main: Image, extra: SoleExtra) -> Selected:
    """The description of a result, with the cards of the extra input that it is made from."""
    header = selected.description.fits
    if header is None:
        return selected
    single = _single_axes(main, extra.image)

    def is_of_grid(card: Card) -> bool:
        return wcs.describes_grid(card.keyword) and not wcs.describes(card.keyword, single)

    own = [card for card in extra.header.cards if not is_of_grid(card) and not is_untrue(card.keyword, extra.quantity)]
    description = selected.description
    if extra.shares_file_with(main):
        replaced = {card.keyword for card in own}
        kept = [card for card in header.cards if card.keyword not in replaced]
    else:
        kept = list(filter(is_of_grid, header.cards))
        header = header._replace(has_beam_table=header.has_beam_table and extra.header.has_beam_table)
        description = dataclasses.replace(description, extras=description.extras | {EXTENSIONS: {}})
    header = header._replace(cards=(*kept, *own))
    attributes = dict(selected.attributes)
    if "fits_header" in attributes:
        attributes["fits_header"] = header.by_keyword()
    return selected._replace(attributes=attributes, description=dataclasses.replace(description, fits=header))
