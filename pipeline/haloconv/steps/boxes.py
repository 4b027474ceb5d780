"""Fits the key `size` of a step with a box to a volume."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from haloconv.axes import per_axis
from haloconv.axes.units import Quantity
from haloconv.steps.context import Context
from haloconv.steps.linear import fitted_sizes
from haloconv.steps.settings import WindowSettings
from haloconv.steps.sphere import Globe
from haloconv.steps.weights.load import check_size
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.row_weights import RowWeights
from haloconv_workers.steps.sphere_windows import MeridionalBox, ZonalBox


class Box(NamedTuple):
    axes: list[int]
    flat: list[int]
    """The side along each of the axes, in voxels. It is 1 where the side is a distance on the Earth."""
    origin: list[int]
    on_earth: list[RowWeights]
    """The sides that are such distances. The one across the rows is first, so a box's width suits its middle row."""
    meaning: dict[str, Any]


def _sides_on_earth(globe: Globe, distances: dict[int, float], is_centred: bool) -> list[RowWeights]:
    sides: list[RowWeights] = []
    if globe.row_axis in distances:
        sides.append(MeridionalBox(globe.parallels, distances[globe.row_axis], is_centred))
    if globe.meridians and globe.column_axis in distances:
        sides.append(ZonalBox(globe.parallels, globe.meridians, distances[globe.column_axis], is_centred))
    return sides


def _side(pixels: float, is_odd: bool) -> int:
    pixels = min(pixels, sys.maxsize)
    return 2 * int(pixels / 2) + 1 if is_odd else max(1, round(pixels))


def fitted_box(context: Context, spec: WindowSettings, is_centred: bool = False) -> Box:
    """The box that the keys `size` and `origin` give, to the nearest voxel.

    With `is_centred`, a side with a unit gets the nearest odd number of voxels. An even one would move the result by
    half a voxel.
    """
    chosen, pixels, distances = fitted_sizes(context, spec, "size", none=1)
    with context.at("size"):
        sides = context.line_up(spec, "size", chosen, 1)
        size = [_side(length, is_centred and isinstance(given, Quantity)) for length, given in zip(pixels, sides)]
        check_size((max(size),))
        for given in sides:
            if isinstance(given, float) and not given.is_integer():
                raise JobError(f"{given:g} is not a whole number of pixels.", "Round it, or give it a unit.")
        per_axis.check_rank(context.axes, chosen, size)
    if is_centred and max(size) == 1 and not distances and any(isinstance(given, Quantity) for given in sides):
        context.notes.warnings.append(f"{context.where('size')}: the size is under two voxels, so the window has one.")
    flat = [1 if axis in distances else length for axis, length in zip(chosen, size)]
    with context.at("origin"):
        if any(shift and axis in distances for axis, shift in zip(chosen, context.line_up(spec, "origin", chosen))):
            raise JobError("a box on the Earth is centred on its voxel.", "Leave origin out.")
    origin = context.origin(spec, chosen, flat)
    meaning: dict[str, Any] = {"axes": chosen, "size": size, "origin": origin}
    if not distances:
        return Box(chosen, flat, origin, [], meaning)
    meaning["size_m"] = [distances.get(axis) for axis in chosen]
    return Box(chosen, flat, origin, _sides_on_earth(Globe.of(context), distances, is_centred), meaning)
