"""What pyproj says of a map projection: whether it is cylindrical, and how far its metres are from the ground's.

All raise JobError if pyproj is not installed.
"""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from haloconv.base.extras import require
from haloconv_workers.core.layout import Array

_TRIAL_METRES = 100.0
_TRIAL_LONGITUDES = (10.0, 25.0, 45.0)
_TRIAL_LATITUDES = (-50.0, 10.0, 60.0)
_STRAIGHT = 1e-3
"""In a map's unit: how far a meridian or a parallel may bend, and count as straight."""
_SAMPLES = 17
"""The number of points along each side of a region at which its scale is measured."""


def _pyproj() -> Any:
    return require("pyproj", "geotiff", "A distance on a map")


@functools.lru_cache(maxsize=64)
def horizontal_system(crs: str) -> Any:
    """A pyproj CRS without its vertical part, and without a shift to another datum. None if pyproj doesn't know it."""
    pyproj = _pyproj()
    try:
        system = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        return None
    while system.is_compound or system.is_bound:
        system = system.source_crs if system.is_bound else system.sub_crs_list[0]
    return system


@functools.lru_cache(maxsize=64)
def transformer(crs: str, target: str | None = None) -> Any:
    """A transformer of x and y, by default to the CRS's own longitudes and latitudes. None if pyproj has none."""
    pyproj = _pyproj()
    system = horizontal_system(crs)
    other = horizontal_system(target) if target else system and system.geodetic_crs
    try:
        return pyproj.Transformer.from_crs(system, other, always_xy=True) if system and other else None
    except pyproj.exceptions.ProjError:
        return None


@functools.lru_cache(maxsize=64)
def _crs_from_cf(attributes: str) -> str | None:
    pyproj = _pyproj()
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(pyproj.CRS.from_cf(json.loads(attributes)).to_wkt())
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError):
        return None


def cf_projection(mapping: Mapping[str, Any], metres_per_unit: float) -> str | None:
    """The WKT of a CF grid mapping, whose false origin is in the coordinates' unit. None unless it is a projection."""
    if str(mapping.get("grid_mapping_name", "latitude_longitude")).endswith("latitude_longitude"):
        return None
    plain = {key: np.asarray(value).tolist() for key, value in mapping.items()}
    for key in ("false_easting", "false_northing"):
        if isinstance(plain.get(key), int | float):
            plain[key] *= metres_per_unit
    return _crs_from_cf(json.dumps(plain, default=str))


def is_cylindrical(crs: str) -> bool:
    """Whether a projection's x depends on the longitude alone, and its y on the latitude alone."""
    if (inverse := transformer(crs)) is None:
        return False
    points = np.array(inverse.transform(*np.meshgrid(_TRIAL_LONGITUDES, _TRIAL_LATITUDES), direction="INVERSE"))
    return bool(np.isfinite(points).all() and max(*np.ptp(points[0], 0), *np.ptp(points[1], 1)) < _STRAIGHT)


def on_plane(transform: tuple[float, ...], rows: Array, columns: Array) -> tuple[Array, Array]:
    """The x and y of the centres of these pixels."""
    a, b, c, d, e, f = transform
    return a * (columns + 0.5) + b * (rows + 0.5) + c, d * (columns + 0.5) + e * (rows + 0.5) + f


def _surrounds_pole(crs: str, x: Array, y: Array) -> bool:
    """Whether these points of a polar stereographic map lie on all sides of its pole."""
    if "polar stereographic" not in horizontal_system(crs).coordinate_operation.method_name.lower():
        return False
    poles = zip(*transformer(crs).transform([0, 0], [90, -90], direction="INVERSE"))
    return any(x.min() < east < x.max() and y.min() < north < y.max() for east, north in poles)


@functools.lru_cache(maxsize=64)
def scale_error(crs: str, transform: tuple[float, ...], rows: tuple[int, int], columns: tuple[int, int]) -> float:
    """The largest share by which a length on a map differs from that on the ground, between these rows and columns.

    A map of a polar cap is a square around a circle, and its corners are not counted. Nor are points off the Earth.
    """
    system = horizontal_system(crs)
    if system is None or not system.is_projected or (inverse := transformer(crs)) is None:
        return 0.0
    down, across = np.meshgrid(*[np.linspace(0, 1, _SAMPLES)] * 2)
    x, y = on_plane(transform, np.interp(down, (0, 1), rows), np.interp(across, (0, 1), columns))
    if _surrounds_pole(crs, x, y):
        in_circle = np.hypot(down - 0.5, across - 0.5) <= 0.5
        x, y = x[in_circle], y[in_circle]
    step = _TRIAL_METRES / system.axis_info[0].unit_conversion_factor
    degrees = np.degrees(system.geodetic_crs.axis_info[0].unit_conversion_factor)
    start, *ends = (
        np.array(inverse.transform(x.ravel() + i * step, y.ravel() + j * step)) * degrees
        for i, j in ((0, 0), (1, 0), (0, 1), (1, 1))
    )
    # The squares of a triangle's sides give the metric, whose eigenvalues are the squares of the extreme scales.
    along_x, along_y, diagonal = ((system.get_geod().inv(*start, *end)[2] / _TRIAL_METRES) ** 2 for end in ends)
    spread = np.hypot(along_x - along_y, diagonal - along_x - along_y)
    with np.errstate(all="ignore"):
        errors = np.abs(np.sqrt(2 / (along_x + along_y + np.array([spread, -spread]))) - 1)
    return float(errors[np.isfinite(errors)].max(initial=0))
