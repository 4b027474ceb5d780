"""Says in CF's attribute `cell_methods` which statistic a binned or reduced result is, such as "time: mean"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any

_METHODS = {
    "max": "maximum",
    "min": "minimum",
    "sum": "sum",
    "mean": "mean",
    "median": "median",
    "std": "standard_deviation",
}
"""CF's name for each statistic that it has one for."""


def cell_methods(
    attributes: Mapping[str, Any],
    statistics: Sequence[tuple[str, Sequence[int]]],
    changed_axes: Set[int],
    dimensions: Sequence[str],
) -> str | None:
    """The methods in the input's attributes, and then the result's. `dimensions` has the names of the input's axes.

    The result is None if there are none, or if CF has no name for one, since the rest would then mislead.
    """
    methods = [str(attributes.get("cell_methods", ""))]
    for statistic, axes in statistics:
        # A statistic that was spread over the input's voxels again is no method of those cells.
        if names := [f"{dimensions[axis]}:" for axis in axes if axis in changed_axes]:
            if statistic not in _METHODS:
                return None
            methods += [*names, _METHODS[statistic]]
    return " ".join(methods).strip() or None
