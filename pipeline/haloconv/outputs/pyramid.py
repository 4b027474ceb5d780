"""Which axes each level of a pyramid halves."""

from __future__ import annotations

import math

from haloconv.base.axes import Axes, Axis, spatial
from haloconv_workers.core.region import Shape, ceil_div

_SMALLEST = 256
"""An automatic pyramid ends with the first level that is no longer than this on every spatial axis."""


def halvings(shape: Shape, axes: Axes, sizes: list[float], levels: int | str) -> list[Shape]:
    """For each level after the first, 2 or 1 by axis. Fine axes are halved first, until voxels are nearly cubes."""
    steps: list[Shape] = []
    space = spatial(axes)
    while max(shape[a] for a in space) > _SMALLEST if levels == "auto" else len(steps) + 1 < int(levels):
        long = [a for a in space if shape[a] > 1]
        if not long:
            raise ValueError(f"level {len(steps)} is already one voxel. Ask for {len(steps) + 1} levels at most.")
        finest = min(sizes[a] for a in long)
        steps.append(tuple(2 if a in long and sizes[a] < finest * math.sqrt(2) else 1 for a in range(len(shape))))
        shape = tuple(map(ceil_div, shape, steps[-1]))
        sizes = [size * factor for size, factor in zip(sizes, steps[-1])]
    return steps


def plane_halvings(shape: Shape, levels: int | str) -> list[Shape]:
    """For a TIFF, whose levels halve the last two axes and no other."""
    steps = halvings(shape[-2:], (Axis(), Axis()), [1.0, 1.0], levels)
    return [(1,) * (len(shape) - 2) + step for step in steps]
