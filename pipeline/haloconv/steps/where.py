"""Applies an output's `where` to its program, and gives that step its float64 counterpart."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from haloconv.steps.reference import Exact, Sampler, exact_results
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import Node, Program, Value
from haloconv_workers.steps.where import Where


def masked(program: Program, mask: Value, outside: float) -> Program:
    """A program whose outputs are `outside` wherever `mask`, one of its values on their grid, is 0 or a hole.

    If the mask comes from one extra input alone, a run reads that input first and skips the blocks outside it.
    """
    added = tuple(Node(Where(float(outside)), (output, mask)) for output in program.outputs)
    outputs = tuple(Value(len(program.nodes) + number) for number in range(len(added)))
    return dataclasses.replace(program, nodes=program.nodes + added, outputs=outputs)


@exact_results.register
def _where(step: Where, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    values, size = sources[0](region)
    mask = sources[1](region).values
    inside = (mask != 0) & ~np.isnan(mask)
    return [Exact(np.where(inside, values, step.outside), np.where(inside, size, 0))]
