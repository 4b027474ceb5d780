"""Joins a leading pass and its siblings into one computation, in which their equal nodes run once.

siblings.py decides which passes are joined. A pass without siblings is a joint computation of one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from haloconv.design.graph import Origin
from haloconv.design.passes import Pass
from haloconv.inputs.selection.extra import ExtraInput
from haloconv_workers import executor
from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.executor import BlockCost, Tally
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.schedule import wanted_values
from haloconv_workers.steps.base import Slab


class JointExtra(NamedTuple):
    """An input of a joint computation other than its source."""

    input: ExtraInput
    origin: Origin
    """The input of the job, or the earlier pass, that it comes from."""
    grid: GridMap | None
    """How its grid lies on the source's, or None if it shares that."""

    @property
    def key(self) -> Hashable:
        """A key that is equal for inputs that give the same values."""
        return self.origin, tuple(self.input.view.picks.items()), self.input.matched, self.grid


def _extras(array_pass: Pass, origins: Sequence[Origin]) -> list[JointExtra]:
    grids = dict(enumerate(array_pass.program.input_grids))
    inputs = enumerate(zip(array_pass.extras, origins[1:]), 1)
    return [JointExtra(extra, origin, grids.get(position)) for position, (extra, origin) in inputs]


class JointComputation:
    """One or more passes that read their source once, together. Each method takes one block for each pass."""

    def __init__(self, passes: Sequence[Pass], origins: Sequence[Sequence[Origin]]) -> None:
        """`origins` has the origins of each pass's inputs. The passes have one source, and compute in one dtype."""
        self.passes = tuple(passes)
        self.source = passes[0].source
        extras_by_pass = list(map(_extras, passes, origins))
        self.extras = extras_by_pass[0]
        """The inputs beside the source, each once."""
        self.programs = [passes[0].program]
        """For each pass, a program that has the nodes of all the passes, and the outputs of just that pass."""
        self.node_numbers: list[Sequence[int]] = [range(len(passes[0].program.nodes))]
        """For each pass, the number that each of its nodes has among the nodes of all."""
        if len(passes) > 1:
            self._merge(extras_by_pass)

    def _merge(self, extras_by_pass: list[list[JointExtra]]) -> None:
        extras = {extra.key: extra for own in extras_by_pass for extra in own}
        positions = {key: position for position, key in enumerate(extras, 1)}
        nodes: dict[Node, int] = {}
        outputs = []
        self.node_numbers = []
        for array_pass, own_extras in zip(self.passes, extras_by_pass):
            own_positions = [0, *(positions[extra.key] for extra in own_extras)]
            numbers, own_outputs = _add_nodes(nodes, array_pass.program, own_positions)
            self.node_numbers.append(numbers)
            outputs.append(own_outputs)
        self.extras = list(extras.values())
        all_nodes = tuple(nodes)
        grids = None, *(extra.grid for extra in self.extras)
        self.programs = [
            dataclasses.replace(array_pass.program, nodes=all_nodes, outputs=own_outputs, input_grids=grids)
            for array_pass, own_outputs in zip(self.passes, outputs)
        ]

    @functools.cached_property
    def reads_source(self) -> bool:
        """False if no pass reads the source, as when a mask is computed from an extra input."""
        read = [node.sources for node in self.programs[0].nodes] + [program.outputs for program in self.programs]
        return any(Value(INPUT) in values for values in read)

    def _result_regions(self, blocks: Sequence[Region]) -> list[Region]:
        return [array_pass.wanted(block) for array_pass, block in zip(self.passes, blocks)]

    def input_regions(self, blocks: Sequence[Region]) -> tuple[Region, ...]:
        """The region of the source, and of each extra input, that these blocks are computed from."""
        if len(self.passes) == 1:
            return self.passes[0].input_regions(blocks[0])
        wanted = wanted_values(self.programs, self._result_regions(blocks))
        return self.programs[0].input_regions(wanted, self.source.shape)

    def estimate(self, device: Device, blocks: Sequence[Region]) -> BlockCost:
        """The methods, time and memory that these blocks would take together."""
        views = self.source, *(extra.input.view for extra in self.extras)
        slabs = [Slab.contiguous(region, view.array.dtype) for region, view in zip(self.input_regions(blocks), views)]
        return executor.estimate_together(self.programs, device, self.source.shape, slabs, self._result_regions(blocks))

    def compute(
        self,
        runtime: Runtime,
        inputs: Sequence[Array],
        held: Sequence[Region],
        blocks: Sequence[Region],
        outs: Sequence[Array],
    ) -> list[Tally]:
        """Fill each of `outs` with its block, from inputs on the device that hold the regions `held`.

        Returns each pass's counts of clipped values and of holes that were stored as integers.
        """
        wanted = self._result_regions(blocks)
        return executor.compute_together(self.programs, runtime, self.source.shape, inputs, held, wanted, outs)


def _add_nodes(
    nodes: dict[Node, int], program: Program, positions: Sequence[int]
) -> tuple[list[int], tuple[Value, ...]]:
    """Add a program's nodes to `nodes`, with its inputs at these positions. Returns their numbers, and its outputs."""
    numbers: list[int] = []

    def renamed(value: Value) -> Value:
        if value.node == INPUT:
            return Value(INPUT, positions[value.position])
        return Value(numbers[value.node], value.position)

    for step, sources in program.nodes:
        numbers.append(nodes.setdefault(Node(step, tuple(map(renamed, sources))), len(nodes)))
    return numbers, tuple(map(renamed, program.outputs))
