"""xarray in, xarray out."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import bank_axis_name
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.labelled import axes_of
from haloconv.inputs.conventions.packing import PACKING
from haloconv.inputs.model.description import Selected
from haloconv.outputs.formats.cell_methods import cell_methods
from haloconv.outputs.inherited import true_attributes
from haloconv.outputs.result_grid import ResultGrid
from haloconv.steps.quantity import ResultQuantity, TakenStatistic
from haloconv_workers.core.errors import JobError

_NUMERIC = "biufc"
_DATES = "MmO"
"""The kinds of dtype in which xarray holds dates and durations."""


def warn(message: str) -> None:
    """It names the first caller outside haloconv."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("haloconv."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def _moved_coordinates(x: Any, moved: Selected, changed: Set[Any]) -> dict[Any, Any]:
    """The coordinates of `x` on a grid that differs along the dimensions `changed`."""
    xr = sys.modules["xarray"]
    described = {coordinate.name: coordinate for coordinate in moved.description.coordinates}
    coordinates = {}
    for name, old in x.coords.items():
        new = described.get(str(name))
        if changed.isdisjoint(old.dims):
            coordinates[name] = old.variable.copy(deep=False)
            if new and not old.dims and old.dtype.kind not in _DATES:
                # A grid mapping may restate the map's transform.
                coordinates[name].attrs = new.attributes
        elif new:
            # A DataArray can't hold bounds, since they have a dimension of their own.
            attributes = {key: value for key, value in new.attributes.items() if key != "bounds"}
            variable = xr.Variable(old.dims, new.read(), attributes)
            if old.dtype.kind in _DATES:
                variable = xr.decode_cf(xr.Dataset({"dates": variable}), decode_timedelta=True)["dates"].variable
                variable.encoding = {}
            coordinates[name] = variable
    return coordinates


def _on_grid(x: Any, grid: ResultGrid, statistics: Sequence[TakenStatistic]) -> Any:
    """A DataArray without values that has the coordinates and attributes of `x`, as they are on a result's grid."""
    moved = grid.description()
    coordinates = _moved_coordinates(x, moved, {x.dims[axis] for axis in grid.changed_axes})
    attributes = {key: value for key, value in moved.attributes.items() if key != "cell_methods"}
    if methods := cell_methods(x.attrs, statistics, grid.changed_axes, list(map(str, x.dims))):
        attributes["cell_methods"] = methods
    empty = np.broadcast_to(np.float32(0), grid.shape)
    result = sys.modules["xarray"].DataArray(empty, coordinates, x.dims, x.name, attributes)
    result.encoding = x.encoding
    return result


def like(
    x: Any,
    data: Any,
    names: tuple[str, ...],
    quantity: ResultQuantity,
    grid: ResultGrid | None,
    statistics: Sequence[TakenStatistic],
) -> Any:
    """`x` with new values, and a first dimension for a bank's `names`. `grid` is set if the steps changed the grid.

    What says how the input was packed is dropped, since it would pack or mask the result in the same way.
    """
    x = _on_grid(x, grid, statistics) if grid else x
    x = x.expand_dims({bank_axis_name(x.dims): list(names)}) if names else x
    result = x.copy(deep=False, data=data)
    result.encoding = {key: value for key, value in x.encoding.items() if key == "grid_mapping"}
    result.attrs = true_attributes({key: value for key, value in x.attrs.items() if key not in PACKING}, quantity)
    return result


def _images(dataset: Any) -> list[Any]:
    """The numeric variables that describe no other, as bounds do. Those with the most dimensions come first."""
    variables = dataset.variables.values()
    describing = {name for variable in variables for name in cf.referenced((), variable.encoding | variable.attrs)}
    images = [
        x for name, x in dataset.data_vars.items() if x.ndim and x.dtype.kind in _NUMERIC and name not in describing
    ]
    return sorted(images, key=lambda x: -x.ndim)


class Reached(NamedTuple):
    """The dimensions of a variable that the steps act on."""

    filtered: set[Any]
    """The dimensions along which any step reads other voxels."""
    changed: set[Any]
    """The dimensions along which the result has another grid."""


def _with_results(dataset: Any, results: Mapping[Any, Any], reached: Mapping[Any, Reached]) -> Any:
    """The Dataset with these results, and without whatever still lies on a grid that they have left."""
    changed = {dim for name in results for dim in reached[name].changed}
    if not changed:
        return dataset.assign(results)
    for name, result in results.items():
        if kept := changed.intersection(result.dims) - reached[name].changed:
            raise JobError(
                f"The steps change the dimension {kept.pop()} of some variables, but not of {name}.",
                "Name the axes in the steps, or give one variable.",
            )
    rest = dataset.drop_dims(changed)
    if lost := [str(x.name) for x in _images(dataset) if x.name not in results and x.name not in rest]:
        warn(f"The variables {', '.join(lost)} can't follow the new grid, and are left out.")
    restated = {name for result in results.values() for name in result.coords}
    return rest.drop_vars(restated, errors="ignore").assign(results)


def each_variable(dataset: Any, reached_by: Callable[[Any], Reached], apply: Callable[[Any], Any]) -> Any:
    """The Dataset with its images filtered. Variables that lack the filtered dimensions stay as they are.

    `reached_by` gives the dimensions along which the steps would filter a variable, and raises JobError if they don't
    fit it.
    """
    images = _images(dataset)
    if not images:
        raise JobError("The Dataset has no numeric variable with a dimension.", "Give one that has.")
    reached = {}
    faults = {}
    for x in images:
        try:
            reached[x.name] = reached_by(x)
        except JobError as error:
            faults[x.name] = error.within(f"The variable {x.name}")
    if not reached:
        raise faults[images[0].name]
    filtered, changed = next(iter(reached.values()))
    results = {}
    for x in images:
        shares_any = not filtered.isdisjoint(x.dims)
        if x.name in faults and filtered <= set(x.dims):
            raise faults[x.name]
        if x.name in faults and shares_any and changed.isdisjoint(x.dims):
            warn(f"The variable {x.name} lacks some of the filtered dimensions, and is left as it is.")
        is_image = shares_any or not filtered or sum(axis.kind == "space" for axis in axes_of(x)) > 1
        if x.name in reached and is_image:
            results[x.name] = apply(x)
    return _with_results(dataset, results, reached)
