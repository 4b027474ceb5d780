"""An image as a variable of the CF conventions, for netCDF and xarray stores.

An input without coordinates gets them from what it does have: a map, a FITS header, voxel sizes or channel names.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.base.axes import Axes, spatial
from haloconv.inputs import georeferencing
from haloconv.inputs.description import Coordinate, Georeference
from haloconv.inputs.positions import Positions, positions_along
from haloconv.outputs.image import ImageRequest, OutputImage

_GRID_MAPPING = "spatial_ref"
"""rioxarray's name for it."""
_STATES_A_MAP = {"crs_wkt", "spatial_ref", "grid_mapping_name"}


class CfVariable(NamedTuple):
    name: str
    dimensions: tuple[str, ...]
    coordinates: tuple[Coordinate, ...]
    attributes: dict[str, Any]
    """Those that it has beyond the input's."""


def _dimensions(axes: Axes) -> tuple[str, ...]:
    taken = {axis.name for axis in axes}
    letters = {axis: letter for axis, letter in zip(reversed(spatial(axes)), "xyz") if letter not in taken}
    return tuple((axis.name or letters.get(i, f"dim_{i}")).replace("/", "_") for i, axis in enumerate(axes))


def _position_attributes(positions: Positions, axis: int, place: Georeference | None) -> dict[str, Any]:
    attributes = {"units": positions.unit} if positions.unit else {}
    if not place or not place.transform or axis not in (place.row_axis, place.column_axis):
        return attributes
    is_across = axis == place.column_axis
    if positions.unit != "degree":
        name = f"projection_{'x' if is_across else 'y'}_coordinate"
        return attributes | {"standard_name": name, "axis": "X" if is_across else "Y"}
    if is_across:
        return {"units": "degrees_east", "standard_name": "longitude", "axis": "X"}
    return {"units": "degrees_north", "standard_name": "latitude", "axis": "Y"}


def _derived(request: ImageRequest, dimensions: Sequence[str]) -> Iterator[Coordinate]:
    """Coordinates for the image's axes that have none. `dimensions` are those axes' names."""
    image = request.image
    for axis, name in enumerate(dimensions):
        if image.description.along(axis):
            continue
        if labels := request.selected.axes[axis].labels:
            yield Coordinate.of(name, (name,), np.array(labels, object), {})
        elif image.axes[axis].spacing or image.axes[axis].kind == "space" or image.description.fits:
            # On a rotated map or on the sky, an axis has no coordinate of its own.
            with contextlib.suppress(ValueError):
                if positions := positions_along(image, axis):
                    attributes = _position_attributes(positions, axis, image.description.georeference)
                    yield Coordinate.of(name, (name,), positions.values[list(image.indices(axis))], attributes)


def _grid_mapping(request: ImageRequest) -> Coordinate | None:
    """For a map that no coordinate describes."""
    description = request.selected.description
    place = description.georeference
    if not place or not place.transform or any(_STATES_A_MAP & c.attributes.keys() for c in description.coordinates):
        return None
    if description.along(place.row_axis) and description.along(place.column_axis):
        return None
    system = {"crs_wkt": place.crs, "spatial_ref": place.crs} if place.crs else {}
    attributes = system | {"GeoTransform": georeferencing.gdal_text(place.transform)}
    return Coordinate.of(_GRID_MAPPING, (), np.array(0, np.int32), attributes)


def cf_variable(request: ImageRequest) -> CfVariable:
    """Raises ValueError."""
    description = request.selected.description
    dimensions = _dimensions(request.result_axes)
    coordinates = list(description.coordinates)
    attributes = {}
    if not request.dataset.is_xarray_store:
        coordinates += _derived(request, dimensions[-len(request.image.axes) :])
        if mapping := _grid_mapping(request):
            coordinates.append(mapping)
            named = f"{request.selected.attributes.get('coordinates', '')} {mapping.name}".strip()
            attributes = {"grid_mapping": mapping.name, "coordinates": named}
    if request.result_names:
        coordinates.append(Coordinate.of(dimensions[0], dimensions[:1], np.array(request.result_names, object), {}))
    if description.georeference and not description.georeference.transform:
        request.notes.warnings.append("The output drops the input's control points. End the path in .tif to keep them.")
    if len(set(dimensions)) < len(dimensions) and not request.dataset.is_xarray_store:
        raise ValueError(f"the axes are named {', '.join(dimensions)}. Give each a name of its own in input.axes.")
    name = (request.image.key or description.name or "data").replace("/", "_").strip(". ") or "data"
    while name in {coordinate.name for coordinate in coordinates}:
        name += "_values"
    return CfVariable(name, dimensions, tuple(coordinates), attributes)


def variable_of(output: OutputImage) -> CfVariable:
    variable: CfVariable = output.metadata["variable"]
    return variable


def shared_coordinates(images: Sequence[OutputImage]) -> list[Coordinate]:
    """Each name once."""
    return list({own.name: own for output in images for own in variable_of(output).coordinates}.values())


def check_one_grid(images: Sequence[OutputImage]) -> None:
    """Raise ValueError unless a name means the same dimension and the same coordinate for all the variables."""
    if len(images) == 1:
        return
    lengths: dict[str, int] = {}
    first_values: dict[str, Any] = {}
    for output in images:
        variable = variable_of(output)
        differing = [
            name for name, n in zip(variable.dimensions, output.layout.shape) if lengths.setdefault(name, n) != n
        ]
        for coordinate in variable.coordinates:
            values = coordinate.read()
            first = first_values.setdefault(coordinate.name, values)
            if not np.array_equal(first, values, equal_nan=values.dtype.kind == first.dtype.kind == "f"):
                differing.append(coordinate.name)
        if differing:
            raise ValueError(
                f"{variable.name} has another {differing[0]} than the images before it, so they can't be variables "
                "of one dataset. Put {name} in the path to give each its own."
            )
