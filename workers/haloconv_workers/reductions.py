"""Replaces each reduction of a program by its stages, so that the program can be cut into passes over small blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape
from haloconv_workers.program import Node, Program, Value, pruned, result_dtypes
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.broadcast import Broadcast
from haloconv_workers.steps.reduction.stages import SOURCE, Stage
from haloconv_workers.steps.reduction.step import Reduce


class _Nodes:
    """The nodes of the new program. Equal nodes are merged, as a median is with the one within a `mad`."""

    def __init__(self) -> None:
        self.numbers: dict[Node, int] = {}
        self.stored: set[Value] = set()

    def add(self, step: Step, *sources: Value) -> Value:
        """Add a node, and give its first result."""
        return Value(self.numbers.setdefault(Node(step, sources), len(self.numbers)))

    def add_stages(self, stages: Sequence[Stage], source: Value, grid: GridMap) -> Value:
        """Add the stages of a reduction, and give its result. `grid` is how that lies on the source."""
        values = {SOURCE: source}
        for number, stage in enumerate(stages):
            values[number] = self.add(stage.step, *(values[own] for own in stage.sources))
        # The last box may reach beyond the volume, and the result's one voxel must not.
        last = len(stages) - 1
        values[last] = self.add(Broadcast(grid.relative_to(stages[last].grid)), values[last])
        self.stored.update(values[number] for number, stage in enumerate(stages) if stage.is_stored)
        is_read_again = sum(SOURCE in stage.sources for stage in stages) > 1
        if is_read_again and not all(step.hides_blocks for step, _ in pruned(list(self.numbers), [source]).nodes):
            # Each round must see the same values, whatever its blocks.
            self.stored.add(source)
        return values[last]


def in_stages(
    program: Program, volume: Shape, input_dtypes: Sequence[DType], marked: Collection[Value]
) -> tuple[Program, Collection[Value]]:
    """The program with stages in place of its reductions, and its values to store. Those include the `marked` ones."""
    if not any(isinstance(step, Reduce) for step, _ in program.nodes):
        return program, marked
    grids = program.grids(volume)
    dtypes = result_dtypes(program.nodes, input_dtypes, program.arithmetic)
    nodes = _Nodes()
    renamed = {value: value for value in program.inputs}
    for number, (step, sources) in enumerate(program.nodes):
        if isinstance(step, Reduce):
            shape = grids[sources[0]].shape
            stages = step.stages(shape, dtypes[sources[0]], dtypes[Value(number)])
            first = nodes.add_stages(stages, renamed[sources[0]], step.grid_map(shape))
        else:
            first = nodes.add(step, *(renamed[source] for source in sources))
        renamed |= {Value(number, position): Value(first.node, position) for position in range(step.results)}

    def as_output(value: Value) -> Value:
        # A value is only stored for a step that reads it.
        is_stored = renamed[value] in nodes.stored
        return (
            nodes.add(Broadcast(GridMap.identity(grids[value].shape)), renamed[value]) if is_stored else renamed[value]
        )

    outputs = tuple(map(as_output, program.outputs))
    staged = dataclasses.replace(program, nodes=tuple(nodes.numbers), outputs=outputs)
    return staged, nodes.stored | {renamed[value] for value in marked}
