"""What CF coordinates say of an image's axes: which are space, their voxel sizes, and where they lie on a map."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes, Axis, apart_from_map, even_step, kind_of_name
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.inputs.conventions import earth, georeferencing
from haloconv.inputs.conventions.dates import time_step
from haloconv.inputs.conventions.packing import decoded
from haloconv.inputs.model.description import Coordinate, Description, Georeference
from haloconv.inputs.model.image import Image
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape

_GEOGRAPHIC = {
    "X": (re.compile(r"degrees?_?e(ast)?", re.IGNORECASE), ("lon", "longitude", "grid_longitude", "rlon")),
    "Y": (re.compile(r"degrees?_?n(orth)?", re.IGNORECASE), ("lat", "latitude", "grid_latitude", "rlat")),
}
"""The units and the names of longitude and latitude."""
_NOT_SPACE = ("time", "frequency", "pressure")
_SMALLEST_MAP_UNIT = 0.3
"""In metres. Coordinates in feet, metres or kilometres are a map's, and those in millimetres are not."""


def _geographic(name: str, attributes: Mapping[str, Any]) -> str | None:
    """X for a longitude, and Y for a latitude."""
    for letter, (units, names) in _GEOGRAPHIC.items():
        if units.fullmatch(str(attributes.get("units"))) or name.lower() in names:
            return letter
        if attributes.get("standard_name") in names:
            return letter
    return None


def is_longitude(coordinate: Coordinate) -> bool:
    return _geographic(coordinate.name, coordinate.attributes) == "X"


def unit_of(coordinate: Coordinate) -> str | None:
    unit = coordinate.attributes.get("units")
    return unit if isinstance(unit, str) else "degree" if _geographic(coordinate.name, coordinate.attributes) else None


def _holds_dates(values: Array) -> bool:
    """NumPy's dates and durations, or cftime's, pandas's and Python's."""
    is_object = values.dtype.kind == "O" and values.size > 0
    return values.dtype.kind in "Mm" or (is_object and any(hasattr(values[0], name) for name in ("year", "days")))


def _is_rotated(coordinate: Coordinate) -> bool:
    return coordinate.name == "rlat" or coordinate.attributes.get("standard_name") == "grid_latitude"


def _on_earth(axis: Axis, coordinate: Coordinate, values: Array, mapping: Mapping[str, Any]) -> Axis:
    """The axis with its position on the Earth, if its coordinate is a latitude or a longitude."""
    unit = unit_of(coordinate) or ""
    direction = _geographic(coordinate.name, coordinate.attributes)
    if direction == "Y":
        return earth.as_latitude(axis, values, unit, earth.cf_ellipsoid(mapping, _is_rotated(coordinate)))
    return earth.as_longitude(axis, values, unit) if direction == "X" else axis


def _axis(axis: Axis, coordinate: Coordinate, mapping: Mapping[str, Any]) -> Axis:
    attributes = coordinate.attributes
    values = decoded(coordinate.read(), attributes)
    unit = unit_of(coordinate) or ""
    is_duration = str(attributes.get("dtype")).startswith("timedelta")
    if _holds_dates(values) or is_duration or " since " in unit or attributes.get("axis") == "T":
        return axis.taken_as("time")._replace(spacing=time_step(values, unit) or axis.spacing, labels=(), assumed=None)
    if values.dtype.kind in "SUTO":
        labels = tuple(
            item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in values.tolist()
        )
        kind = "channel" if axis.kind == "space" else axis.kind
        return axis.taken_as(kind)._replace(spacing=None, labels=labels, assumed=None)

    if is_longitude(coordinate):
        values = earth.unwrapped(values, unit)
    falls = values.dtype.kind in "iuf" and values.size > 1 and bool(values[-1] < values[0])
    axis = _on_earth(axis._replace(falls=falls), coordinate, values, mapping)
    measure = lookup_unit(unit)
    step = even_step(values) if measure else None
    if step:
        axis = axis.with_spacing(Quantity(abs(step), unit))
    if standard := kind_of_name(attributes.get("standard_name")):
        return axis.taken_as(standard if axis.may_be_space else axis.kind)._replace(assumed=None)
    if axis.kind == "space" and measure and measure[0] in _NOT_SPACE:
        return axis.taken_as("time" if measure[0] == "time" else "channel")._replace(assumed=f"it is in {unit}")
    return axis


def _map_axes(axes: Axes, description: Description) -> set[int]:
    """The axes along which longitude and latitude vary, if there are both."""
    found: dict[str | None, set[str]] = {}
    for name in description.dimensions:
        found.setdefault(_geographic(name, {}), set()).add(name)
    for coordinate in description.coordinates:
        found.setdefault(_geographic(coordinate.name, coordinate.attributes), set()).update(coordinate.dimensions)
    names = found.get("X", set()) | found.get("Y", set()) if found.get("X") and found.get("Y") else set()
    return {i for i, name in enumerate(description.dimensions) if name in names and axes[i].kind == "space"}


def _coordinate_axes(axes: Axes, description: Description, attributes: Mapping[str, Any]) -> Axes:
    """The axes with the kinds and voxel sizes that their coordinates give them. Raises JobError."""
    mapping = _grid_mapping(description, attributes)
    axes = tuple(_axis(axis, own, mapping) if (own := description.along(i)) else axis for i, axis in enumerate(axes))
    if horizontal := _map_axes(axes, description):
        return apart_from_map(axes, horizontal, "latitude and longitude")
    return axes


def _direction(description: Description, axis: int) -> str | None:
    """X or Y."""
    name = description.dimensions[axis]
    attributes = own.attributes if (own := description.along(axis)) else {}
    for letter in "XY":
        is_projected = str(attributes.get("standard_name")).startswith(f"projection_{letter.lower()}")
        if is_projected or letter in (attributes.get("axis"), name.upper(), _geographic(name, attributes)):
            return letter
    return None


class MapCoordinates(NamedTuple):
    """The positions of a map's rows and columns, which may be uneven. They are in degrees or in metres."""

    axes: tuple[int, int]
    y: Array
    x: Array
    is_geographic: bool
    """Whether they are true latitudes and longitudes, and not those about a rotated pole."""


def map_coordinates(description: Description) -> MapCoordinates | None:
    """The coordinates along x and y, if they are a map's by their names or units."""
    directions = [_direction(description, axis) for axis in range(len(description.dimensions))]
    if directions.count("X") != 1 or directions.count("Y") != 1:
        return None
    axes = directions.index("Y"), directions.index("X")
    found = []
    is_geographic = True
    for axis in axes:
        if (own := description.along(axis)) is None:
            return None
        measure, size = lookup_unit(unit_of(own) or "") or (None, 0.0)
        is_angle = measure == "angle" and _geographic(own.name, own.attributes) is not None
        values = decoded(own.read(), own.attributes)
        if not (is_angle or (measure == "length" and size >= _SMALLEST_MAP_UNIT)) or values.dtype.kind not in "iuf":
            return None
        found.append(values.astype(np.float64) * size)
        is_geographic &= is_angle and not _is_rotated(own)
    return MapCoordinates(axes, found[0], found[1], is_geographic)


def _grid_mapping(description: Description, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of the variable that describes the map projection."""
    named = [*str(attributes.get("grid_mapping", "")).replace(":", " ").split()[:1], "spatial_ref", "crs"]
    scalars = {c.name: c.attributes for c in description.coordinates}
    return next((scalars[name] for name in named if name in scalars), {})


def _crs(stated: Mapping[str, Any]) -> str | None:
    """In the words of CF, GDAL, GeoZarr or rioxarray."""
    gdal = stated.get("_CRS")
    code = stated.get("proj:epsg")
    keys = ("crs_wkt", "spatial_ref", "proj:wkt2", "proj:code", "crs")
    texts = [*map(stated.get, keys), gdal.get("wkt") if isinstance(gdal, dict) else None, code and f"EPSG:{code}"]
    return next((text for text in texts if isinstance(text, str) and text), None)


def _stated_transform(stated: Mapping[str, Any]) -> tuple[float, ...] | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if "GeoTransform" in stated:
            c, a, b, f, d, e = map(float, str(stated["GeoTransform"]).split())
            return a, b, c, d, e, f
        a, b, c, d, e, f = map(float, (stated.get("spatial:transform") or stated["proj:transform"])[:6])
        back = -0.5 if stated.get("spatial:registration") == "node" else 0
        return georeferencing.shifted((a, b, c, d, e, f), back, back)
    return None


def _edge_and_step(coordinate: Coordinate) -> tuple[float, float] | None:
    values = decoded(coordinate.read(), coordinate.attributes)
    if (step := even_step(values)) is None:
        return None
    # Projections are in metres, where their coordinates may be in kilometres.
    factor = 1000 if lookup_unit(unit_of(coordinate) or "") == lookup_unit("km") else 1
    return (float(values[0]) - step / 2) * factor, step * factor


def _georeference(description: Description, attributes: Mapping[str, Any]) -> Georeference | None:
    mapping = _grid_mapping(description, attributes)
    stated = {**description.file_attributes, **attributes, **mapping}
    directions = [_direction(description, axis) for axis in range(len(description.dimensions))]
    if isinstance(named := stated.get("spatial:dimensions"), list) and len(named) == 2:
        directions = [dict(zip(map(str, named), "YX")).get(name) for name in description.dimensions]
    if directions.count("X") != 1 or directions.count("Y") != 1:
        return None
    rows, columns = directions.index("Y"), directions.index("X")
    y, x = description.along(rows), description.along(columns)
    crs = _crs(stated)
    transform = _stated_transform(stated)
    is_geographic = x and y and _geographic(x.name, x.attributes) and _geographic(y.name, y.attributes)
    projection = mapping.get("grid_mapping_name", "latitude_longitude" if is_geographic else None)
    if not (crs or transform or projection):
        return None
    # xarray leaves a stated transform as it was when it cuts an array, so the coordinates count for more.
    if x and y and min(x.shape + y.shape) > 1 and not (transform and (transform[1] or transform[3])):
        across, down = _edge_and_step(x), _edge_and_step(y)
        transform = (across[1], 0.0, across[0], 0.0, down[1], down[0]) if across and down else None
    if (
        crs is None
        and projection == "latitude_longitude"
        and x
        and x.attributes.get("standard_name") != "grid_longitude"
    ):
        crs = "EPSG:4326"
    return Georeference(rows, columns, crs, transform) if transform else None


def _at_scalar_latitude(axes: Axes, description: Description, mapping: Mapping[str, Any]) -> Axes:
    """The axes of a section along a parallel, whose latitude is a coordinate without a dimension."""
    latitudes = [own for own in description.coordinates if _geographic(own.name, own.attributes) == "Y"]
    if len(latitudes) != 1 or (own := latitudes[0]).shape:
        return axes
    latitude = np.asarray(decoded(np.asarray(own.read()).reshape(1), own.attributes))
    ellipsoid = earth.cf_ellipsoid(mapping, _is_rotated(own))
    return tuple(earth.along_one_parallel(axis, latitude, unit_of(own) or "", ellipsoid) for axis in axes)


def with_scale_checked(
    axes: Axes, description: Description, attributes: Mapping[str, Any], indices: Sequence[Sequence[int]]
) -> Axes:
    """The axes without distances, if the map's metres are far from the ground's anywhere among these indices."""
    return earth.with_scale_checked(axes, description.georeference, _grid_mapping(description, attributes), indices)


def mapped_axes(
    axes: Axes, shape: Shape, description: Description, attributes: Mapping[str, Any]
) -> tuple[Axes, Georeference | None]:
    """The axes and the map that a variable's coordinates and attributes mean. Raises JobError."""
    axes = _coordinate_axes(axes, description, attributes)
    if georeference := _georeference(description, attributes):
        axes = georeferencing.with_pixel_sizes(axes, georeference, shape, _grid_mapping(description, attributes))
        axes = apart_from_map(axes, {georeference.row_axis, georeference.column_axis}, "a map's axes")
    if found := map_coordinates(description):
        axes = tuple(axis._replace(is_on_map=True) if i in found.axes else axis for i, axis in enumerate(axes))
    horizontal = _map_axes(axes, description)
    unplaced = {i for i in horizontal if not (axes[i].spacing or axes[i].is_on_earth or axes[i].unmeasured)}
    axes = earth.unmeasured(axes, unplaced, "it has no latitudes or longitudes of its own.")
    return _at_scalar_latitude(axes, description, _grid_mapping(description, attributes)), georeference


def with_coordinates(image: Image) -> Image:
    """The image with the axes and the map that its coordinates and attributes mean. Raises JobError."""
    axes, georeference = mapped_axes(image.axes, image.array.shape, image.description, image.attributes)
    description = dataclasses.replace(image.description, georeference=georeference)
    return dataclasses.replace(image, axes=axes, description=description)


def plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold, with one value in place of a list of one, as netCDF4 gives them."""
    found: dict[str, Any] = {}
    for key, given in attributes.items():
        if type(given) is str:
            found[str(key)] = given.rstrip("\0")
            continue
        with contextlib.suppress(TypeError, ValueError):
            value = np.asarray(given)
            if value.dtype.kind == "O" and value.size and all(isinstance(item, str) for item in value.flat):
                value = value.astype(str)
            if value.dtype.kind == "S":
                value = np.char.decode(value, "utf-8", "replace")
            if value.dtype.kind in "biuU" or (value.dtype.kind == "f" and np.isfinite(value).all()):
                found[str(key)] = value.item() if value.size == 1 else value.tolist()
    return found
