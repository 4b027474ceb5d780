"""Chooses the axes that each level of a pyramid halves."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from haloconv.axes.axis import Axes, Axis, spatial
from haloconv.inputs.model.image import Image
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape, ceil_div

_COARSEST_SIDE = 256
"""An automatic pyramid ends with the first level that is no longer than this on every spatial axis."""
_ALIKE_SIZES = math.sqrt(2)
"""Axes are halved together if their voxel sizes differ by less than this factor."""


def inherited_levels(image: Image) -> int:
    """The number of levels of an input's pyramid, from the one that is read to the coarsest."""
    if image.placement:
        return len(image.placement.multiscale["datasets"])
    return max(1, sum(math.prod(shape) <= math.prod(image.array.shape) for shape in image.levels))


def without_pyramid(image: Image) -> Image:
    """The image as if it had no coarser levels for an output to inherit."""
    placement = image.placement
    if placement:
        multiscale = placement.multiscale | {"datasets": placement.multiscale["datasets"][:1]}
        placement = placement._replace(multiscale=multiscale)
    return dataclasses.replace(image, levels=(), placement=placement)


def all_halvings(shape: Shape, axes: Axes, sizes: list[float]) -> Iterator[Shape]:
    """The halving of every possible level after the first: a factor of 2 or 1 for each axis.

    The axes with the finest voxels are halved first, until the voxels are nearly cubes.
    """
    while long := [a for a in spatial(axes) if shape[a] > 1]:
        finest = min(sizes[a] for a in long)
        step = tuple(2 if a in long and sizes[a] < finest * _ALIKE_SIZES else 1 for a in range(len(shape)))
        yield step
        shape = tuple(map(ceil_div, shape, step))
        sizes = [size * factor for size, factor in zip(sizes, step)]


def halvings(shape: Shape, axes: Axes, sizes: list[float], levels: int | str) -> list[Shape]:
    """The halvings of a pyramid with this many levels, or with "auto". Raises JobError if there can't be that many."""
    steps: list[Shape] = []
    possible = all_halvings(shape, axes, sizes)

    def needs_another() -> bool:
        if levels == "auto":
            return max(shape[axis] for axis in spatial(axes)) > _COARSEST_SIDE
        return len(steps) + 1 < int(levels)

    while needs_another():
        if (step := next(possible, None)) is None:
            raise JobError(f"level {len(steps)} is already one voxel.", f"Give auto, or at most {len(steps) + 1}.")
        steps.append(step)
        shape = tuple(map(ceil_div, shape, step))
    return steps


def plane_halvings(shape: Shape, levels: int | str) -> list[Shape]:
    """The halvings of a TIFF's pyramid, whose levels halve the last two axes and no other. Raises JobError."""
    steps = halvings(shape[-2:], (Axis(), Axis()), [1.0, 1.0], levels)
    return [(1,) * (len(shape) - 2) + step for step in steps]
