"""Keeps what is known of an image true for the part that a job selects. What can't be kept true is dropped."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.base.axes import Axes, Axis, label
from haloconv.base.units import Quantity
from haloconv.inputs import georeferencing, wcs_cropping
from haloconv.inputs.description import Card, Coordinate, Description, FitsHeader
from haloconv.inputs.image import Image
from haloconv.inputs.packing import PACKING, decoded
from haloconv.inputs.positions import turns_added
from haloconv_workers.core.layout import Array


class Selected(NamedTuple):
    """What an output says of itself. The fields are those of an `Image`."""

    axes: Axes
    """With the selected labels. A voxel size is that between selected indices, and None if they are uneven."""
    attributes: dict[str, Any]
    description: Description
    """Its coordinates use the names in `axes`."""
    warnings: tuple[str, ...]


def _evenly(indices: Sequence[int]) -> range | None:
    if isinstance(indices, range):
        return indices
    steps = {b - a for a, b in itertools.pairwise(indices)} or {1}
    step = steps.pop()
    return None if steps or not step else range(indices[0], indices[-1] + step, step)


def _selected_range(image: Image, axis: int) -> range | None:
    """The selected indices, if they are even. Across the stored ends of a longitude, they count on past the last."""
    chosen = image.indices(axis)
    return range(chosen[0], chosen[0] + len(chosen)) if axis in image.turned else _evenly(chosen)


def _axis(axis: Axis, indices: Sequence[int], even: range | None) -> Axis:
    spacing = Quantity(axis.spacing.value * abs(even.step), axis.spacing.unit) if axis.spacing and even else None
    return axis._replace(spacing=spacing, labels=tuple(axis.labels[i] for i in indices) if axis.labels else ())


def _take(read: Callable[[], Array], picks: dict[int, Sequence[int]]) -> Array:
    values = read()
    for axis, indices in picks.items():
        values = np.take(values, indices, axis)
    return values


def _coordinate(coordinate: Coordinate, picks: dict[str, Sequence[int]], names: dict[str, str]) -> Coordinate:
    own = {axis: picks[name] for axis, name in enumerate(coordinate.dimensions) if name in picks}
    return Coordinate(
        names.get(coordinate.name, coordinate.name),
        tuple(names.get(name, name) for name in coordinate.dimensions),
        tuple(len(own[axis]) if axis in own else n for axis, n in enumerate(coordinate.shape)),
        {key: value for key, value in coordinate.attributes.items() if not own or key != "actual_range"},
        functools.partial(_take, coordinate.read, own),
    )


def _add_turns(coordinate: Coordinate, dimension: str, turns: Array) -> Array:
    values = decoded(coordinate.read(), coordinate.attributes)
    along = turns.reshape([-1 if name == dimension else 1 for name in coordinate.dimensions])
    # The shortest decimals are taken, so that 359.9 in single precision becomes -0.1 and not -0.100006.
    moved = values.astype(str).astype(np.float64) + along
    return moved.astype(values.dtype if values.dtype.kind == "f" else np.float64)


def _with_turns(description: Description, axis: int, turns: Array) -> Description:
    """The description with whole turns added to the longitudes along an axis, and to their bounds."""
    if (longitude := description.along(axis)) is None:
        return description
    coordinates = tuple(
        own._replace(
            attributes={key: value for key, value in own.attributes.items() if key not in (*PACKING, "actual_range")},
            read=functools.partial(_add_turns, own, longitude.name, turns),
        )
        if own.name in (longitude.name, longitude.attributes.get("bounds"))
        else own
        for own in description.coordinates
    )
    return dataclasses.replace(description, coordinates=coordinates)


def _with_coordinates(image: Image) -> Description:
    description = image.description
    names = {stored: axis.name or stored for stored, axis in zip(description.dimensions, image.axes)}
    picks = {name: image.selected[i] for i, name in enumerate(description.dimensions) if i in image.selected}
    coordinates = tuple(_coordinate(coordinate, dict(picks), names) for coordinate in description.coordinates)
    return dataclasses.replace(description, dimensions=tuple(names.values()), coordinates=coordinates)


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


def follow_selection(image: Image) -> Selected:
    """No value of the image is read, and of its coordinates at most the longitudes."""
    ndim = len(image.axes)
    ranges = {axis: _selected_range(image, axis) for axis in image.selected}
    axes = tuple(
        _axis(axis, image.selected[i], ranges[i]) if i in ranges else axis for i, axis in enumerate(image.axes)
    )
    uneven = ", ".join(label(image.axes, axis) for axis, indices in ranges.items() if indices is None)
    attributes = dict(image.attributes)
    description = _with_coordinates(image)
    turns = {axis: added for axis in image.turned if (added := turns_added(image, axis)) is not None}
    for axis, added in turns.items():
        description = _with_turns(description, axis, added)
    warnings = []

    if description.fits and ranges:
        by_number = {ndim - axis: indices for axis, indices in ranges.items()}
        values, lost = wcs_cropping.moved_header(description.fits.by_keyword(), by_number, ndim)
        description = dataclasses.replace(description, fits=with_values(description.fits, values))
        if isinstance(attributes.get("fits_header"), dict):
            attributes["fits_header"] = wcs_cropping.moved_header(attributes["fits_header"], by_number, ndim)[0]
        if lost:
            names = ", ".join(label(image.axes, ndim - number) for number in sorted(lost))
            warnings.append(
                f"A FITS header can't describe this selection, so the output's has no world coordinates along {names}."
                + (f" Select evenly spaced indices of {uneven} to keep them." if uneven else "")
            )

    if (place := description.georeference) and {place.row_axis, place.column_axis} & ranges.keys():
        rows = _selected_range(image, place.row_axis)
        columns = _selected_range(image, place.column_axis)
        moved = georeferencing.moved(place, rows, columns) if rows and columns else None
        if moved and moved.transform and place.column_axis in turns:
            a, b, west, *rest = moved.transform
            moved = moved._replace(transform=(a, b, west + float(turns[place.column_axis][0]), *rest))
        shape = len(image.indices(place.row_axis)), len(image.indices(place.column_axis))
        restated = functools.partial(georeferencing.restated, place=moved, shape=shape)
        attributes = restated(attributes)
        description = dataclasses.replace(
            description,
            georeference=moved,
            file_attributes=restated(description.file_attributes),
            coordinates=tuple(c._replace(attributes=restated(c.attributes)) for c in description.coordinates),
        )
        if moved is None:
            warnings.append(
                f"The selection of {uneven} is not evenly spaced, so the output has no map transform. "
                "Select a range to keep it."
            )
    return Selected(axes, attributes, description, tuple(warnings))
