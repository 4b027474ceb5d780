"""Map transforms: how attributes state them, and how they follow a selection."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from haloconv.inputs.description import ControlPoint, Georeference

_EXTENTS = ("geospatial_lat_", "geospatial_lon_", "geospatial_bounds")
"""ACDD's summaries of a whole file."""


def _corner(indices: range) -> float:
    """Where the first selected pixel begins, if it keeps its centre and is as wide as the step."""
    return indices.start + (1 - indices.step) / 2


def _moved_rpcs(rpcs: dict[str, Any], rows: range, columns: range) -> dict[str, Any]:
    """These count from the centre of the first pixel."""
    moved = dict(rpcs)
    for name, indices in (("line", rows), ("samp", columns)):
        moved[f"{name}_off"] = (rpcs[f"{name}_off"] - indices.start) / indices.step
        moved[f"{name}_scale"] = rpcs[f"{name}_scale"] / indices.step
    return moved


def _shifted(transform: tuple[float, ...], row: float, column: float) -> tuple[float, ...]:
    a, b, c, d, e, f = transform
    return a, b, c + a * column + b * row, d, e, f + d * column + e * row


def moved(place: Georeference, rows: range, columns: range) -> Georeference:
    top = _corner(rows)
    left = _corner(columns)
    transform = None
    if place.transform:
        a, b, c, d, e, f = _shifted(place.transform, top, left)
        transform = a * columns.step, b * rows.step, c, d * columns.step, e * rows.step, f
    points = tuple(
        ControlPoint((point.row - top) / rows.step, (point.column - left) / columns.step, point.x, point.y, point.z)
        for point in place.control_points
    )
    return place._replace(
        transform=transform, control_points=points, rpcs=place.rpcs and _moved_rpcs(place.rpcs, rows, columns)
    )


def gdal_text(transform: tuple[float, ...]) -> str:
    """The attribute GeoTransform of a grid mapping."""
    a, b, c, d, e, f = transform
    return " ".join(repr(float(value)) for value in (c, a, b, f, d, e))


def restated(attributes: Mapping[str, Any], place: Georeference | None, shape: tuple[int, int]) -> dict[str, Any]:
    """Attributes with whatever they say of the grid, in GDAL's or GeoZarr's words, made true or left out."""
    stated: dict[str, Any] = {"spatial:shape": list(shape), "proj:shape": list(shape)}
    if place and place.transform:
        is_node = attributes.get("spatial:registration") == "node"
        transform = _shifted(place.transform, 0.5, 0.5) if is_node else place.transform
        last_row, last_column = (length - 1 if is_node else length for length in shape)
        corners = [_shifted(transform, row, column) for row in (0, last_row) for column in (0, last_column)]
        xs = [corner[2] for corner in corners]
        ys = [corner[5] for corner in corners]
        stated["GeoTransform"] = gdal_text(place.transform)
        for prefix in ("spatial", "proj"):
            stated[f"{prefix}:transform"] = list(transform)
            stated[f"{prefix}:bbox"] = [min(xs), min(ys), max(xs), max(ys)]
    stale = ("GeoTransform", "spatial:transform", "spatial:bbox", "proj:transform", "proj:bbox", *_EXTENTS)
    return {
        key: stated.get(key, value) for key, value in attributes.items() if key in stated or not key.startswith(stale)
    }
