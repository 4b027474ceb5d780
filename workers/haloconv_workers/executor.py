"""Runs a program on one block. The array API and both halo routes come through here.

`volume` is the shape of the first input, and `wanted` lies on the output's grid. Each result is computed once, over
the box around all that its readers need, and freed after the last of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import DataError
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Conversion, Runtime
from haloconv_workers.program import INPUT, Program, Value, result_dtypes
from haloconv_workers.steps.base import Call, Estimate, Slab
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.sharing import Branch, Schedule, schedule, sharing_key


class Tally(NamedTuple):
    """Values that an integer output couldn't hold."""

    clipped: int = 0
    filled: int = 0


class BlockCost(NamedTuple):
    nodes: dict[int, Estimate]
    """The cost of each node. Nodes that run together are counted at the first."""
    peak: int
    """Bytes on the device, the inputs and output included."""

    @property
    def host_scratch(self) -> int:
        return max((estimate.host_scratch for estimate in self.nodes.values()), default=0)


class _Stage(NamedTuple):
    """One node, or several that share part of their work on one source."""

    nodes: tuple[int, ...]
    sources: tuple[Value, ...]
    results: tuple[Value, ...]
    freed: tuple[Value, ...] = ()
    """The values that no later stage reads."""


class _Schedule:
    """Where every value of a program lies for one block, and the order of the work."""

    def __init__(self, program: Program, volume: Shape, inputs: Sequence[Slab], target: Slab) -> None:
        self._program = program
        self._grids = program.grids(volume)
        ndim = len(volume)
        layout = target.layout
        self.output = Slab(target.region, Layout(layout.shape[-ndim:], layout.strides[-ndim:], layout.dtype))
        """One output within the target."""
        self.slabs = {Value(INPUT, position): slab for position, slab in enumerate(inputs)}
        self.in_target: dict[Value, int] = {}
        """The values that are written straight into the target, with their places among the outputs."""
        regions = program.regions(target.region, self._grids)
        places = {value: place for place, value in enumerate(program.outputs)}
        for value, dtype in result_dtypes(
            program.nodes, [slab.layout.dtype for slab in inputs], program.arithmetic
        ).items():
            if value.node == INPUT:
                continue
            needs_no_conversion = dtype == layout.dtype and program.follows_nodata(value)
            if value in places and needs_no_conversion and regions[value] == target.region:
                self.in_target[value] = places[value]
                self.slabs[value] = self.output
            else:
                self.slabs[value] = Slab.contiguous(regions[value], dtype)
        self.stages = self._with_lifetimes(self._stages())

    def _stages(self) -> list[_Stage]:
        groups: dict[Hashable, list[int]] = {}
        for number, (step, sources) in enumerate(self._program.nodes):
            key: Hashable = number
            if isinstance(step, Linear):
                key = sources, sharing_key(Branch(step, self.slabs[Value(number)]), self.slabs[sources[0]]) or number
            groups.setdefault(key, []).append(number)
        nodes = self._program.nodes
        return [
            _Stage(
                tuple(group),
                nodes[group[0]].sources,
                tuple(Value(number, position) for number in group for position in range(nodes[number].step.results)),
            )
            for group in groups.values()
        ]

    @staticmethod
    def _with_lifetimes(stages: list[_Stage]) -> list[_Stage]:
        last_use = {value: index for index, stage in enumerate(stages) for value in (*stage.results, *stage.sources)}
        return [
            stage._replace(
                freed=tuple(
                    value
                    for value in {*stage.sources, *stage.results}
                    if last_use[value] == index and value.node != INPUT
                )
            )
            for index, stage in enumerate(stages)
        ]

    def copies(self, values: Sequence[Value]) -> list[tuple[Value, int]]:
        """The outputs among these values that must still be converted or copied to their places."""
        outputs = enumerate(self._program.outputs)
        return [(value, place) for place, value in outputs if value in values and self.in_target.get(value) != place]

    def _volume_of(self, stage: _Stage) -> Shape:
        """The shape of the grid that a stage's sources lie on."""
        return self._grids[stage.sources[0]].shape

    def _shared(self, stage: _Stage, device: Device) -> Schedule:
        steps = (self._program.nodes[number].step for number in stage.nodes)
        branches = [
            Branch(step, self.slabs[value]) for step, value in zip(steps, stage.results) if isinstance(step, Linear)
        ]
        return schedule(device, self._volume_of(stage), self.slabs[stage.sources[0]], branches)

    def _slabs_of(self, stage: _Stage) -> tuple[list[Slab], list[Slab]]:
        return [self.slabs[value] for value in stage.sources], [self.slabs[value] for value in stage.results]

    def bind(self, stage: _Stage, runtime: Runtime) -> Call:
        if len(stage.nodes) == 1:
            step = self._program.nodes[stage.nodes[0]].step
            return step.bind(runtime, self._volume_of(stage), *self._slabs_of(stage))
        fill = self._shared(stage, runtime.device).bind(runtime)
        return lambda x, *outs: fill(x, outs)

    def estimate(self, stage: _Stage, device: Device) -> Estimate:
        if len(stage.nodes) == 1:
            step = self._program.nodes[stage.nodes[0]].step
            return step.estimate(device, self._volume_of(stage), *self._slabs_of(stage))
        return self._shared(stage, device).estimate


def bind(
    program: Program, runtime: Runtime, volume: Shape, inputs: Sequence[Slab], target: Slab, tally: Array | None = None
) -> Call:
    """Prepare to fill `target` from inputs that cover `program.needs(target.region)`.

    The result takes an array for each input, and then the target's.
    """
    plan = _Schedule(program, volume, inputs, target)
    calls = [plan.bind(stage, runtime) for stage in plan.stages]
    input_values = tuple(Value(INPUT, position) for position in range(len(inputs)))
    if (
        len(calls) == 1
        and not program.names
        and plan.in_target
        and plan.stages[0][1:3] == (input_values, program.outputs)
    ):
        return calls[0]

    def conversions(values: Sequence[Value]) -> list[tuple[Value, int, tuple[slice, ...], Conversion]]:
        found = []
        for value, place in plan.copies(values):
            slab = plan.slabs[value]
            convert = runtime.conversion(slab.part(target.region).layout, plan.output.layout, program.nodata)
            found.append((value, place, target.region.slices(slab.region), convert))
        return found

    first_conversions = conversions(input_values)
    work = [(stage, call, conversions(stage.results)) for stage, call in zip(plan.stages, calls)]

    def run(*arrays: Array) -> None:
        outputs = list(arrays[-1]) if program.names else [arrays[-1]]
        held = dict(zip(input_values, arrays))
        for value, place, window, convert in first_conversions:
            convert(held[value][window], outputs[place], tally)
        for stage, call, stage_conversions in work:
            for value in stage.results:
                layout = plan.slabs[value].layout
                is_output = value in plan.in_target
                held[value] = outputs[plan.in_target[value]] if is_output else runtime.empty(layout.shape, layout.dtype)
            call(*(held[value] for value in stage.sources + stage.results))
            for value, place, window, convert in stage_conversions:
                convert(held[value][window], outputs[place], tally)
            for value in stage.freed:
                del held[value]

    return run


def estimate(program: Program, device: Device, volume: Shape, inputs: Sequence[Slab], wanted: Region) -> BlockCost:
    """The methods that `bind` would choose, and their time and memory."""
    target = Slab(wanted, Layout.contiguous(program.result_shape(wanted.shape), program.output))
    plan = _Schedule(program, volume, inputs, target)

    def nbytes(values: Sequence[Value]) -> int:
        return sum(plan.slabs[value].layout.nbytes for value in values if value not in plan.in_target)

    estimates = {}
    held = peak = 0
    for stage in plan.stages:
        estimates[stage.nodes[0]] = cost = plan.estimate(stage, device)
        held += nbytes(stage.results)
        peak = max(peak, held + cost.scratch)
        held -= nbytes(stage.freed)
    if program.nodata is not None and not program.nodes:
        # A copy of integers marks those that have the nodata value.
        peak = wanted.size
    return BlockCost(estimates, sum(slab.layout.nbytes for slab in inputs) + target.layout.nbytes + peak)


def launch(
    program: Program,
    runtime: Runtime,
    volume: Shape,
    inputs: Sequence[Array],
    held: Region | Sequence[Region],
    wanted: Region,
    out: Array,
    tally: Array | None = None,
) -> None:
    """Start to fill `out` with `wanted` from inputs that hold `held`. All are on the device.

    `held` is one region, or one for each input. An input may have length 1 on any axis, and is then broadcast.
    """
    regions = [held] * len(inputs) if isinstance(held, Region) else held
    inputs = [x if x.shape == own.shape else runtime.xp.broadcast_to(x, own.shape) for x, own in zip(inputs, regions)]
    slabs = [Slab(own, Layout.of(x)) for x, own in zip(inputs, regions)]
    bind(program, runtime, volume, slabs, Slab(wanted, Layout.of(out)), tally)(*inputs, out)


def compute(
    program: Program,
    runtime: Runtime,
    volume: Shape,
    inputs: Sequence[Array],
    held: Region | Sequence[Region],
    wanted: Region,
    out: Array,
) -> Tally:
    """As `launch`, but it waits for the result. Raises DataError for holes that the output can't mark."""
    tally = runtime.upload(np.zeros(2, np.uint64))
    launch(program, runtime, volume, inputs, held, wanted, out, tally)
    counts = Tally(*map(int, runtime.download(tally)))
    if counts.filled and program.hole_refusal:
        raise DataError(program.hole_refusal)
    return counts


def run_block(
    program: Program,
    runtime: Runtime,
    volume: Shape,
    inputs: Sequence[Array],
    held: Region | Sequence[Region],
    wanted: Region,
    out: Array,
    threads: int = 1,
) -> None:
    """As `compute`, for host arrays. So many `threads` copy them to and from a GPU."""

    def attempt() -> None:
        result = runtime.device_buffer_for(out)
        compute(program, runtime, volume, [runtime.stream_in(x, threads) for x in inputs], held, wanted, result)
        runtime.stream_out(result, out, threads)

    runtime.with_memory_retries(attempt, f"the block {wanted}")
