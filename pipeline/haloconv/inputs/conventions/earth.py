"""Finds where an image's rows and columns lie on the Earth, from its coordinates or from its map projection."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haloconv.axes.axis import Axes, Axis, even_step
from haloconv.axes.ground import METRE
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.base import limits
from haloconv.inputs.conventions import projections
from haloconv.inputs.model.description import Georeference
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.graticule import POLE, WGS84, Ellipsoid, Meridians, Parallels
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape

_MEAN_EARTH = Ellipsoid(6371008.8)
_BEYOND_POLE = 1e-6
"""In radians: how far rounding may carry a latitude past a pole."""
_MERCATOR = re.compile(r"(?<!transverse[ _])(?<!oblique[ _])mercator|\bmerc\b|:(3857|3395|900913)$", re.IGNORECASE)
_ON_A_SPHERE = re.compile(r"pseudo|auxiliary|visualisation|spherical", re.IGNORECASE)
"""The names of the Mercator methods that project an ellipsoid's latitudes as if they were a sphere's."""
_FOR_THE_WORLD = re.compile(r"cylindrical|equirectangular|sinusoidal|mollweide|:(4087|6933)$", re.IGNORECASE)
"""Projections beside Mercator whose metres can't be taken for the ground's when pyproj isn't there to check them."""
_TRIAL_DISTANCE = 1000.0
_MOST_SCALE_ERROR = 0.05
"""The share by which a map's metres may differ from those on the ground, and be taken for them."""


def _number(attributes: Mapping[str, Any], key: str) -> float:
    """A positive number, or else 0."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if 0 < (value := float(np.asarray(attributes[key]).item())) < math.inf:
            return value
    return 0.0


def cf_ellipsoid(mapping: Mapping[str, Any], is_rotated: bool) -> Ellipsoid:
    """The ellipsoid of a CF grid mapping. By default it is WGS 84, or a sphere for a grid with a rotated pole."""
    major, minor, inverse = (
        _number(mapping, key) for key in ("semi_major_axis", "semi_minor_axis", "inverse_flattening")
    )
    if radius := _number(mapping, "earth_radius"):
        return Ellipsoid(radius)
    if not major:
        return _MEAN_EARTH if is_rotated else WGS84
    return Ellipsoid(major, 1 / inverse if inverse > 1 else 1 - minor / major if 0 < minor < major else 0.0)


def _radians(values: Array, unit: str) -> Array | None:
    measure = lookup_unit(unit)
    if not measure or measure[0] != "angle" or values.dtype.kind not in "iuf":
        return None
    return np.radians(values.astype(np.float64) * measure[1])


def _even_radians(values: Array, unit: str) -> float | None:
    step = even_step(values)
    return step and math.radians(step * (lookup_unit(unit) or ("", 1.0))[1])


def as_latitude(axis: Axis, values: Array, unit: str, ellipsoid: Ellipsoid) -> Axis:
    latitudes = _radians(values, unit)
    if latitudes is None or not latitudes.size:
        return axis
    steps = np.diff(latitudes)
    if not (np.abs(latitudes) <= POLE + _BEYOND_POLE).all():
        return axis._replace(unmeasured="its latitudes are not all between -90 and 90 degrees")
    if not ((steps > 0).all() or (steps < 0).all()):
        return axis._replace(unmeasured="its latitudes are not in order")
    step = _even_radians(values, unit)
    even = Parallels(ellipsoid, float(latitudes[0]), step) if step else None
    return axis._replace(parallels=even or Parallels.of(ellipsoid, latitudes), is_on_earth=True)


def unwrapped(longitudes: Array, unit: str) -> Array:
    """Longitudes without the jump that they may make from 360 to 0 degrees, or from 180 to -180."""
    measure = lookup_unit(unit)
    if not measure or measure[0] != "angle" or longitudes.dtype.kind not in "iuf" or even_step(longitudes):
        return longitudes
    return np.unwrap(longitudes.astype(np.float64), period=360 / measure[1])


def as_longitude(axis: Axis, values: Array, unit: str) -> Axis:
    longitudes = _radians(values, unit)
    if longitudes is None or longitudes.size < 2:
        return axis
    if (step := _even_radians(values, unit)) is None:
        return axis._replace(unmeasured="its longitudes are uneven")
    return axis._replace(meridians=Meridians(abs(step)), is_on_earth=True)


def unmeasured(axes: Axes, chosen: set[int], reason: str) -> Axes:
    return tuple(axis._replace(unmeasured=reason) if i in chosen else axis for i, axis in enumerate(axes))


def along_one_parallel(axis: Axis, latitude: Array, unit: str, ellipsoid: Ellipsoid) -> Axis:
    """An axis of longitudes with the size of its pixels at one latitude, unless that is a pole's."""
    radians = _radians(latitude, unit)
    if not axis.meridians or radians is None or not abs(radians.item()) < POLE - _BEYOND_POLE:
        return axis
    size = Quantity(ellipsoid.parallel_radius(radians).item() * axis.meridians.step, "m")
    return axis._replace(ground_size=size, is_on_earth=False, is_on_map=True)


@functools.lru_cache(maxsize=64)
def _graticule(crs: str, transform: tuple[float, ...], rows: int) -> tuple[Parallels, Meridians] | None:
    """None for a projection that is neither geographic nor cylindrical. Raises JobError if pyproj is not installed."""
    if (system := projections.horizontal_system(crs)) is None:
        return None
    method = system.coordinate_operation.method_name if system.is_projected else ""
    is_mercator = _MERCATOR.search(method)
    is_upright = not (transform[1] or transform[3]) and 1 < rows <= limits.COORDINATES
    if not (system.is_geographic or is_mercator or (method and is_upright and projections.is_cylindrical(crs))):
        return None
    major, minor = system.ellipsoid.semi_major_metre, system.ellipsoid.semi_minor_metre
    ellipsoid = Ellipsoid(major, 1 - minor / major)
    width, _, _, _, height, top = transform
    first = top + height / 2
    radians = system.geodetic_crs.axis_info[0].unit_conversion_factor
    if system.is_geographic:
        return Parallels(ellipsoid, first * radians, height * radians), Meridians(abs(width) * radians)
    inverse = projections.transformer(crs)
    longitudes, latitudes = np.array(inverse.transform([0, _TRIAL_DISTANCE], [0, 0])) * radians
    per_unit = float((longitudes[1] - longitudes[0]) % math.tau) / _TRIAL_DISTANCE
    meridians = Meridians(abs(width) * per_unit)
    if not is_mercator:
        listed = inverse.transform(np.zeros(rows), first + height * np.arange(rows))[1] * radians
        is_on_globe = np.isfinite(listed).all() and (np.diff(listed) * height > 0).all()
        return (Parallels.of(ellipsoid, listed), meridians) if is_on_globe else None
    e = 0.0 if _ON_A_SPHERE.search(method) else ellipsoid.eccentricity
    sine = math.sin(latitudes[0])
    at_origin = math.atanh(sine) - e * math.atanh(e * sine)
    return Parallels(ellipsoid, at_origin + first * per_unit, height * per_unit, e), meridians


def _crs(axes: Axes, georeference: Georeference, mapping: Mapping[str, Any]) -> str | None:
    """The CRS that a map states, or else its CF grid mapping's. Raises JobError."""
    spacing = axes[georeference.column_axis].spacing
    metres_per_unit = spacing and Quantity(1, spacing.unit).in_units_of(METRE)
    crs = georeference.crs or projections.cf_projection(mapping, metres_per_unit or 1.0)
    if not crs and mapping.get("grid_mapping_name") in ("mercator", "lambert_cylindrical_equal_area", "sinusoidal"):
        raise JobError("its grid mapping is incomplete.")
    return crs


def with_scale_checked(
    axes: Axes, georeference: Georeference | None, mapping: Mapping[str, Any], indices: Sequence[Sequence[int]]
) -> Axes:
    """The axes without distances, if the map's metres are far from the ground's anywhere among these indices."""
    if not georeference or not georeference.transform:
        return axes
    chosen = georeference.row_axis, georeference.column_axis
    sizes = [axes[i].spacing for i in chosen]
    if any(axes[i].is_on_earth for i in chosen) or not all(size and size.in_units_of(METRE) for size in sizes):
        return axes
    spans = [(own[0], own[-1]) if isinstance(own := indices[i], range) else (min(own), max(own)) for i in chosen]
    try:
        crs = _crs(axes, georeference, mapping)
        error = projections.scale_error(crs, georeference.transform, *spans) if crs else 0.0
    except JobError:
        # `on_map` has dealt with a projection that can't be read.
        return axes
    if error <= _MOST_SCALE_ERROR:
        return axes
    reason = (
        f"the map's scale is up to {error:.0%} off in this region. To use the map's own metres all the same, set "
        f"input.voxel_size to [{sizes[0]}, {sizes[1]}]."
    )
    return unmeasured(axes, set(chosen), reason)


def on_map(axes: Axes, georeference: Georeference, mapping: Mapping[str, Any], shape: Shape) -> Axes:
    """The axes with what a map's transform and projection say of them. `mapping` is a CF grid mapping's attributes."""
    if not georeference.transform:
        return axes
    rows, columns = georeference.row_axis, georeference.column_axis
    width, shear, _, tilt, height, _ = georeference.transform
    if georeference.crs or mapping:
        axes = tuple(axis._replace(is_on_map=True) if i in (rows, columns) else axis for i, axis in enumerate(axes))
    changed = list(axes)
    if not (shear or tilt):
        changed[rows] = axes[rows]._replace(falls=height < 0)
        changed[columns] = axes[columns]._replace(falls=width < 0)
    axes = tuple(changed)
    if axes[rows].parallels and georeference.crs in (None, "EPSG:4326"):
        return axes
    try:
        crs = _crs(axes, georeference, mapping)
        found = _graticule(crs, georeference.transform, shape[rows]) if crs else None
    except JobError as error:
        spacing = axes[rows].spacing
        is_in_degrees = spacing and (lookup_unit(spacing.unit) or "?")[0] == "angle" and not axes[rows].parallels
        name = georeference.crs or str(mapping.get("grid_mapping_name"))
        is_curved = is_in_degrees or _MERCATOR.search(name) or _FOR_THE_WORLD.search(name)
        return unmeasured(axes, {rows, columns}, f"{error.cause} {error.remedy}".strip()) if is_curved else axes
    if found is None or width * height == shear * tilt:
        return axes
    if shear or tilt:
        return unmeasured(axes, {rows, columns}, "its rows don't run along parallels.")
    changed[rows] = axes[rows]._replace(parallels=found[0], is_on_earth=True)
    changed[columns] = axes[columns]._replace(meridians=found[1], is_on_earth=True)
    return tuple(changed)
