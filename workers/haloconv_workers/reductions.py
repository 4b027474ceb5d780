"""Replaces each reduction of a program by its phases, so that the program can be cut into passes over small blocks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape
from haloconv_workers.program import Node, Program, Value, pruned, result_dtypes
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.broadcast import Broadcast
from haloconv_workers.steps.reduction.copying import Copy
from haloconv_workers.steps.reduction.phases import SOURCE, Phase
from haloconv_workers.steps.reduction.step import Reduce

MOST_DECODED_BYTES = 512 << 20
"""If even the smallest block of a phase would decode more of the input than this, the phase reads a stored copy."""


class Expanded(NamedTuple):
    """A program that has phases in place of its reductions."""

    program: Program
    stored: dict[Value, Reduce | None]
    """The values that must be stored before a later step reads them, each with the reduction that it belongs to."""


class _Nodes:
    """The nodes of the new program. Equal nodes are merged, as a median is with the one within a `mad`."""

    def __init__(self) -> None:
        self.numbers: dict[Node, int] = {}
        self.stored: set[Value] = set()

    def add(self, step: Step, *sources: Value) -> Value:
        """Add a node, and give its first result."""
        return Value(self.numbers.setdefault(Node(step, sources), len(self.numbers)))

    def is_independent_of_blocks(self, value: Value) -> bool:
        return all(step.is_independent_of_blocks for step, _ in pruned(list(self.numbers), [value]).nodes)

    def add_phases(self, phases: Sequence[Phase], source: Value, grid: GridMap) -> Value:
        """Add the phases of a reduction, and give its result. `grid` is how that lies on the source."""
        values = {SOURCE: source}
        for number, phase in enumerate(phases):
            values[number] = self.add(phase.step, *(values[own] for own in phase.sources))
        # The last box may reach beyond the volume, and the result's one voxel must not.
        last = len(phases) - 1
        values[last] = self.add(Broadcast(grid.relative_to(phases[last].grid)), values[last])
        self.stored.update(values[number] for number, phase in enumerate(phases) if phase.is_stored)
        return values[last]


def _width(chunks: Shape, grid: GridMap, axes: Sequence[int]) -> float:
    """The voxels of a value's grid that one chunk of the input spans across the reduced axes."""
    sides = np.abs(np.linalg.inv(np.array(grid.matrix, float))) @ chunks
    return math.prod(min(max(side, 1), n) for axis, (side, n) in enumerate(zip(sides, grid.shape)) if axis not in axes)


def in_phases(
    program: Program, volume: Shape, input_dtypes: Sequence[DType], marked: Collection[Value], chunks: Shape = ()
) -> Expanded:
    """Break a program's reductions up. The `marked` values stay stored. `chunks` are the first input's, if any."""
    if not any(isinstance(step, Reduce) for step, _ in program.nodes):
        return Expanded(program, dict.fromkeys(marked))
    grids = program.grids(volume)
    dtypes = result_dtypes(program.nodes, input_dtypes, program.arithmetic)
    nodes = _Nodes()
    renamed = {value: value for value in program.inputs}
    stored: dict[Value, Reduce | None] = {}

    def add_reduction(step: Reduce, source: Value, result: Value) -> Value:
        shape = grids[source].shape
        phases = step.phases(shape, dtypes[source], dtypes[result])
        width = _width(chunks, grids[source], step.axes) if chunks else 1
        # A median of a long series of planes would decode each plane once for each small block.
        is_wide = step.sorts_whole_axes and width * step.count * input_dtypes[0].itemsize > MOST_DECODED_BYTES
        # Each round must see the same values, whatever its blocks.
        may_differ = sum(SOURCE in phase.sources for phase in phases) > 1 and not nodes.is_independent_of_blocks(
            renamed[source]
        )
        voxels = renamed[source]
        if is_wide or may_differ:
            nodes.stored.add(voxels := nodes.add(Copy.across(shape, step.axes, width), voxels))
        return nodes.add_phases(phases, voxels, step.grid_map(shape))

    for number, (step, sources) in enumerate(program.nodes):
        if isinstance(step, Reduce):
            first = add_reduction(step, sources[0], Value(number))
            stored |= dict.fromkeys(nodes.stored - stored.keys(), step)
        else:
            first = nodes.add(step, *(renamed[source] for source in sources))
        renamed |= {Value(number, position): Value(first.node, position) for position in range(step.results)}

    def as_output(value: Value) -> Value:
        if renamed[value] not in nodes.stored:
            return renamed[value]
        # A value is only stored for a step that reads it.
        return nodes.add(Broadcast(GridMap.identity(grids[value].shape)), renamed[value])

    outputs = tuple(map(as_output, program.outputs))
    expanded = dataclasses.replace(program, nodes=tuple(nodes.numbers), outputs=outputs)
    return Expanded(expanded, dict.fromkeys(renamed[value] for value in marked) | stored)
