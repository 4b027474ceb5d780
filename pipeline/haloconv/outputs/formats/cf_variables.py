"""Describes an image as a variable of the CF conventions, for netCDF and xarray stores.

An input without coordinates gets them from what it does have: a map, a FITS header, voxel sizes or channel names.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes, spatial
from haloconv.inputs.conventions import cf, georeferencing
from haloconv.inputs.conventions.grid_mappings import grid_mapping_of
from haloconv.inputs.model.description import Coordinate, Georeference, Selected
from haloconv.inputs.selection.moved_coordinates import Cells, interpolated
from haloconv.inputs.selection.positions import Positions, positions_along, turns_added
from haloconv.outputs.attributes import stated
from haloconv.outputs.formats.cell_methods import cell_methods
from haloconv.outputs.formats.cf_references import renamed_references, without_dangling
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

CONVENTIONS = {"Conventions": "CF-1.11"}
"""The global attribute of an output whose input names no conventions."""
_GRID_MAPPING = "spatial_ref"
"""The name that rioxarray gives to a grid mapping."""
_STATES_A_MAP = {"crs_wkt", "spatial_ref", "grid_mapping_name"}
_ASSUMED_CRS = "EPSG:4326"
"""The CRS that readers assume for a latitude and a longitude without a grid mapping."""


class CfVariable(NamedTuple):
    name: str
    dimensions: tuple[str, ...]
    coordinates: tuple[Coordinate, ...]
    attributes: dict[str, Any]
    """The attributes that the variable has in addition to those of the input. None removes one of those."""


def _dimensions(axes: Axes) -> tuple[str, ...]:
    """A dimension's name for each axis. Unnamed spatial axes become z, y and x."""
    taken = {axis.name for axis in axes}
    letters = {axis: letter for axis, letter in zip(reversed(spatial(axes)), "xyz") if letter not in taken}
    return tuple((axis.name or letters.get(i, f"dim_{i}")).replace("/", "_") for i, axis in enumerate(axes))


def _position_attributes(positions: Positions, axis: int, georeference: Georeference | None) -> dict[str, Any]:
    attributes = {"units": positions.unit} if positions.unit else {}
    if not georeference or not georeference.transform or axis not in (georeference.row_axis, georeference.column_axis):
        return attributes
    crs = georeference.crs
    is_column = axis == georeference.column_axis
    letter, angle, direction = ("X", "longitude", "east") if is_column else ("Y", "latitude", "north")
    if positions.unit == "degree":
        if crs and grid_mapping_of(crs).get("grid_mapping_name") == "rotated_latitude_longitude":
            return {"units": "degrees", "standard_name": f"grid_{angle}", "axis": letter}
        return {"units": f"degrees_{direction}", "standard_name": angle, "axis": letter}
    if not positions.unit and crs and (unit := georeferencing.crs_unit(crs)):
        # A unit such as the US survey foot is a multiple of the metre, which CF's units can state.
        attributes = {"units": f"{unit.value:.15g} {unit.unit}"}
    return attributes | {"standard_name": f"projection_{letter.lower()}_coordinate", "axis": letter}


def _on_result_grid(request: ImageRequest, axis: int, positions: Positions) -> Array:
    """The positions of a result's voxels along an axis, from those of the stored array's."""
    image = request.image
    grid = request.result_grid
    turns = turns_added(image, axis)
    values: Array = positions.values[list(image.indices(axis))]
    if turns is not None:
        values = values + turns
    if axis not in grid.changed_axes:
        return values
    return interpolated(values, Cells.of(grid.selection_map(axis), grid.shape[axis], len(values), True).centres)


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
                    yield Coordinate.of(name, (name,), _on_result_grid(request, axis, positions), attributes)


def _grid_mapping(request: ImageRequest) -> Coordinate | None:
    """The grid mapping for a map that the input's coordinates don't describe."""
    description = request.selected.description
    georeference = description.georeference
    is_stated = any(_STATES_A_MAP & coordinate.attributes.keys() for coordinate in description.coordinates)
    if not georeference or not georeference.transform or is_stated:
        return None
    has_coordinates = description.along(georeference.row_axis) and description.along(georeference.column_axis)
    if has_coordinates and georeference.crs in (None, _ASSUMED_CRS):
        return None
    system = grid_mapping_of(georeference.crs) if georeference.crs else {}
    attributes = system | {"GeoTransform": georeferencing.gdal_text(georeference.transform)}
    return Coordinate.of(_GRID_MAPPING, (), np.array(0, np.int32), attributes)


def held_in_cf(request: ImageRequest) -> Selected:
    """The part of an image's description that a CF variable has. It has no control points and no RPCs."""
    parts = ("georeference", "coordinates", "fits", "file_attributes", "attributes", "voxel sizes", "channel names")
    held = holding(request.selected, *parts, extras=(cf.UNLIMITED,))
    georeference = held.description.georeference
    kept = georeference._replace(control_points=(), rpcs=None) if georeference and georeference.transform else None
    return held._replace(description=dataclasses.replace(held.description, georeference=kept))


def _variable_name(request: ImageRequest, dimensions: Sequence[str], coordinates: Sequence[Coordinate]) -> str:
    """The name of a result's variable: its own, or else the input's. With several inputs it has both."""
    taken = {coordinate.name for coordinate in coordinates}
    inherited = (request.image.key or request.selected.description.name or "data").replace("/", "_").strip(". ")
    name = inherited or "data"
    if request.name is None:
        while name in taken:
            name += "_values"
        return name
    name = f"{name}_{request.name}" if len(request.dataset.images) > 1 else request.name
    if name in taken or name in dimensions:
        raise JobError(f'the result "{name}" has the name of an axis or a coordinate.', "Give it another name.")
    return name


def _with_suffixes(variable: CfVariable, suffixes: Mapping[str, str], inherited: Mapping[str, Any]) -> CfVariable:
    """The variable with a suffix on some dimensions, and on the coordinates along them, as in `time_mean`."""
    names = {name: name + suffix for name, suffix in suffixes.items()}
    for own in variable.coordinates:
        if suffix := next((suffixes[name] for name in own.dimensions if name in suffixes), None):
            names[own.name] = own.name + suffix

    def renamed(old: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old)

    coordinates = tuple(
        own._replace(
            name=names.get(own.name, own.name),
            dimensions=renamed(own.dimensions),
            attributes=own.attributes | renamed_references(own.attributes, names),
        )
        for own in variable.coordinates
    )
    attributes = variable.attributes | renamed_references({**inherited, **variable.attributes}, names)
    return CfVariable(variable.name, renamed(variable.dimensions), coordinates, attributes)


def cf_variable(request: ImageRequest, is_as_stored: bool = False) -> CfVariable:
    """The variable for an image. With `is_as_stored` it has only the input's own coordinates. Raises JobError."""
    description = request.selected.description
    dimensions = _dimensions(request.result_axes)
    coordinates = list(description.coordinates)
    own_dimensions = dimensions[-len(request.image.axes) :]
    changed_axes = request.result_grid.changed_axes
    methods = cell_methods(request.selected.attributes, request.statistics, changed_axes, own_dimensions)
    attributes = {"cell_methods": methods} if request.statistics else {}
    if not is_as_stored:
        coordinates += _derived(request, own_dimensions)
        if mapping := _grid_mapping(request):
            coordinates.append(mapping)
            named = f"{request.selected.attributes.get('coordinates', '')} {mapping.name}".strip()
            attributes |= {"grid_mapping": mapping.name, "coordinates": named}
    if request.result_names:
        coordinates.append(Coordinate.of(dimensions[0], dimensions[:1], np.array(request.result_names, object), {}))
    for coordinate in coordinates:
        if terms := cf.terms(coordinate.attributes.get("formula_terms")):
            request.notes.warnings.append(
                f"The output drops the formula_terms of {coordinate.name}. To compute its levels, take "
                f"{', '.join(name for _, name in terms)} from the input."
            )
    if len(set(dimensions)) < len(dimensions) and not is_as_stored:
        raise JobError(f"the axes are named {', '.join(dimensions)}.", "Give each a name of its own in input.axes.")
    variable = CfVariable(_variable_name(request, dimensions, coordinates), dimensions, tuple(coordinates), attributes)
    # An output has one grid mapping, so its variables must share the axes of the map.
    on_map = description.georeference[:2] if description.georeference else ()
    suffixes = {own_dimensions[axis]: suffix for axis, suffix in request.axis_suffixes if axis not in on_map}
    return _with_suffixes(variable, suffixes, request.selected.attributes)


def variable_of(output: OutputImage) -> CfVariable:
    variable: CfVariable = output.metadata["variable"]
    return variable


def _names(images: Sequence[OutputImage]) -> set[str]:
    """The names that an attribute may refer to: the output's variables, and those declared to lie in other files."""
    variables = [variable_of(output) for output in images]
    external = str(images[0].selected.description.file_attributes.get("external_variables", "")).split()
    coordinates = [own.name for variable in variables for own in variable.coordinates]
    return {*external, *coordinates, *(variable.name for variable in variables)}


def _all_attributes(output: OutputImage) -> dict[str, Any]:
    """The attributes of an image's array, with those of its variable. What the job sets or removes comes last."""
    own = variable_of(output).attributes
    added = {name: value for name, value in own.items() if name not in output.attributes.common}
    inherited = {name: value for name, value in output.levels[0].node.attributes.items() if name not in added}
    return inherited | stated(added)


def variable_attributes(images: Sequence[OutputImage]) -> list[dict[str, Any]]:
    """All the attributes of each image's variable."""
    names = _names(images)
    return [without_dangling(_all_attributes(output), names) for output in images]


def shared_coordinates(images: Sequence[OutputImage]) -> list[Coordinate]:
    """The coordinates of all the variables, each name once. A result replaces a coordinate of its name."""
    results = {variable_of(output).name for output in images}
    by_name = {own.name: own for output in images for own in variable_of(output).coordinates if own.name not in results}
    names = _names(images)
    return [own._replace(attributes=without_dangling(own.attributes, names)) for own in by_name.values()]


def check_one_grid(images: Sequence[OutputImage]) -> None:
    """Raise JobError unless a name means the same dimension and the same coordinate for all the variables."""
    if len(images) == 1:
        return
    lengths: dict[str, int] = {}
    first_values: dict[str, Any] = {}
    names = [variable_of(output).name for output in images]
    for output in images:
        variable = variable_of(output)
        if names.count(variable.name) > 1:
            raise JobError(f'two variables would be named "{variable.name}".', "Rename one of them.")
        differing = [
            name for name, n in zip(variable.dimensions, output.layout.shape) if lengths.setdefault(name, n) != n
        ]
        for coordinate in variable.coordinates:
            values = coordinate.read()
            first = first_values.setdefault(coordinate.name, values)
            if not np.array_equal(first, values, equal_nan=values.dtype.kind == first.dtype.kind == "f"):
                differing.append(coordinate.name)
        if differing:
            raise JobError(
                f"{variable.name} has another {differing[0]} than the images before it, so they can't be variables "
                "of one dataset.",
                "Give each result an output of its own, or bring them to one grid with resample."
                if output.image is images[0].image
                else "Put {name} in the path to give each its own.",
            )
