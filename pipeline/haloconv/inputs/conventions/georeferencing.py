"""Map transforms: how attributes state them, and how they follow a change of grid."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

from haloconv.axes.axis import Axes
from haloconv.axes.units import Quantity
from haloconv.base.extras import require
from haloconv.inputs.conventions.earth import on_map
from haloconv.inputs.model.description import Georeference
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.region import Shape

_EXTENTS = ("geospatial_lat_", "geospatial_lon_", "geospatial_bounds")
"""ACDD's summaries of a whole file."""


def _moved_rpcs(rpcs: dict[str, Any], rows: AxisMap, columns: AxisMap) -> dict[str, Any]:
    """Rational polynomial coefficients count from the centre of the first pixel."""
    moved = dict(rpcs)
    for name, axis in (("line", rows), ("samp", columns)):
        moved[f"{name}_off"] = axis.index_of(rpcs[f"{name}_off"])
        moved[f"{name}_scale"] = rpcs[f"{name}_scale"] / axis.scale
    return moved


def shifted(transform: tuple[float, ...], row: float, column: float) -> tuple[float, ...]:
    a, b, c, d, e, f = transform
    return a, b, c + a * column + b * row, d, e, f + d * column + e * row


def moved(georeference: Georeference, rows: AxisMap, columns: AxisMap) -> Georeference:
    """The georeference of another grid on the same ground, such as a selection or an overview."""
    if rows == columns == AxisMap():
        return georeference
    transform = None
    if georeference.transform:
        a, b, c, d, e, f = shifted(georeference.transform, rows.offset, columns.offset)
        transform = columns.voxel_size(a), rows.voxel_size(b), c, columns.voxel_size(d), rows.voxel_size(e), f
    points = tuple(
        point._replace(row=rows.position_of(point.row), column=columns.position_of(point.column))
        for point in georeference.control_points
    )
    return georeference._replace(
        transform=transform,
        control_points=points,
        rpcs=georeference.rpcs and _moved_rpcs(georeference.rpcs, rows, columns),
    )


@functools.lru_cache(16)
def crs_unit(crs: str) -> Quantity | None:
    """The unit of a map's coordinates, in metres or degrees. None if rasterio isn't installed, or doesn't know."""
    with contextlib.suppress(JobError, ValueError):
        rasterio = require("rasterio", "geotiff", "A map's unit")
        with rasterio.Env():
            system = rasterio.crs.CRS.from_user_input(crs)
            factor = system.units_factor[1]
            return (
                Quantity(round(math.degrees(factor), 12), "degree") if system.is_geographic else Quantity(factor, "m")
            )
    return None


def _with_spacings(axes: Axes, georeference: Georeference) -> Axes:
    if not georeference.transform or not georeference.crs or not (unit := crs_unit(georeference.crs)):
        return axes
    a, b, _, d, e, _ = georeference.transform
    sizes = {georeference.column_axis: math.hypot(a, d), georeference.row_axis: math.hypot(b, e)}
    return tuple(
        axis.with_spacing(Quantity(sizes[i] * unit.value, unit.unit)) if sizes.get(i) else axis
        for i, axis in enumerate(axes)
    )


def with_pixel_sizes(
    axes: Axes, georeference: Georeference, shape: Shape, mapping: Mapping[str, Any] | None = None
) -> Axes:
    """The axes with their sizes on the map and on the Earth. `mapping` is a CF grid mapping's attributes."""
    has_sizes = mapping is not None and axes[georeference.row_axis].spacing and axes[georeference.column_axis].spacing
    return on_map(axes if has_sizes else _with_spacings(axes, georeference), georeference, mapping or {}, shape)


def gdal_text(transform: tuple[float, ...]) -> str:
    """The attribute GeoTransform of a grid mapping."""
    a, b, c, d, e, f = transform
    return " ".join(repr(float(value)) for value in (c, a, b, f, d, e))


def restated(
    attributes: Mapping[str, Any], georeference: Georeference | None, shape: tuple[int, int]
) -> dict[str, Any]:
    """Attributes with whatever they say of the grid, in GDAL's or GeoZarr's words, made true or left out."""
    stated: dict[str, Any] = {"spatial:shape": list(shape), "proj:shape": list(shape)}
    if georeference and georeference.transform:
        is_node = attributes.get("spatial:registration") == "node"
        transform = shifted(georeference.transform, 0.5, 0.5) if is_node else georeference.transform
        last_row, last_column = (length - 1 if is_node else length for length in shape)
        corners = [shifted(transform, row, column) for row in (0, last_row) for column in (0, last_column)]
        xs = [corner[2] for corner in corners]
        ys = [corner[5] for corner in corners]
        stated["GeoTransform"] = gdal_text(georeference.transform)
        stated["transform"] = list(georeference.transform)
        for prefix in ("spatial", "proj"):
            stated[f"{prefix}:transform"] = list(transform)
            stated[f"{prefix}:bbox"] = [min(xs), min(ys), max(xs), max(ys)]
    stale = ("GeoTransform", "spatial:transform", "spatial:bbox", "proj:transform", "proj:bbox", *_EXTENTS)
    if not isinstance(attributes.get("transform"), list):
        stated.pop("transform", None)
    return {
        key: stated.get(key, value) for key, value in attributes.items() if key in stated or not key.startswith(stale)
    }
