"""Keeps what is known of an image true on another grid, such as the part that a job selects.

What can't be kept true is dropped.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from haloconv.axes.axis import Axes, Axis, label
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions import georeferencing, wcs
from haloconv.inputs.conventions.packing import PACKING, decoded
from haloconv.inputs.model.description import (
    Coordinate,
    Description,
    Georeference,
    Selected,
    with_values,
)
from haloconv.inputs.model.image import Image
from haloconv.inputs.selection.positions import turns_added
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape


def _evenly(indices: Sequence[int]) -> range | None:
    if isinstance(indices, range):
        return indices
    steps = {b - a for a, b in itertools.pairwise(indices)} or {1}
    step = steps.pop()
    return None if steps or not step else range(indices[0], indices[-1] + step, step)


def selected_step(image: Image, axis: int) -> int:
    """How many stored voxels lie between the selected ones, in a range or an even list. 1 for any other list."""
    even = _evenly(image.indices(axis))
    return even.step if even and even.step > 0 else 1


def _selection_map(image: Image, axis: int) -> AxisMap | None:
    """The map of the selected indices, if they are even. Across the stored ends of a longitude, they count on."""
    chosen = image.indices(axis)
    even = range(chosen[0], chosen[0] + len(chosen)) if axis in image.turned else _evenly(chosen)
    return None if even is None else AxisMap.of_indices(even)


def _with_labels(axis: Axis, indices: Sequence[int]) -> Axis:
    return axis._replace(labels=tuple(axis.labels[i] for i in indices)) if axis.labels else axis


def _with_spacing(axis: Axis, grid: AxisMap | None) -> Axis:
    spacing = Quantity(abs(grid.voxel_size(axis.spacing.value)), axis.spacing.unit) if axis.spacing and grid else None
    return axis._replace(spacing=spacing)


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


def _uneven_axes(axes: Axes, maps: Mapping[int, AxisMap | None]) -> str:
    return ", ".join(label(axes, axis) for axis, grid in maps.items() if grid is None)


def _follow_fits(known: Selected, maps: Mapping[int, AxisMap | None]) -> Selected:
    header = known.description.fits
    if not header or not maps:
        return known
    ndim = len(known.axes)
    by_number = {ndim - axis: grid for axis, grid in maps.items()}
    values, lost = wcs.moved_header(header.by_keyword(), by_number, ndim)
    description = dataclasses.replace(known.description, fits=with_values(header, values))
    attributes = dict(known.attributes)
    if isinstance(attributes.get("fits_header"), dict):
        attributes["fits_header"] = wcs.moved_header(attributes["fits_header"], by_number, ndim)[0]
    warnings = known.warnings
    if lost:
        names = ", ".join(label(known.axes, ndim - number) for number in sorted(lost))
        uneven = _uneven_axes(known.axes, maps)
        warnings += (
            f"A FITS header can't describe this selection, so the output's has no world coordinates along {names}."
            + (f" Select evenly spaced indices of {uneven} to keep them." if uneven else ""),
        )
    return Selected(known.axes, attributes, description, warnings)


def _with_georeference(known: Selected, georeference: Georeference | None, plane: tuple[int, int]) -> Selected:
    """The metadata with this georeference, also wherever its attributes restate one. `plane` is the map's shape."""
    restated = functools.partial(georeferencing.restated, georeference=georeference, shape=plane)
    description = dataclasses.replace(
        known.description,
        georeference=georeference,
        file_attributes=restated(known.description.file_attributes),
        coordinates=tuple(c._replace(attributes=restated(c.attributes)) for c in known.description.coordinates),
    )
    return known._replace(attributes=restated(known.attributes), description=description)


def _follow_georeference(known: Selected, shape: Shape, maps: Mapping[int, AxisMap | None]) -> Selected:
    georeference = known.description.georeference
    if not georeference or not {georeference.row_axis, georeference.column_axis} & maps.keys():
        return known
    plane = shape[georeference.row_axis], shape[georeference.column_axis]
    rows = maps.get(georeference.row_axis, AxisMap())
    columns = maps.get(georeference.column_axis, AxisMap())
    if rows and columns:
        return _with_georeference(known, georeferencing.moved(georeference, rows, columns), plane)
    warning = (
        f"The selection of {_uneven_axes(known.axes, maps)} is not evenly spaced, so the output has no map transform. "
        "Select a range to keep it."
    )
    return _with_georeference(known._replace(warnings=(*known.warnings, warning)), None, plane)


def _follow_times(known: Selected, maps: Mapping[int, AxisMap | None]) -> Selected:
    """Drop ACDD's summary of the file's times, if a time axis changes."""
    if not any(known.axes[axis].kind == "time" for axis in maps):
        return known
    stated = known.description.file_attributes
    kept = {key: value for key, value in stated.items() if not key.startswith("time_coverage_")}
    return known._replace(description=dataclasses.replace(known.description, file_attributes=kept))


def follow_grid(known: Selected, shape: Shape, maps: Mapping[int, AxisMap | None]) -> Selected:
    """An image's voxel sizes, FITS world coordinates and georeference, moved to another grid of this shape.

    `maps` has the map of each axis that changes, or None for an axis whose new voxels are not evenly spaced. Labels
    and arrays of coordinates have a value for each voxel, so the caller must make those for the new grid.
    """
    axes = tuple(_with_spacing(axis, maps[i]) if i in maps else axis for i, axis in enumerate(known.axes))
    known = _follow_times(known._replace(axes=axes), maps)
    return _follow_georeference(_follow_fits(known, maps), shape, maps)


def _follow_turns(known: Selected, shape: Shape, axis: int, turns: Array) -> Selected:
    """The metadata with whole turns added to the longitudes along an axis, and to the map's western edge."""
    known = known._replace(description=_with_turns(known.description, axis, turns))
    georeference = known.description.georeference
    if not georeference or not georeference.transform or georeference.column_axis != axis:
        return known
    a, b, west, *rest = georeference.transform
    turned = georeference._replace(transform=(a, b, west + float(turns[0]), *rest))
    return _with_georeference(known, turned, (shape[georeference.row_axis], shape[axis]))


def follow_selection(image: Image) -> Selected:
    """The metadata of an image's selected part. No voxel is read, and of the coordinates at most the longitudes."""
    shape = tuple(len(image.indices(axis)) for axis in range(len(image.axes)))
    axes = tuple(
        _with_labels(axis, image.selected[i]) if i in image.selected else axis for i, axis in enumerate(image.axes)
    )
    picked = Selected(axes, dict(image.attributes), _with_coordinates(image), ())
    known = follow_grid(picked, shape, {axis: _selection_map(image, axis) for axis in image.selected})
    for axis in image.turned:
        if (turns := turns_added(image, axis)) is not None:
            known = _follow_turns(known, shape, axis, turns)
    return known
