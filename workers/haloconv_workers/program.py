"""A graph of steps with its dtypes: all that a worker needs to know of a job's arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.errors import Refusal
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


def _common_grid(grids: Mapping[Value, GridMap], values: Iterable[Value]) -> GridMap:
    first, *rest = (grids[value] for value in values)
    for other in rest:
        if not other.is_close(first):
            raise ValueError(f"A program combines values that lie on different grids: {first} and {other}.")
    return first


def _results(number: int, step: Step) -> list[Value]:
    return [Value(number, position) for position in range(step.results)]


class Pruned(NamedTuple):
    """The part of a graph that some outputs need."""

    nodes: tuple[Node, ...]
    values: dict[Value, Value]
    """The new name of each value that is kept, by its old name."""
    kept: list[int]
    """The old number of each node."""

    @property
    def read(self) -> list[Value]:
        """The values that this part reads and doesn't compute, by their old names and in order."""
        return sorted(old for old, new in self.values.items() if new.node == INPUT)


def pruned(nodes: Sequence[Node], outputs: Iterable[Value], inputs: Mapping[Value, int] | None = None) -> Pruned:
    """Drop the nodes that the outputs don't need. A value in `inputs` is not computed, but read at that position."""
    given = inputs or {}
    needed = set(outputs)
    kept = []
    for number, (step, sources) in reversed(list(enumerate(nodes))):
        if any(value in needed and value not in given for value in _results(number, step)):
            kept.append(number)
            needed.update(sources)
    kept.reverse()
    values = {value: value for value in needed if value.node == INPUT}
    values |= {value: Value(INPUT, position) for value, position in given.items() if value in needed}
    for new, old in enumerate(kept):
        for value in _results(old, nodes[old].step):
            values.setdefault(value, Value(new, value.position))
    renumbered = (Node(nodes[old].step, tuple(values[source] for source in nodes[old].sources)) for old in kept)
    return Pruned(tuple(renumbered), values, kept)


@dataclass(frozen=True)
class Program:
    """A graph of steps. Each node reads inputs and earlier nodes, and each contributes to an output.

    Each value has its own grid, and the shape of the first input's is called `volume`. The sources of one node share a
    grid. Shapes go forward from the inputs, and regions go backward from the outputs.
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
    hole_refusal: Refusal | None = None
    """The error with which NaN stops the job, if the output has no value that is declared for it."""
    input_grids: tuple[GridMap | None, ...] = ()
    """By position: how an input's own grid lies on the first input's.

    An input with None, or with no entry, shares the first input's grid, and is read in the same region.
    """

    def result_shape(self, shape: Shape) -> Shape:
        """The shape of the array that holds all outputs over a region of this shape."""
        return (len(self.names), *shape) if self.names else shape

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        """The inputs, up to the last one that the program reads or has a grid for."""
        read = [value for values in (self.outputs, *(node.sources for node in self.nodes)) for value in values]
        count = max(1, len(self.input_grids), *(value.position + 1 for value in read if value.node == INPUT))
        return tuple(Value(INPUT, position) for position in range(count))

    @functools.cached_property
    def _own_grids(self) -> dict[Value, GridMap]:
        return {value: grid for value, grid in zip(self.inputs, self.input_grids) if grid}

    def grids(self, volume: Shape) -> dict[Value, GridMap]:
        """How the grid of each value lies on the first input's grid."""
        if (grids := self._latest_grids.get(volume)) is None:
            grids = self._derive_grids(volume)
            self._latest_grids.clear()
            self._latest_grids[volume] = grids
        return dict(grids)

    @functools.cached_property
    def _latest_grids(self) -> dict[Shape, dict[Value, GridMap]]:
        """The grids for the latest volume. Each block asks for them, several times if it may be skipped."""
        return {}

    def _derive_grids(self, volume: Shape) -> dict[Value, GridMap]:
        grids = dict.fromkeys(self.inputs, GridMap.identity(volume)) | self._own_grids
        for number, (step, sources) in enumerate(self.nodes):
            source = _common_grid(grids, sources)
            grids |= dict.fromkeys(_results(number, step), source.then(step.grid_map(source.shape)))
        return grids

    def output_grid(self, volume: Shape) -> GridMap:
        """How the grid that the outputs share lies on the first input's grid."""
        return _common_grid(self.grids(volume), self.outputs)

    def reaches(self, volume: Shape) -> tuple[Reach, ...]:
        """For each axis, the most that a block of the output reads of the first input: along the longest path."""
        ndim = len(volume)
        grids = self.grids(volume)
        # A halo is infinite where no formula gives it, and minus infinity for a value that doesn't read the input.
        halos = {value: [-math.inf if value in self._own_grids else 0.0] * ndim for value in self.inputs}
        for number, (step, sources) in enumerate(self.nodes):
            source = grids[sources[0]]
            own = step.grid_map(source.shape)
            halo = list(map(max, zip(*(halos[value] for value in sources))))
            for axis, (reach, wraps) in enumerate(zip(step.reach(ndim), step.wraps(ndim))):
                scale = source.matrix[axis][axis]
                wraps_within = wraps and (source.offset[axis] or source.shape[axis] * scale < volume[axis])
                if halo[axis] >= 0:
                    halo[axis] += reach * abs(scale) if own.has_boxes_along(axis) and not wraps_within else math.inf
            halos |= dict.fromkeys(_results(number, step), halo)
        grid = _common_grid(grids, self.outputs)
        longest = map(max, zip(*(halos[output] for output in self.outputs)))
        return tuple(
            Reach(int(grid.matrix[axis][axis]), int(grid.offset[axis]), math.ceil(width), wraps)
            if math.isfinite(width)
            else Reach(1, 0, max(volume[axis], grid.shape[axis]), wraps, is_exact=False)
            for axis, (width, wraps) in enumerate(zip(longest, self.wraps(ndim)))
        )

    def filters(self, ndim: int) -> tuple[bool, ...]:
        """For each axis, True if any step reads the neighbours of a voxel along it."""
        return tuple(map(any, zip((False,) * ndim, *(node.step.reach(ndim) for node in self.nodes))))

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        """For each axis, whether any step looks round its faces."""
        return tuple(map(any, zip((False,) * ndim, *(node.step.wraps(ndim) for node in self.nodes))))

    def regions(self, wanted: Region | Mapping[Value, Region], grids: Mapping[Value, GridMap]) -> dict[Value, Region]:
        """For each value that is needed: the box around all that its readers need, derived backwards.

        `wanted` is one region of all the outputs, or a region for each of some values. The results of a node share one
        region, and so do the inputs that share the first one's grid. An input that isn't needed gets its first voxel.
        """
        regions = dict.fromkeys(self.outputs, wanted) if isinstance(wanted, Region) else dict(wanted)

        def share_hull(values: Sequence[Value]) -> Region | None:
            if not (asked := [regions[value] for value in values if value in regions]):
                return None
            hull = functools.reduce(Region.hull, asked)
            regions.update(dict.fromkeys(values, hull))
            return hull

        for number, (step, sources) in reversed(list(enumerate(self.nodes))):
            if region := share_hull(_results(number, step)):
                needed = step.needs(region, grids[sources[0]].shape)
                for source in sources:
                    regions[source] = needed.hull(regions[source]) if source in regions else needed
        share_hull([value for value in self.inputs if value not in self._own_grids])
        for value in self.inputs:
            regions.setdefault(value, Region.whole((1,) * len(grids[value].shape)))
        return regions

    @property
    def is_independent_of_blocks(self) -> bool:
        return all(step.is_independent_of_blocks for step, _ in self.nodes)

    @property
    def cost_class(self) -> Hashable:
        """A key that is equal for programs that take the same memory on any block."""
        nodes = tuple((step.cost_class, sources) for step, sources in self.nodes)
        return nodes, self.outputs, bool(self.names), self.arithmetic, self.output, self.input_grids

    def needs(self, wanted: Region, volume: Shape) -> Region:
        """The region of the first input that a region of the output needs."""
        return self.input_regions(wanted, volume)[0]

    def input_regions(self, wanted: Region | Mapping[Value, Region], volume: Shape) -> tuple[Region, ...]:
        """The region of each input that a region of the output needs."""
        regions = self.regions(wanted, self.grids(volume))
        return tuple(regions[value] for value in self.inputs)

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
        results = _results(number, step)
        source_dtypes = [dtypes[source] for source in sources]
        real = arithmetic
        if from_extras.issuperset(sources):
            from_extras.update(results)
            real = np.result_type(real, *(arithmetic_dtype(dtype, None) for dtype in source_dtypes))
        dtypes |= dict.fromkeys(results, step.result_dtype(source_dtypes, real))
    return dtypes
