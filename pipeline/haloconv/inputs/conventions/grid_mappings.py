"""Translates between a coordinate reference system (CRS) and the attributes of a CF grid mapping."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from haloconv.axes.units import lookup_unit
from haloconv.base.extras import require
from haloconv.inputs.conventions.cf_axes import unit_of
from haloconv.inputs.model.description import Coordinate, Georeference, Selected
from haloconv_workers.core.errors import JobError

_WEB_MERCATOR = "Popular Visualisation Pseudo Mercator"


def _pyproj() -> Any:
    return require("pyproj", "geotiff", "Translating a map projection to or from the CF conventions")


def _as_mercator_on_a_sphere(system: Any) -> dict[str, Any]:
    """CF has no name for Web Mercator, whose formulas are those of Mercator on a sphere."""
    parameters = {parameter.name: parameter.value for parameter in system.coordinate_operation.params}
    return {
        "grid_mapping_name": "mercator",
        "earth_radius": system.ellipsoid.semi_major_metre,
        "standard_parallel": 0.0,
        "longitude_of_projection_origin": parameters["Longitude of natural origin"],
        "false_easting": parameters["False easting"],
        "false_northing": parameters["False northing"],
    }


def grid_mapping_of(crs: str) -> dict[str, Any]:
    """CF's name and parameters for a CRS, with its WKT. A projection that CF has no name for has only the WKT."""
    pyproj = _pyproj()
    try:
        system = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        raise JobError(f'the input\'s CRS, "{crs[:60]}", is not known.', "Correct it in the input.") from None
    # pyproj warns where CF lacks a parameter. The WKT still has it.
    with warnings.catch_warnings(action="ignore"):
        attributes = system.to_cf()
    if system.coordinate_operation and system.coordinate_operation.method_name == _WEB_MERCATOR:
        attributes |= _as_mercator_on_a_sphere(system)
    # GDAL's own text is kept, since PROJ's spelling of the same CRS doesn't always compare as equal.
    wkt = crs if "[" in crs else attributes["crs_wkt"]
    stated = {key: list(value) if isinstance(value, tuple) else value for key, value in attributes.items()}
    return stated | {"crs_wkt": wkt, "spatial_ref": wkt}


def _crs_of(grid_mapping: Mapping[str, Any], metres_per_unit: float) -> str:
    """The WKT of a grid mapping, whose false easting and northing are in the unit of the coordinates.

    Raises JobError.
    """
    pyproj = _pyproj()
    offsets = ("false_easting", "false_northing")
    try:
        in_metres = {key: float(grid_mapping[key]) * metres_per_unit for key in offsets if key in grid_mapping}
        with warnings.catch_warnings(action="ignore"):
            return str(pyproj.CRS.from_cf({**grid_mapping, **in_metres}).to_wkt())
    except (pyproj.exceptions.CRSError, KeyError, TypeError, ValueError) as error:
        raise JobError(
            f'the input\'s grid mapping "{grid_mapping.get("grid_mapping_name")}" gives no CRS ({error!r}).',
            "Correct its attributes, or end the path in .nc.",
        ) from None


def stated_grid_mapping(selected: Selected) -> Coordinate | None:
    """The coordinate that describes an image's map projection."""
    named = [*str(selected.attributes.get("grid_mapping", "")).replace(":", " ").split()[:1], "spatial_ref", "crs"]
    by_name = {coordinate.name: coordinate for coordinate in selected.description.coordinates}
    return next((by_name[name] for name in named if name in by_name), None)


def placed_by_grid_mapping(georeference: Georeference, selected: Selected) -> Georeference:
    """A map with the CRS of its grid mapping's parameters, if it has no other, and with a transform in that CRS's unit.

    Raises JobError.
    """
    mapping = stated_grid_mapping(selected)
    if not mapping or "grid_mapping_name" not in mapping.attributes or not georeference.transform:
        return georeference
    across = selected.description.along(georeference.column_axis)
    measure, size = (across and lookup_unit(unit_of(across) or "")) or (None, 1.0)
    crs = georeference.crs or _crs_of(mapping.attributes, size if measure == "length" else 1.0)
    # A geostationary satellite's coordinates are its scan angles. PROJ counts those times the satellite's height.
    is_scan_angle = measure == "angle" and mapping.attributes["grid_mapping_name"] == "geostationary"
    factor = math.radians(size) * float(mapping.attributes["perspective_point_height"]) if is_scan_angle else 1.0
    return georeference._replace(crs=crs, transform=tuple(value * factor for value in georeference.transform))
