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


def _axis(axis: Axis, indices: Sequence[int]) -> Axis:
    even = _evenly(indices)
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
    """No value of the image or of a coordinate is read."""
    ndim = len(image.axes)
    axes = tuple(_axis(axis, image.selected[i]) if i in image.selected else axis for i, axis in enumerate(image.axes))
    ranges = {axis: _evenly(indices) for axis, indices in image.selected.items()}
    uneven = ", ".join(label(image.axes, axis) for axis, indices in ranges.items() if indices is None)
    attributes = dict(image.attributes)
    description = _with_coordinates(image)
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
        rows = _evenly(image.indices(place.row_axis))
        columns = _evenly(image.indices(place.column_axis))
        moved = georeferencing.moved(place, rows, columns) if rows and columns else None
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
