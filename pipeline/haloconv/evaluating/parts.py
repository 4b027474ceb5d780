"""Cuts a program into parts, at the values that a job would store between its passes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from haloconv.design.cutting import cut_values
from haloconv.design.extents import whole_where_wrapped
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import INPUT, Program, Value, pruned, result_dtypes
from haloconv_workers.reductions import in_phases


class ProgramPart(NamedTuple):
    """A program for one kept value, or for the result. Its inputs are the whole program's, and then kept values."""

    program: Program
    sources: tuple[int | None, ...]
    """For each input, its number among the whole program's inputs and the earlier parts. None if it isn't read."""
    needed: Region
    """The region of the part's grid that the result depends on."""
    grain: Shape
    """The sides of which those of a block must be multiples, so that it holds whole summaries of a reduction."""

    def grains(self, volume: Shape) -> GridMap:
        """The grid that has one voxel for each grain, as it lies on the input's."""
        grid = self.program.output_grid(volume)
        return grid.then(GridMap.of_boxes(grid.shape, self.grain))


def uncut(program: Program, window: Region) -> list[ProgramPart]:
    """The program as its only part."""
    return [ProgramPart(program, tuple(range(len(program.inputs))), window, (1,) * len(window.shape))]


def cut_into_parts(
    program: Program, volume: Shape, dtypes: Sequence[DType], marked: Collection[Value], window: Region
) -> list[ProgramPart]:
    """The parts, each after those that it reads. The last one gives `window` of the result.

    `dtypes` has the dtype of each input, and `marked` has the values that the steps ask to have stored.
    """
    program, marked = in_phases(program, volume, dtypes, marked)
    kept = cut_values(program, volume, marked)
    if not kept:
        return uncut(program, window)
    grids = program.grids(volume)
    regions = program.regions(window, grids)
    value_dtypes = result_dtypes(program.nodes, dtypes, program.arithmetic)
    input_grids = (*program.input_grids, *[None] * (len(dtypes) - len(program.input_grids)))

    def part(whole: Program, earlier: Sequence[Value], needed: Region, grain: Shape) -> ProgramPart:
        read = pruned(program.nodes, whole.outputs, dict.fromkeys(earlier, 0)).read
        own = [value for value in earlier if value in read]
        nodes, values, _ = pruned(program.nodes, whole.outputs, {v: len(dtypes) + i for i, v in enumerate(own)})
        outputs = tuple(values[output] for output in whole.outputs)
        own_grids = (*input_grids, *(grids[value] for value in own))
        inputs = (position if Value(INPUT, position) in read else None for position in range(len(dtypes)))
        sources = (*inputs, *(len(dtypes) + kept.index(value) for value in own))
        own_program = dataclasses.replace(whole, nodes=nodes, outputs=outputs, input_grids=own_grids)
        return ProgramPart(own_program, sources, needed, grain)

    parts = []
    for count, value in enumerate(kept):
        alone = Program(program.nodes, (value,), (), program.arithmetic, value_dtypes[value])
        grain = program.nodes[value.node].step.grain(len(volume))
        parts.append(part(alone, kept[:count], whole_where_wrapped(regions[value], grids[value].shape), grain))
    return [*parts, part(program, kept, window, (1,) * len(volume))]
