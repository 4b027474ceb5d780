"""Finds the values of a program that are constant over a region, so that a block may need no computing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import INPUT, Program, Value
from haloconv_workers.steps.base import Step, common_constant


def has_constant_regions(step: Step) -> bool:
    """True if a step may know its result in a region without all its sources, as a deskew does beyond its planes."""
    return type(step).constant_in is not Step.constant_in


def constant_in(
    program: Program, volume: Shape, values: Sequence[Value], wanted: Region, inputs: Mapping[int, float]
) -> float | None:
    """The one number that all these values have throughout `wanted`, if that is known without computing them.

    `inputs` has, by position, the number that an input has in all that the region needs of it.
    """
    grids = program.grids(volume)
    regions = program.regions(dict.fromkeys(values, wanted), grids)
    known: dict[Value, float | None] = {Value(INPUT, position): number for position, number in inputs.items()}
    for node, (step, sources) in enumerate(program.nodes):
        if region := regions.get(Value(node)):
            number = step.constant_in(region, grids[sources[0]].shape, [known.get(source) for source in sources])
            known |= {Value(node, position): number for position in range(step.results)}
    return common_constant(map(known.get, values))
