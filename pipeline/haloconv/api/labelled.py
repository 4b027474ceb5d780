"""xarray in, xarray out."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from haloconv.axes.axis import bank_axis_name
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.labelled import axes_of
from haloconv.inputs.conventions.packing import PACKING
from haloconv.outputs.inherited import true_attributes
from haloconv.steps.quantity import Quantity
from haloconv_workers.core.errors import JobError

_NUMERIC = "biufc"


def warn(message: str) -> None:
    """It names the first caller outside haloconv."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("haloconv."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def like(x: Any, data: Any, names: tuple[str, ...], quantity: Quantity) -> Any:
    """`x` with new values, and a first dimension for a bank's `names`.

    What says how the input was packed is dropped, since it would pack or mask the result in the same way.
    """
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


def each_variable(dataset: Any, reached_by: Callable[[Any], set[Any]], apply: Callable[[Any], Any]) -> Any:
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
    filtered = next(iter(reached.values()))
    results = {}
    for x in images:
        shares_any = not filtered.isdisjoint(x.dims)
        if x.name in faults and filtered <= set(x.dims):
            raise faults[x.name]
        if x.name in faults and shares_any:
            warn(f"The variable {x.name} lacks some of the filtered dimensions, and is left as it is.")
        is_image = shares_any or not filtered or sum(axis.kind == "space" for axis in axes_of(x)) > 1
        if x.name in reached and is_image:
            results[x.name] = apply(x)
    return dataset.assign(results)
