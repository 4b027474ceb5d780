"""A graph of steps with its dtypes: all that a worker needs to know of a job's arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.grid import GridMap, Reach
from haloconv_workers.core.layout import DType
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.base import Step, common_constant
from haloconv_workers.steps.binning import Bin
from haloconv_workers.steps.unpack import Unpack

INPUT = -1
"""The node number of a program's inputs."""


class Value(NamedTuple):
    """One array of a program: an input, or one result of a node."""

    node: int
    position: int = 0
    """The position among the inputs, or among the node's results."""


class Node(NamedTuple):
    """One step of a program, with the values that it reads."""

    step: Step
    sources: tuple[Value, ...]


def _common_grid(grids: dict[int, GridMap], values: Iterable[Value]) -> GridMap:
    first, *rest = (grids[value.node] for value in values)
    for other in rest:
        if other != first:
            raise ValueError(f"A program combines values that lie on different grids: {first} and {other}.")
    return first


@dataclass(frozen=True)
class Program:
    """A graph of steps. Each node reads inputs and earlier nodes, and each contributes to an output.

    Each value has its own grid. The inputs share one, whose shape is called `volume`. So do the sources of each node,
    and so do the outputs. Shapes go forward from the inputs, and regions go backward from the outputs.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    names: tuple[str, ...]
    """The names of outputs that lie along a new first axis. A single output without such an axis has no name."""
    arithmetic: DType
    """The real dtype in which the steps compute."""
    output: DType
    nodata: int | None = None
    """The value of an integer output that NaN becomes and that valid results avoid. Without one, NaN becomes 0."""
    hole_refusal: str | None = None
    """The message with which NaN stops the job, if the output has no value that is declared for it."""

    def result_shape(self, shape: Shape) -> Shape:
        """The shape of the array that holds all outputs over a region of this shape."""
        return (len(self.names), *shape) if self.names else shape

    def grids(self, volume: Shape) -> dict[int, GridMap]:
        """By node, and for the inputs: how the grid of its values lies on the inputs' grid."""
        grids = {INPUT: GridMap.identity(volume)}
        for number, (step, sources) in enumerate(self.nodes):
            source = _common_grid(grids, sources)
            grids[number] = source.then(step.grid_map(source.shape))
        return grids

    def output_grid(self, volume: Shape) -> GridMap:
        """How the outputs' grid lies on the inputs' grid."""
        return _common_grid(self.grids(volume), self.outputs)

    def reaches(self, volume: Shape) -> tuple[Reach, ...]:
        """For each axis, what a block of the output reads of the inputs at most: along the longest path.

        Raises ValueError unless each voxel of the output covers a box of whole voxels of the inputs.
        """
        ndim = len(volume)
        grids = self.grids(volume)
        halos: dict[int, tuple[float, ...]] = {INPUT: (0,) * ndim}
        for number, (step, sources) in enumerate(self.nodes):
            longest = map(max, zip(*(halos[source.node] for source in sources)))
            own = (reach * axis.scale for reach, axis in zip(step.reach(ndim), grids[sources[0].node].axes))
            halos[number] = tuple(map(operator.add, longest, own))
        halo = map(max, zip(*(halos[output.node] for output in self.outputs)))
        grid = _common_grid(grids, self.outputs)
        if any(number % 1 for axis in grid.axes for number in axis):
            raise ValueError(f"The voxels of a program's output cover fractions of its input's voxels: {grid}.")
        axes = zip(grid.axes, halo, self.wraps(ndim))
        return tuple(Reach(int(axis.scale), int(axis.offset), math.ceil(width), wraps) for axis, width, wraps in axes)

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        """For each axis, whether any step looks round its faces."""
        return tuple(map(any, zip((False,) * ndim, *(node.step.wraps(ndim) for node in self.nodes))))

    def regions(self, wanted: Region, grids: dict[int, GridMap]) -> dict[int, Region]:
        """By node, and for the inputs: the box around all that its readers need, derived backwards from `wanted`."""
        regions = {output.node: wanted for output in self.outputs}
        for number, (step, sources) in reversed(list(enumerate(self.nodes))):
            needed = step.needs(regions[number], grids[sources[0].node].shape)
            for source in sources:
                regions[source.node] = needed.hull(regions.get(source.node, needed))
        return regions

    @property
    def hides_blocks(self) -> bool:
        return all(step.hides_blocks for step, _ in self.nodes)

    @property
    def cost_class(self) -> Hashable:
        """A key that is equal for programs that take the same memory on any block."""
        nodes = tuple((step.cost_class, sources) for step, sources in self.nodes)
        return nodes, self.outputs, bool(self.names), self.arithmetic, self.output

    def needs(self, wanted: Region, volume: Shape) -> Region:
        """The region of the inputs that a region of the output needs."""
        return self.regions(wanted, self.grids(volume))[INPUT]

    def follows_nodata(self, value: Value) -> bool:
        """Tell if a value already marks its holes as the output does, or the output has no nodata value."""
        if self.nodata is None:
            return True
        return value.node != INPUT and self.nodes[value.node].step.result_nodata == self.nodata

    def of_constant(self, value: float) -> float | None:
        """The result, before conversion, if the first input is `value` everywhere. None where it isn't known."""
        results: list[float | None] = []

        def constant(source: Value) -> float | None:
            if source.node != INPUT:
                return results[source.node]
            return value if source.position == 0 else None

        for step, sources in self.nodes:
            known = [found for found in map(constant, sources) if found is not None]
            results.append(step.of_constants(known) if len(known) == len(sources) else None)
        result = common_constant(map(constant, self.outputs))
        # A valid result on the nodata value is stored as another.
        return None if result == self.nodata and not all(map(self.follows_nodata, self.outputs)) else result


def binning_program(factors: Shape, dtype: DType, hole: float | None) -> Program:
    """A program that bins an array and keeps its dtype and its holes, as a level of a pyramid does."""
    step = Bin(factors, hole, stored=dtype)
    nodes = (Node(step, (Value(INPUT),)),)
    return Program(nodes, (Value(0),), (), arithmetic_dtype(dtype, None), dtype, step.result_nodata)


def program_arithmetic(nodes: Sequence[Node], source: DType, output: DType | None) -> DType:
    """The precision that a program needs for its first input, with that input's packing, and for its output."""
    unpacks = [step for step, sources in nodes if isinstance(step, Unpack) and sources == (Value(INPUT),)]
    return np.result_type(arithmetic_dtype(source, output), *(step.precision(source) for step in unpacks))


def result_dtypes(nodes: Sequence[Node], inputs: Sequence[DType], arithmetic: DType) -> dict[Value, DType]:
    """The dtype of every value. Values from extra inputs alone keep the precision of those inputs."""
    dtypes = {Value(INPUT, position): dtype for position, dtype in enumerate(inputs)}
    from_extras = set(dtypes) - {Value(INPUT)}
    for number, (step, sources) in enumerate(nodes):
        results = [Value(number, position) for position in range(step.results)]
        source_dtypes = [dtypes[source] for source in sources]
        real = arithmetic
        if from_extras.issuperset(sources):
            from_extras.update(results)
            real = np.result_type(real, *(arithmetic_dtype(dtype, None) for dtype in source_dtypes))
        dtypes |= dict.fromkeys(results, step.result_dtype(source_dtypes, real))
    return dtypes
