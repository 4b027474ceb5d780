"""Finds out where the voxels of an extra input lie on the input, if the two have different grids.

The best evidence that both images have decides each axis: a map or the sky, then coordinates, then voxel sizes, and
last the extent. The answer is a scale and a shift for each axis. Reprojection is the job of other tools.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.axes.axis import label
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions import projections
from haloconv.inputs.conventions.cf_axes import is_longitude, unit_of
from haloconv.inputs.conventions.fits_axes import sky_system
from haloconv.inputs.conventions.origins import stored_origin
from haloconv.inputs.conventions.packing import decoded
from haloconv.inputs.model.image import Image
from haloconv.inputs.selection.same_grid import SAME_PLACE, is_calibration, map_of
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.layout import Array

_SAMPLES = 17
"""The number of pixels that are located along each axis of a map or of the sky."""
_STRAIGHT = 0.05
"""How far a voxel may lie from where a scale and a shift put it, in voxels of the coarser grid."""
_ROUNDING = 0.01
"""A scale or a shift is rounded to half voxels of the finer grid, if that moves no voxel by more than this."""
_TURN = 360


class _Points(NamedTuple):
    """Some voxels of the extra input along one axis."""

    own: Array
    """Their indices in the extra input's selection."""
    on_input: Array
    """The fractional indices of their centres in the input's stored array."""


def _indices_at(coordinates: Array, values: Array) -> Array:
    """The fractional indices at which coordinates have these values. They are NaN unless the coordinates are sorted."""
    if len(coordinates) > 1 and coordinates[0] > coordinates[-1]:
        coordinates, values = -coordinates, -values
    if len(coordinates) < 2 or not (np.diff(coordinates) > 0).all():
        return np.full(values.shape, np.nan)
    below = np.clip(np.searchsorted(coordinates, values) - 1, 0, len(coordinates) - 2)
    indices: Array = below + (values - coordinates[below]) / np.diff(coordinates)[below]
    return indices


def _turned_toward(longitudes: Array, middle: float) -> Array:
    """Longitudes without a jump, moved by whole turns to lie around `middle`."""
    for axis in range(longitudes.ndim):
        longitudes = np.unwrap(longitudes, period=_TURN, axis=axis)
    turned: Array = longitudes + _TURN * np.round((middle - longitudes.mean()) / _TURN)
    return turned


def _lattice(extra: Image, axes: Sequence[int]) -> tuple[list[Array], list[Array]]:
    """A lattice of pixels on two axes: their indices in the selection, and in the stored array."""
    along = [np.linspace(0, len(extra.indices(axis)) - 1, _SAMPLES).round().astype(np.intp) for axis in axes]
    stored = [np.array([extra.indices(axis)[index] for index in own]) for axis, own in zip(axes, along)]
    return list(np.meshgrid(*along, indexing="ij")), list(np.meshgrid(*stored, indexing="ij"))


def _on_map(image: Image, extra: Image, paired: Mapping[int, int]) -> dict[int, _Points]:
    own, other = map_of(image.description), map_of(extra.description)
    if not own or not other:
        return {}
    if any(paired.get(axis, twin) != twin for axis, twin in zip(own.axes, other.axes)):
        raise JobError("Its rows and columns are not paired with those of the input's map.")
    selected, stored = _lattice(extra, other.axes)
    x, y = other.locate(*stored)
    if own.crs and other.crs and own.crs != other.crs and (change := projections.transformer(other.crs, own.crs)):
        x, y = change.transform(x, y)
    rows, columns = (np.arange(image.array.shape[axis]) for axis in own.axes)
    along_x, along_y = own.locate(0 * columns, columns)[0], own.locate(rows, 0 * rows)[1]
    if own.is_geographic:
        along_x = np.unwrap(along_x, period=_TURN)
        x = _turned_toward(x, along_x.mean())
    georeference = image.description.georeference
    if georeference and georeference.transform:
        a, b, west, d, e, north = georeference.transform
        found = np.einsum("ij,j...", np.linalg.inv([[b, a], [e, d]]), np.array([x - west, y - north])) - 0.5
        on_input = list(np.moveaxis(found, -1, 0))
    else:
        on_input = [_indices_at(along_y, y), _indices_at(along_x, x)]
    return dict(zip(own.axes, map(_Points, selected, on_input)))


def _on_sky(image: Image, extra: Image, paired: Mapping[int, int]) -> dict[int, _Points]:
    header, other_header = image.description.fits, extra.description.fits
    if not header or not other_header or is_calibration(other_header):
        return {}
    try:
        axes, system = sky_system(header.by_keyword(), len(image.axes))
        other_axes, other_system = sky_system(other_header.by_keyword(), len(extra.axes))
        twins = [paired[axis] for axis in axes]
        selected, stored = _lattice(extra, twins)
        world = other_system.pixel_to_world(*(stored[twins.index(axis)] for axis in other_axes))
        # astropy gives a list for a frame that it doesn't know.
        on_input = system.world_to_pixel(*world) if isinstance(world, list) else system.world_to_pixel(world)
    except (ValueError, KeyError, MemoryError):
        # A header without a WCS that astropy can use is no evidence. wcslib reports some faults as MemoryError.
        return {}
    return dict(zip(axes, map(_Points, selected, on_input)))


def _by_coordinates(image: Image, extra: Image, axis: int, twin: int) -> _Points | None:
    own, other = image.description.along(axis), extra.description.along(twin)
    if own is None or other is None:
        return None
    here, there = (decoded(coordinate.read(), coordinate.attributes) for coordinate in (own, other))
    there = there[np.array(extra.indices(twin))]
    indices = np.arange(len(there))
    units = [unit_of(coordinate) or "" for coordinate in (own, other)]
    is_same_unit = units[0] == units[1] or not all(units)
    factor = 1 if is_same_unit else Quantity(1, units[1]).in_units_of(Quantity(1, units[0]))
    if factor == 1 and np.array_equal(here, there):
        return _Points(indices, indices)
    if here.dtype.kind == there.dtype.kind and here.dtype.kind in "mM":
        here, there = ((dates - here[0]) / np.timedelta64(1, "s") for dates in (here, there))
    if factor is None or not {here.dtype.kind, there.dtype.kind} <= set("iuf"):
        raise JobError(f"Its coordinates along {label(image.axes, axis)} are not numbers in the input's unit.")
    here, there = here.astype(np.float64), there.astype(np.float64) * factor
    if is_longitude(own):
        here = np.unwrap(here, period=_TURN)
        there = _turned_toward(there, here.mean())
    return _Points(indices, _indices_at(here, there))


def _first_centre(image: Image, axis: int) -> float:
    """The position of the first stored voxel's centre, in voxels. It is 0 if the file states none."""
    if placement := image.placement:
        return placement.translation[axis] / (abs(placement.scale[axis]) or 1)
    return stored_origin(image, axis)


def _by_voxel_size(image: Image, extra: Image, axis: int, twin: int) -> _Points | None:
    """An origin of 0 is often only a default. It counts as the input's corner, if the extents then agree."""
    size, other_size = image.axes[axis].spacing, extra.axes[twin].spacing
    if not size or not other_size or not (scale := other_size.in_units_of(size)):
        return None
    indices = np.array(extra.indices(twin))
    if any(_first_centre(extra, other) for other in range(len(extra.axes))):
        first = _first_centre(extra, twin) * scale - _first_centre(image, axis)
        return _Points(np.arange(len(indices)), first + scale * indices)
    step = abs(indices[-1] - indices[0]) / (len(indices) - 1)
    if abs(len(indices) * step * scale - image.array.shape[axis]) > max(1, step * scale):
        raise JobError(f"Its voxel size gives it another extent along {label(image.axes, axis)}, and it has no origin.")
    return _Points(np.arange(len(indices)), (np.arange(len(indices)) + 0.5) * step * scale - 0.5)


def _by_extent(image: Image, axis: int, length: int) -> _Points:
    if image.axes[axis].kind != "space" and length != image.array.shape[axis]:
        raise JobError(f"The axis {label(image.axes, axis)} is not space, and has no coordinates to align it by.")
    ends = np.array([0, length - 1])
    return _Points(ends, (ends + 0.5) * image.array.shape[axis] / length - 0.5)


def _rounded(value: float, parts: int, tolerance: float) -> float:
    """The nearest multiple of `1 / parts` if that is within the tolerance, and else the value."""
    count = round(value * parts)
    if abs(count / parts - value) > tolerance:
        return value
    return count / parts if count % parts else count // parts


def _fitted_map(points: _Points, length: int, input_length: int, name: str) -> AxisMap | None:
    """The map of an axis of this length, or None if its voxels are the input's."""
    own, on_input = points.own.ravel() + 0.5, points.on_input.ravel() + 0.5
    if length == input_length and np.abs(on_input - own).max() <= SAME_PLACE:
        return None
    scale, offset = map(float, np.polyfit(own, on_input, 1)) if np.isfinite(on_input).all() else (math.nan, math.nan)
    if not np.abs(scale * own + offset - on_input).max() <= _STRAIGHT * max(1, abs(scale)) or not scale:
        raise JobError(
            f"No scale and shift along {name} put its voxels on the input's grid.",
            "If it is rotated or in another projection, first reproject it, as rioxarray's reproject_match or the "
            "package reproject does.",
        )
    low, high = sorted((offset, offset + scale * length))
    if high <= 0 or low >= input_length:
        raise JobError(f"It lies wholly beside the input along {name}.")
    halves = 2 * max(1, round(1 / abs(scale)))
    simple = _rounded(scale, halves, _ROUNDING / length) or scale
    return AxisMap(simple, _rounded(offset + (scale - simple) * length / 2, halves, _ROUNDING))


def locate_extra(image: Image, extra: Image, matched: Sequence[int | None], by_index: bool) -> dict[int, AxisMap]:
    """For each axis of the input along which an extra input has other voxels, how those lie on the stored array.

    With `by_index`, only the extents count. Raises JobError, whose cause is a sentence about the extra input.
    """
    paired = {axis: twin for twin, axis in enumerate(matched) if axis is not None}
    with warnings.catch_warnings(action="ignore"):
        in_world = {} if by_index else _on_map(image, extra, paired) or _on_sky(image, extra, paired)
    maps = {}
    for axis, twin in paired.items():
        length = len(extra.indices(twin))
        points = in_world.get(axis)
        if not points and not by_index:
            points = _by_coordinates(image, extra, axis, twin)
        # A stage position alone never moves an axis of the same length, since a flat field is taken anywhere.
        if not points and not by_index and length != image.array.shape[axis] and image.axes[axis].kind == "space":
            points = _by_voxel_size(image, extra, axis, twin)
        points = points or _by_extent(image, axis, length)
        if found := _fitted_map(points, length, image.array.shape[axis], label(image.axes, axis)):
            maps[axis] = found
    return maps
