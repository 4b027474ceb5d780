"""Joins the variables of netCDF files and xarray stores by their CF coordinates. Faults are JobErrors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from haloconv.axes.axis import named_axes
from haloconv.axes.value_units import conversion_factor
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.cf_axes import with_coordinates
from haloconv.inputs.conventions.dates import Calendar
from haloconv.inputs.conventions.packing import PACKING, decoded
from haloconv.inputs.formats.pieces import in_common
from haloconv.inputs.joining.members import BY_INDEX, disagreement
from haloconv.inputs.model.description import Coordinate, Description
from haloconv.inputs.model.image import Image
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_SAME_POSITION = 0.01
"""Coordinates agree if they differ by less than this share of their step, beside the rounding of their dtype."""
_MOST_FOR_AN_INDEX = 4096
"""A coordinate with more values for each joined index, such as a map of latitudes for each time, is not copied."""
_GREGORIAN = ("standard", "gregorian", "proleptic_gregorian")
_CALENDARS = {**dict.fromkeys(_GREGORIAN, "standard"), "365_day": "noleap", "366_day": "all_leap"}
"""The calendars that are the same as another, at least since 1582."""


def _measure(description: Description, coordinate: Coordinate) -> Calendar:
    """A coordinate's units, with its calendar if it counts dates. Bounds have those of their own coordinate."""
    bounded = (
        c for c in description.coordinates if coordinate.name in map(c.attributes.get, ("bounds", "climatology"))
    )
    attributes = next(bounded, coordinate).attributes | coordinate.attributes
    return Calendar(str(attributes.get("units", "")), str(attributes.get("calendar", "standard")).lower())


def _converted(values: Array, measure: Calendar, wanted: Calendar) -> Array | None:
    """The values in other units, or None if they don't convert."""
    if measure == wanted:
        return values
    if " since " in measure.units and " since " in wanted.units:
        is_same_calendar = len({_CALENDARS.get(own.name, own.name) for own in (measure, wanted)}) == 1
        return wanted.numbers_from(measure, values) if is_same_calendar else None
    factor = conversion_factor(measure.units, wanted.units)
    return values * np.float64(factor) if factor and math.isfinite(factor) else None


def _agree(first: Array, other: Array) -> bool:
    if first.shape != other.shape or first.dtype.kind not in "iuf" or other.dtype.kind not in "iuf":
        return np.array_equal(first, other)
    if np.array_equal(first, other):
        return True
    values = first.astype(np.float64)
    finite = values[np.isfinite(values)]
    step = float(np.median(np.abs(np.diff(finite)))) if finite.size > 1 else 0
    rounding = max((np.finfo(own.dtype).eps for own in (first, other) if own.dtype.kind == "f"), default=0)
    return np.allclose(values, other, rtol=rounding, atol=_SAME_POSITION * step, equal_nan=True)


def _is_grid_mapping(coordinate: Coordinate) -> bool:
    return not {"grid_mapping_name", "crs_wkt", "spatial_ref"}.isdisjoint(coordinate.attributes)


class CfJoiner:
    """Coordinates along the joined dimension are joined too. Those along other dimensions must agree.

    A scalar coordinate that differs between the files, such as a forecast's start, becomes one along that dimension.
    """

    def __init__(self, path: str, first: Image, name: str, compares_grids: bool) -> None:
        self._path = path
        self._first = first
        description = first.description
        named = [own for own in description.coordinates if len(own.dimensions) <= 1 and not _is_grid_mapping(own)]
        along = next((own for own in named if own.name.lower() == name.lower()), None)
        if along is None or not set(along.dimensions) <= set(description.dimensions):
            known = f"Its coordinates are {', '.join(own.name for own in named)}." if named else "Leave join out."
            raise JobError(f'{path} has no coordinate "{name}" to be joined by.', known)
        self._name = along.name
        self._dimension = (*along.dimensions, along.name)[0]
        self.axis = description.dimensions.index(self._dimension) if along.dimensions else None
        self._file_attributes = description.file_attributes
        self._gathered: dict[str, list[Array]] = {}
        """For each coordinate that may differ between the files, its values in each."""
        self._compared: dict[str, Array] = {}
        self._coordinates = {own.name: own for own in description.coordinates if not self._is_too_large(own)}
        for own in self._coordinates.values():
            if _is_grid_mapping(own):
                continue
            if self._dimension in own.dimensions or set(own.dimensions).isdisjoint(description.dimensions):
                self._gathered[own.name] = []
            elif compares_grids:
                self._compared[own.name] = self._values(path, description, own.name)

    def _is_too_large(self, coordinate: Coordinate) -> bool:
        others = [n for dimension, n in zip(coordinate.dimensions, coordinate.shape) if dimension != self._dimension]
        return self._dimension in coordinate.dimensions and math.prod(others) > _MOST_FOR_AN_INDEX

    def _values(self, path: str, description: Description, name: str) -> Array:
        """A coordinate's values in one file, in the first file's units."""
        first = self._coordinates[name]
        own = next((own for own in description.coordinates if own.name == name), None)
        if own is None or own.dimensions != first.dimensions:
            raise disagreement(self._path, path, f"only the first has the coordinate {name} in this form")
        measure, wanted = _measure(description, own), _measure(self._first.description, first)
        if (values := _converted(decoded(np.asarray(own.read()), own.attributes), measure, wanted)) is None:
            raise disagreement(self._path, path, f"their {name} has units or calendars that don't convert")
        return values

    def _check_meaning(self, path: str, image: Image) -> None:
        first = self._first
        if image.description.name != first.description.name:
            names = f"{first.description.name} and {image.description.name}"
            raise disagreement(self._path, path, f"they hold the variables {names}", "Set input.variable.")
        units = [str(own.attributes.get("units", "")) for own in (first, image)]
        if units[0] != units[1] and conversion_factor(*units) != 1:
            raise disagreement(self._path, path, f'their values are in "{units[0]}" and in "{units[1]}"')
        mappings = [
            [own.attributes | {"GeoTransform": None} for own in file.description.coordinates if _is_grid_mapping(own)]
            for file in (first, image)
        ]
        if self._compared and mappings[0] != mappings[1]:
            raise disagreement(self._path, path, "their grid mappings differ", BY_INDEX)

    def add(self, path: str, image: Image) -> Array:
        self._check_meaning(path, image)
        for name, values in self._compared.items():
            if not _agree(values, self._values(path, image.description, name)):
                raise disagreement(self._path, path, f"their coordinate {name} differs", BY_INDEX)
        for name, gathered in self._gathered.items():
            gathered.append(self._values(path, image.description, name))
        self._file_attributes = in_common(self._file_attributes, image.description.file_attributes)
        values = self._gathered[self._name][-1].reshape(-1)
        if values.dtype.kind not in "iuf":
            raise JobError(f"{self._name} in {path} holds no numbers, and so has no order.", "Join by another name.")
        return values

    def shown(self, value: float) -> str:
        measure = _measure(self._first.description, self._coordinates[self._name])
        return measure.text(float(value)) if " since " in measure.units else f"{value:.10g} {measure.units}".strip()

    def _joined(self, coordinate: Coordinate, parts: Sequence[Array], lengths: Sequence[int]) -> Coordinate:
        attributes = {key: value for key, value in coordinate.attributes.items() if key not in PACKING}
        dimensions = coordinate.dimensions
        if self._dimension in dimensions:
            values = np.concatenate(parts, dimensions.index(self._dimension))
            return Coordinate.of(coordinate.name, dimensions, values, attributes)
        if coordinate.name != self._name and all(_agree(parts[0], part) for part in parts):
            return coordinate
        return Coordinate.of(coordinate.name, (self._dimension, *dimensions), np.repeat(parts, lengths, 0), attributes)

    def described(self, image: Image, order: Sequence[int]) -> Image:
        first = self._first.description
        lengths = [self._gathered[self._name][number].size for number in order]
        coordinates = self._coordinates | {
            name: self._joined(self._coordinates[name], [parts[number] for number in order], lengths)
            for name, parts in self._gathered.items()
        }
        new = (self._dimension,) if self.axis is None else ()
        too_large = filter(self._is_too_large, first.coordinates)
        extras = first.extras | {f"coordinate {own.name}": own.shape for own in too_large}
        if cf.UNLIMITED in extras:
            extras[cf.UNLIMITED] = tuple(axis + len(new) for axis in extras[cf.UNLIMITED])
        dimensions = (*new, *first.dimensions)
        stated = dict(self._file_attributes)
        if len(order) > 1 and " since " in _measure(first, self._coordinates[self._name]).units:
            # Daily files agree that each lasts a day, but their series lasts longer.
            stated.pop("time_coverage_duration", None)
        description = Description(
            first.name, dimensions, tuple(coordinates.values()), file_attributes=stated, extras=extras
        )
        # The units may be spelled in several ways, and the names of coordinates may come in any order.
        kept = {key: self._first.attributes[key] for key in ("units", "coordinates") if key in self._first.attributes}
        axes = named_axes(dimensions, len(dimensions))
        image = dataclasses.replace(image, axes=axes, attributes=image.attributes | kept, description=description)
        return with_coordinates(image)
