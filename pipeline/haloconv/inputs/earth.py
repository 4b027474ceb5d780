"""Finds where an image's rows and columns lie on the Earth, from its coordinates or from its map projection."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from haloconv.base.axes import Axes, Axis, even_step
from haloconv.base.extras import require
from haloconv.base.units import lookup_unit
from haloconv.inputs.description import Georeference
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.graticule import POLE, WGS84, Ellipsoid, Meridians, Parallels
from haloconv_workers.core.layout import Array

_MEAN_EARTH = Ellipsoid(6371008.8)
_BEYOND_POLE = 1e-6
"""In radians: how far rounding may carry a latitude past a pole."""
_MERCATOR = re.compile(r"(?<!transverse[ _])(?<!oblique[ _])mercator|\bmerc\b|:(3857|3395|900913)$", re.IGNORECASE)
_ON_A_SPHERE = re.compile(r"pseudo|auxiliary|visualisation|spherical", re.IGNORECASE)
"""The names of the Mercator methods that project an ellipsoid's latitudes as if they were a sphere's."""
_TRIAL_DISTANCE = 1000.0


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


def as_latitude(axis: Axis, values: Array, unit: str, ellipsoid: Ellipsoid) -> Axis:
    latitudes = _radians(values, unit)
    if latitudes is None or not latitudes.size:
        return axis
    steps = np.diff(latitudes)
    if not (np.abs(latitudes) <= POLE + _BEYOND_POLE).all():
        return axis._replace(unmeasured="its latitudes are not all between -90 and 90 degrees")
    if not ((steps > 0).all() or (steps < 0).all()):
        return axis._replace(unmeasured="its latitudes are not in order")
    is_even = even_step(values) is not None
    even = Parallels(ellipsoid, float(latitudes[0]), float(steps.mean())) if is_even else None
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
    if even_step(values) is None:
        return axis._replace(unmeasured="its longitudes are uneven")
    return axis._replace(meridians=Meridians(abs(float(np.diff(longitudes).mean()))), is_on_earth=True)


def unmeasured(axes: Axes, chosen: set[int], reason: str) -> Axes:
    return tuple(axis._replace(unmeasured=reason) if i in chosen else axis for i, axis in enumerate(axes))


def _horizontal(system: Any) -> Any:
    """A pyproj CRS without its vertical part, and without a shift to another datum."""
    while system.is_compound or system.is_bound:
        system = system.source_crs if system.is_bound else system.sub_crs_list[0]
    return system


@functools.lru_cache(maxsize=64)
def _graticule(crs: str, transform: tuple[float, ...]) -> tuple[Parallels, Meridians] | None:
    """None for a projection that is neither geographic nor Mercator. Raises JobError if pyproj is not installed."""
    pyproj = require("pyproj", "geotiff", "A distance on a map")
    try:
        system = _horizontal(pyproj.CRS.from_user_input(crs))
    except pyproj.exceptions.CRSError:
        return None
    method = system.coordinate_operation.method_name if system.is_projected else ""
    if not system.is_geographic and not _MERCATOR.search(method):
        return None
    major, minor = system.ellipsoid.semi_major_metre, system.ellipsoid.semi_minor_metre
    ellipsoid = Ellipsoid(major, 1 - minor / major)
    width, _, _, _, height, top = transform
    first = top + height / 2
    radians = system.geodetic_crs.axis_info[0].unit_conversion_factor
    if system.is_geographic:
        return Parallels(ellipsoid, first * radians, height * radians), Meridians(abs(width) * radians)
    inverse = pyproj.Transformer.from_crs(system, system.geodetic_crs, always_xy=True)
    longitudes, latitudes = np.array(inverse.transform([0, _TRIAL_DISTANCE], [0, 0])) * radians
    per_unit = float((longitudes[1] - longitudes[0]) % math.tau) / _TRIAL_DISTANCE
    e = 0.0 if _ON_A_SPHERE.search(method) else ellipsoid.eccentricity
    sine = math.sin(latitudes[0])
    at_origin = math.atanh(sine) - e * math.atanh(e * sine)
    return Parallels(ellipsoid, at_origin + first * per_unit, height * per_unit, e), Meridians(abs(width) * per_unit)


def _cf_mercator(mapping: Mapping[str, Any]) -> str | None:
    """The WKT of a CF grid mapping, if that is Mercator. Raises JobError if pyproj is not installed."""
    if mapping.get("grid_mapping_name") != "mercator":
        return None
    pyproj = require("pyproj", "geotiff", "A distance on a map")
    try:
        return str(pyproj.CRS.from_cf(dict(mapping)).to_wkt())
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError):
        raise JobError("its Mercator grid mapping is incomplete") from None


def on_map(axes: Axes, place: Georeference, mapping: Mapping[str, Any]) -> Axes:
    """The axes with what a map's transform and projection say of them. `mapping` is a CF grid mapping's attributes."""
    if not place.transform:
        return axes
    rows, columns = place.row_axis, place.column_axis
    width, shear, _, tilt, height, _ = place.transform
    changed = list(axes)
    if not (shear or tilt):
        changed[rows] = axes[rows]._replace(falls=height < 0)
        changed[columns] = axes[columns]._replace(falls=width < 0)
    axes = tuple(changed)
    if axes[rows].parallels and place.crs in (None, "EPSG:4326"):
        return axes
    try:
        crs = place.crs or _cf_mercator(mapping)
        found = _graticule(crs, place.transform) if crs else None
    except JobError as error:
        spacing = axes[rows].spacing
        is_in_degrees = spacing and (lookup_unit(spacing.unit) or "?")[0] == "angle" and not axes[rows].parallels
        is_curved = is_in_degrees or _MERCATOR.search(place.crs or str(mapping.get("grid_mapping_name")))
        return unmeasured(axes, {rows, columns}, str(error).rstrip(".")) if is_curved else axes
    if found is None or width * height == shear * tilt:
        return axes
    if shear or tilt:
        return unmeasured(axes, {rows, columns}, "its rows don't run along parallels")
    changed[rows] = axes[rows]._replace(parallels=found[0], is_on_earth=True)
    changed[columns] = axes[columns]._replace(meridians=found[1], is_on_earth=True)
    return tuple(changed)
