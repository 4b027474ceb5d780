"""What a file says of an image beyond its axes and values. Input formats fill it in, and outputs are written from it.

All of it can be pickled, and none of it needs an optional library.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape


class Coordinate(NamedTuple):
    """A CF coordinate, its bounds or a grid mapping, as netCDF stores it.

    So a time is a number with `units` and a `calendar`, and any `scale_factor` and `_FillValue` are not yet applied.
    """

    name: str
    dimensions: tuple[str, ...]
    shape: Shape
    attributes: dict[str, Any]
    read: Callable[[], Array]
    """Returns all its values: numbers, or strings."""

    @classmethod
    def of(cls, name: str, dimensions: tuple[str, ...], values: Array, attributes: dict[str, Any]) -> Coordinate:
        return cls(name, dimensions, values.shape, attributes, functools.partial(np.asarray, values))


class ControlPoint(NamedTuple):
    row: float
    column: float
    x: float
    y: float
    z: float


class Georeference(NamedTuple):
    """Where on a map two of the image's axes lie. Row and column 0 are the outer corner of the first pixel."""

    row_axis: int
    column_axis: int
    crs: str | None
    """WKT, or a code such as "EPSG:4326"."""
    transform: tuple[float, ...] | None
    """`(a, b, c, d, e, f)`, with `x = a * column + b * row + c` and `y = d * column + e * row + f`."""
    control_points: tuple[ControlPoint, ...] = ()
    rpcs: dict[str, Any] | None = None
    """Rational polynomial coefficients, as `rasterio.rpc.RPC` takes them."""


class Card(NamedTuple):
    keyword: str
    value: Any
    comment: str = ""


class FitsHeader(NamedTuple):
    cards: tuple[Card, ...]
    """In their order, with COMMENT and HISTORY, but without those that say how the values are stored."""
    path: str | None = None
    """The file, for its other HDUs. None if the header came from a Zarr array's attributes."""
    hdu: int = 0
    has_beam_table: bool = False
    joined_beams: tuple[tuple[tuple[float, float, float], ...], ...] = ()
    """For joined files whose beams differ, the table that no file holds: by polarisation and channel, in degrees."""

    def by_keyword(self) -> dict[str, Any]:
        return {card.keyword: card.value for card in self.cards if card.keyword not in ("", "COMMENT", "HISTORY")}


FRAME_TIMES = "uneven times of the frames"
"""The key in `Description.extras` of the modified Julian dates along the first axis, if a header can't state them."""


class OwnHeader(NamedTuple):
    """A header that only an output of the same format understands. It doesn't follow a selection."""

    format: str
    content: Any


@dataclass(frozen=True)
class Description:
    name: str | None = None
    """The variable's, or the series'."""
    dimensions: tuple[str, ...] = ()
    """What the coordinates call each of the image's axes. It may be empty if there are no coordinates."""
    coordinates: tuple[Coordinate, ...] = ()
    georeference: Georeference | None = None
    fits: FitsHeader | None = None
    file_attributes: dict[str, Any] = field(default_factory=dict)
    """netCDF's global attributes with its `history`, a group's attributes, or a GeoTIFF's tags."""
    own_header: OwnHeader | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    """All else that the file says, by what a user calls it, such as "stage positions". `plan` names what is dropped."""

    def along(self, axis: int) -> Coordinate | None:
        """The coordinate that has an axis's name."""
        name = self.dimensions[axis] if self.dimensions else None
        return next((c for c in self.coordinates if c.name == name and c.dimensions == (name,)), None)


class Selected(NamedTuple):
    """What an output says of itself. The fields are those of an `Image`."""

    axes: Axes
    """With the selected labels. A voxel size is that between selected indices, and None if they are uneven."""
    attributes: dict[str, Any]
    description: Description
    """Its coordinates use the names in `axes`."""
    warnings: tuple[str, ...]


def with_values(header: FitsHeader, values: dict[str, Any]) -> FitsHeader:
    """The header with just these keywords. It keeps its order, its comments and its history."""
    before = header.by_keyword()
    kept = [
        card._replace(value=values[card.keyword]) if card.keyword in before else card
        for card in header.cards
        if card.keyword in values or card.keyword not in before
    ]
    added = [Card(keyword, value) for keyword, value in values.items() if keyword not in before]
    return header._replace(cards=(*kept, *added))
