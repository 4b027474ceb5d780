"""How the CF conventions tie a variable to those that describe it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from haloconv.base import limits
from haloconv.inputs.model.description import Coordinate, Description
from haloconv.inputs.model.image import choose
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape

UNLIMITED = "unlimited dimension"
"""The key in `Description.extras` of the numbers of the axes along which a netCDF file can grow."""
_NAMING = ("coordinates", "bounds", "climatology", "grid_mapping")
REFERRING = (*_NAMING, "cell_measures")
"""The attributes in which a variable names those that describe it."""


def terms(text: object) -> list[tuple[str, str]]:
    """The terms and their variables in an attribute such as `cell_measures`, which reads "area: cell_area"."""
    return re.findall(r"\b(\w++):\s*+(\S+)", text) if isinstance(text, str) else []


def referenced(dimensions: Iterable[object], attributes: Mapping[str, Any]) -> list[str]:
    """The names of the arrays that describe a variable: coordinates, bounds, cell areas and map projection."""
    texts = [attributes.get(key) for key in _NAMING]
    named = [word.rstrip(":") for text in texts if isinstance(text, str) for word in text.split()]
    measures = [name for _, name in terms(attributes.get("cell_measures"))]
    return [*(name for name in dimensions if isinstance(name, str)), *named, *measures]


def coordinates_of(
    variable: str, dimensions: Iterable[str], attributes: Mapping[str, Any], find: Callable[[str], Coordinate | None]
) -> tuple[Coordinate, ...]:
    """All that a variable refers to, and that those refer to in turn."""
    found = []
    pending = referenced(dimensions, attributes)
    seen = {variable}
    while pending:
        name = pending.pop(0)
        if name not in seen:
            seen.add(name)
            if coordinate := find(name):
                found.append(coordinate)
                pending += referenced(coordinate.dimensions, coordinate.attributes)
    return tuple(found)


def nan_marker(fill: object) -> dict[str, float]:
    """The attribute that declares NaN to be a hole, if a file's fill value is NaN. Other attributes leave NaN out."""
    return {"_FillValue": math.nan} if fill is not None and np.any(fill != fill) else {}


def data_variables(candidates: dict[str, str], describing: Set[str], asked: str | None) -> dict[str, str]:
    """The candidates but those that describe others, unless one of those is asked for or there is nothing else."""
    return {key: what for key, what in candidates.items() if key not in describing or key == asked} or candidates


def coordinate_values(stored: Array) -> Array:
    """A netCDF coordinate's numbers in native byte order, or its text.

    The classic formats keep text as single characters, along one more dimension.
    """
    if stored.dtype.kind != "S":
        return stored.astype(stored.dtype.newbyteorder("="))
    rows = np.ascontiguousarray(np.atleast_1d(stored))
    return np.char.decode(rows.view(f"S{rows.shape[-1]}")[..., 0], "utf-8", "replace")


def why_unusable(coordinate: Coordinate, lengths: Mapping[str, int]) -> str | None:
    """A note, if a coordinate can't go with a variable whose dimensions have these lengths."""
    if math.prod(coordinate.shape) > limits.COORDINATES:
        return f"The coordinate {coordinate.name} has over {limits.COORDINATES:,} values, and is not copied."
    if any(lengths.get(dimension, n) != n for dimension, n in zip(coordinate.dimensions, coordinate.shape)):
        return f"The coordinate {coordinate.name} is not as long as its axis, and is not copied."
    return None


def usable(found: Iterable[Coordinate], lengths: Mapping[str, int]) -> tuple[tuple[Coordinate, ...], tuple[str, ...]]:
    """The coordinates that can go with a variable, and a note for each of the others."""
    judged = [(coordinate, why_unusable(coordinate, lengths)) for coordinate in found]
    return tuple(coordinate for coordinate, note in judged if not note), tuple(note for _, note in judged if note)


def describe_variable(
    name: str,
    dimensions: tuple[str, ...],
    shape: Shape,
    found: Iterable[Coordinate],
    file_attributes: dict[str, Any],
    unlimited: tuple[int, ...],
) -> tuple[Description, tuple[str, ...]]:
    """A variable's description with its usable coordinates, and a note for each of the other coordinates.

    `unlimited` has the numbers of the axes along which the file can grow.
    """
    coordinates, notes = usable(found, dict(zip(dimensions, shape)))
    extras = {UNLIMITED: unlimited} if unlimited else {}
    return Description(name, dimensions, coordinates, file_attributes=file_attributes, extras=extras), notes


def choose_variable(name: str, candidates: dict[str, str], describing: Set[str], asked: str | None) -> str:
    """The variable that was asked for, or the only one that doesn't describe others. Raises JobError."""
    if asked in candidates:
        return str(asked)
    return choose(name, "variable", data_variables(candidates, describing, asked), asked)
