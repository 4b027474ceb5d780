"""Gives CF coordinates and their bounds a value for each voxel of another grid, such as a binned one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from haloconv.inputs.conventions.cf_axes import is_longitude
from haloconv.inputs.conventions.packing import PACKING, decoded
from haloconv.inputs.model.description import Coordinate, Selected
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape

_TURN = 360
_ENDS = "bnds"
"""The dimension that CF's examples give to the two ends of a cell."""


def interpolated(values: Array, indices: Array, axis: int = 0) -> Array:
    """Values at fractional indices along an axis, on straight lines between neighbours and beyond the ends."""
    last = values.shape[axis] - 1
    below = np.clip(np.floor(indices).astype(np.intp), 0, max(0, last - 1))
    low = np.take(values, below, axis)
    high = np.take(values, np.minimum(below + 1, last), axis)
    shares = (indices - below).reshape([-1 if other == axis else 1 for other in range(values.ndim)])
    moved: Array = low + (high - low) * shares
    return moved


class Cells(NamedTuple):
    """The voxels of a new grid along one axis, by the old indices of their first and last voxels."""

    firsts: Array
    lasts: Array

    @classmethod
    def of(cls, grid: AxisMap, length: int, old_length: int, stays_even: bool) -> Cells:
        """A last cell that is cut short counts as whole if the grid `stays_even`, and else ends with the old axis."""
        firsts = grid.offset + grid.scale * np.arange(length, dtype=np.float64)
        lasts = firsts + grid.scale - 1
        return cls(firsts, lasts if stays_even else np.minimum(lasts, old_length - 1))

    @property
    def centres(self) -> Array:
        return (self.firsts + self.lasts) / 2


def _numbers(coordinate: Coordinate, is_angle: bool) -> Array:
    """A coordinate's values for arithmetic. Longitudes run on without a jump, and dates stay dates."""
    values = decoded(coordinate.read(), coordinate.attributes)
    if values.dtype.kind in "mM":
        return values.astype(np.promote_types(values.dtype, f"{values.dtype.kind}8[ms]"))
    values = values.astype(np.float64)
    for axis in range(values.ndim) if is_angle and np.isfinite(values).all() else ():
        values = np.unwrap(values, period=_TURN, axis=axis)
    return values


def _with_values(coordinate: Coordinate, values: Array, **more: Any) -> Coordinate:
    attributes = {key: value for key, value in coordinate.attributes.items() if key not in PACKING}
    return Coordinate.of(coordinate.name, coordinate.dimensions, values, attributes | more)


def _at_centres(coordinate: Coordinate, cells: Mapping[str, Cells]) -> Array:
    values = _numbers(coordinate, is_longitude(coordinate))
    for axis, name in enumerate(coordinate.dimensions):
        if name in cells:
            values = interpolated(values, cells[name].centres, axis)
    return values


def _ends(starts: Array, stops: Array, cells: Cells) -> Array:
    return np.stack([interpolated(starts, cells.firsts), interpolated(stops, cells.lasts)], axis=-1)


def _moved(
    coordinate: Coordinate, bounds: Coordinate | None, cells: Mapping[str, Cells], needs_bounds: bool
) -> Iterator[Coordinate]:
    """A coordinate on the new grid, and then its bounds. Only a 1-D coordinate keeps bounds, or gets them."""
    centres = _at_centres(coordinate, cells)
    along = cells[coordinate.dimensions[0]] if len(coordinate.dimensions) == 1 else None
    if along and bounds and bounds.shape[1:] == (2,):
        old = _numbers(bounds, is_longitude(coordinate))
        yield _with_values(coordinate, centres)
        yield _with_values(bounds, _ends(old[:, 0], old[:, 1], along))
    elif along and needs_bounds:
        old = _numbers(coordinate, is_longitude(coordinate))
        name = f"{coordinate.name}_{_ENDS}"
        yield _with_values(coordinate, centres, bounds=name)
        yield Coordinate.of(name, (*coordinate.dimensions, _ENDS), _ends(old, old, along), {})
    else:
        yield _with_values(coordinate, centres)


def _bounds_name(coordinate: Coordinate) -> str:
    return str(coordinate.attributes.get("bounds") or coordinate.attributes.get("climatology"))


def follow_coordinates(known: Selected, old_shape: Shape, shape: Shape, maps: Mapping[int, AxisMap]) -> Selected:
    """The description with its coordinates on another grid. `maps` has the map of each axis that changes.

    Labels, and coordinates that are not numbers, have no value between their entries, so they are dropped. Where a
    reduction or a bin of time has merged entries, new bounds say which ones, as a time mean needs.
    """
    description = known.description
    axes = tuple(axis._replace(labels=()) if i in maps else axis for i, axis in enumerate(known.axes))
    cells = {}
    merged = set()
    for axis, name in enumerate(description.dimensions):
        if grid := maps.get(axis):
            is_space = axes[axis].kind == "space" and shape[axis] > 1
            cells[name] = Cells.of(grid, shape[axis], old_shape[axis], is_space or grid.scale < 1)
            if grid.scale > 1 and not is_space:
                merged.add(name)
    by_name = {coordinate.name: coordinate for coordinate in description.coordinates}
    bounds = {name: by_name.get(_bounds_name(coordinate)) for name, coordinate in by_name.items()}
    all_bounds = {own.name for own in bounds.values() if own}
    coordinates: list[Coordinate] = []
    for coordinate in description.coordinates:
        if not cells.keys() & coordinate.dimensions:
            coordinates.append(coordinate)
        elif coordinate.name not in all_bounds and coordinate.read().dtype.kind in "iufmM":
            coordinates += _moved(coordinate, bounds[coordinate.name], cells, coordinate.name in merged)
    return known._replace(axes=axes, description=dataclasses.replace(description, coordinates=tuple(coordinates)))
