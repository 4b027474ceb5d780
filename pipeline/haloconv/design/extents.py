"""Measures how much a program reads for its result: the finest grid on the way, and the halo."""

from __future__ import annotations

import math
from collections.abc import Mapping

from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.program import Program, Value


def finest_shapes(program: Program, grids: Mapping[Value, GridMap]) -> dict[Value, Shape]:
    """For each value, the shape of the finest grid among its own and those that it is computed from.

    The finest grid is the one with the most voxels.
    """
    finest = {value: grid.shape for value, grid in grids.items()}
    for number, (step, sources) in enumerate(program.nodes):
        for position in range(step.results):
            value = Value(number, position)
            finest[value] = max((finest[own] for own in (value, *sources)), key=math.prod)
    return finest


def finest_shape(program: Program, input_shape: Shape) -> Shape:
    """The shape of the finest grid that a program's result lies on, or is computed from."""
    finest = finest_shapes(program, program.grids(input_shape))
    return max((finest[output] for output in program.outputs), key=math.prod)


def result_halo(program: Program, input_shape: Shape) -> Shape:
    """About how far a block reads the first input beyond itself, in voxels of the result."""
    grid = program.output_grid(input_shape)
    # Along an axis whose reach is not exact, measure the region that the middle voxel of the result reads.
    read = program.needs(Region.of([(length // 2, length // 2 + 1) for length in grid.shape]), input_shape).shape
    voxel_sizes = [math.hypot(*column) for column in zip(*grid.matrix)]
    return tuple(
        ceil_div(reach.halo, reach.scale) if reach.is_exact else int(length / size) // 2
        for reach, length, size in zip(program.reaches(input_shape), read, voxel_sizes)
    )


def whole_where_wrapped(region: Region, shape: Shape) -> Region:
    """The region, widened to the whole axis wherever it leaves the array, as it does on an axis that wraps."""
    return Region.of([(a, b) if a >= 0 and b <= n else (0, n) for (a, b), n in zip(region.spans, shape)])
