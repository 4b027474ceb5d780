"""A graph of steps with its dtypes: all that a worker needs to know of a job's arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import DType
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.base import Step, common_constant
from haloconv_workers.steps.unpack import Unpack

INPUT = -1
"""The node number of a program's inputs."""


class Value(NamedTuple):
    """One array of a program: an input, or one result of a node."""

    node: int
    position: int = 0
    """Which of the inputs, or of the node's results."""


class Node(NamedTuple):
    step: Step
    sources: tuple[Value, ...]


@dataclass(frozen=True)
class Program:
    """Each node reads inputs and earlier nodes, and each contributes to an output."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    names: tuple[str, ...]
    """One for each output, which then lie along a new first axis. Empty for one output with no such axis."""
    arithmetic: DType
    """Always real."""
    output: DType
    nodata: int | None = None
    """The value of an integer output that NaN becomes and that valid results avoid. Without one, NaN becomes 0."""
    hole_refusal: str | None = None
    """The message with which NaN stops the job, if the output has no value that is declared for it."""

    def result_shape(self, shape: Shape) -> Shape:
        return (len(self.names), *shape) if self.names else shape

    def halo(self, ndim: int) -> Shape:
        """How far a block's inputs reach beyond it on each axis, at most: along the longest path."""
        halos = {INPUT: (0,) * ndim}
        for number, (step, sources) in enumerate(self.nodes):
            longest = map(max, zip(*(halos[source.node] for source in sources)))
            halos[number] = tuple(map(operator.add, longest, step.reach(ndim)))
        return tuple(map(max, zip(*(halos[output.node] for output in self.outputs))))

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        """For each axis, whether any step looks round its faces."""
        return tuple(map(any, zip((False,) * ndim, *(node.step.wraps(ndim) for node in self.nodes))))

    def regions(self, wanted: Region, volume: Shape) -> dict[int, Region]:
        """By node, and for the inputs: the box around all that its readers need, derived backwards from `wanted`."""
        regions = {output.node: wanted for output in self.outputs}
        for number, (step, sources) in reversed(list(enumerate(self.nodes))):
            needed = step.needs(regions[number], volume)
            for source in sources:
                regions[source.node] = needed.hull(regions.get(source.node, needed))
        return regions

    @property
    def hides_blocks(self) -> bool:
        return all(step.hides_blocks for step, _ in self.nodes)

    @property
    def cost_class(self) -> Hashable:
        """Programs of one cost class take the same memory on any block."""
        nodes = tuple((step.cost_class, sources) for step, sources in self.nodes)
        return nodes, self.outputs, bool(self.names), self.arithmetic, self.output

    def needs(self, wanted: Region, volume: Shape) -> Region:
        return self.regions(wanted, volume)[INPUT]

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
        return None if result == self.nodata else result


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
