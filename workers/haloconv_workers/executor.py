"""Runs a program on one block. The array API and both halo routes come through here.

`volume` is the shape of the first input, and `wanted` lies on the output's grid. Each result is computed once, over
the box around all that its readers need, and freed after the last of them. Several programs that have the
same nodes can run together, each into an array of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Conversion, Runtime
from haloconv_workers.cpu.helpers import using_cores
from haloconv_workers.program import INPUT, Program, Value
from haloconv_workers.schedule import BlockSchedule, OutputSlot
from haloconv_workers.steps.base import Call, Estimate, Slab


class Tally(NamedTuple):
    """The numbers of values that an integer output couldn't hold: those out of its range, and holes."""

    clipped: int = 0
    filled: int = 0


class BlockCost(NamedTuple):
    """The estimated cost of one block."""

    nodes: dict[int, Estimate]
    """The cost of each node. Nodes that run together are counted at the first."""
    peak: int
    """The most bytes on the device, including the inputs and the outputs."""

    @property
    def seconds(self) -> float:
        return sum(estimate.seconds for estimate in self.nodes.values())

    @property
    def scalable_seconds(self) -> float:
        """The part of `seconds` that shrinks in proportion to the number of cores that the block has."""
        estimates = (estimate for estimate in self.nodes.values() if estimate.choices)
        return sum(own.seconds for own in estimates if all(choice.scheme.scales_with_cores for choice in own.choices))

    @property
    def host_scratch(self) -> int:
        return max((estimate.host_scratch for estimate in self.nodes.values()), default=0)


class _Copy(NamedTuple):
    """The conversion of a value into its target."""

    value: Value
    slot: OutputSlot
    window: tuple[slice, ...]
    convert: Conversion


def _bind_together(
    programs: Sequence[Program],
    runtime: Runtime,
    volume: Shape,
    inputs: Sequence[Slab],
    targets: Sequence[Slab],
    tallies: Sequence[Array | None],
) -> Call:
    """Prepare to fill one target for each program. The result takes an array for each input, and then each target."""
    plan = BlockSchedule(programs, volume, inputs, targets)
    calls = [plan.bind(group, runtime) for group in plan.groups]
    input_values = tuple(Value(INPUT, position) for position in range(len(inputs)))
    if len(calls) == len(programs) == 1 and calls[0] and not programs[0].names and plan.in_target:
        (group,) = plan.groups
        if (group.sources, group.results) == (input_values, programs[0].outputs):
            return calls[0]

    def copies(values: Sequence[Value]) -> list[_Copy]:
        found = []
        for value, slot in plan.copies(values):
            slab = plan.slabs[value]
            region, layout = plan.outputs[slot.target]
            convert = runtime.conversion(slab.part(region).layout, layout, programs[slot.target].nodata)
            found.append(_Copy(value, slot, region.slices(slab.region), convert))
        return found

    first_copies = copies(input_values)
    work = [(group, call, copies(group.results)) for group, call in zip(plan.groups, calls)]

    def run(*arrays: Array) -> None:
        outputs = [list(out) if program.names else [out] for program, out in zip(programs, arrays[len(inputs) :])]
        held = dict(zip(input_values, arrays))

        def copy_out(due: list[_Copy]) -> None:
            for value, (target, position), window, convert in due:
                convert(held[value][window], outputs[target][position], tallies[target])

        copy_out(first_copies)
        for group, call, group_copies in work:
            for value in group.results:
                layout = plan.slabs[value].layout
                if slot := plan.in_target.get(value):
                    held[value] = outputs[slot.target][slot.position]
                elif call is None:
                    held[value] = runtime.xp.broadcast_to(held[group.sources[0]][plan.views[value]], layout.shape)
                else:
                    held[value] = runtime.empty(layout.shape, layout.dtype)
            if call:
                call(*(held[value] for value in group.sources + group.results))
            copy_out(group_copies)
            for value in group.freed:
                del held[value]

    return run


def bind(
    program: Program, runtime: Runtime, volume: Shape, inputs: Sequence[Slab], target: Slab, tally: Array | None = None
) -> Call:
    """Prepare to fill `target` from inputs that cover `program.input_regions(target.region)`.

    The result takes an array for each input, and then the target's.
    """
    return _bind_together([program], runtime, volume, inputs, [target], [tally])


def estimate_together(
    programs: Sequence[Program], device: Device, volume: Shape, inputs: Sequence[Slab], wanted: Sequence[Region]
) -> BlockCost:
    """The methods, time and memory of `compute_together`."""
    targets = [
        Slab(region, Layout.contiguous(program.result_shape(region.shape), program.output))
        for program, region in zip(programs, wanted)
    ]
    plan = BlockSchedule(programs, volume, inputs, targets)
    estimates = {}
    held = peak = 0
    for group in plan.groups:
        estimates[group.nodes[0]] = cost = plan.estimate(group, device)
        held += plan.own_bytes(group.results)
        peak = max(peak, held + cost.scratch)
        held -= plan.own_bytes(group.freed)
    for program, region in zip(programs, wanted):
        if program.nodata is not None and any(value.node == INPUT for value in program.outputs):
            # A copy of integers marks those that have the nodata value.
            peak = max(peak, region.size)
    return BlockCost(estimates, sum(slab.layout.nbytes for slab in (*inputs, *targets)) + peak)


def estimate(program: Program, device: Device, volume: Shape, inputs: Sequence[Slab], wanted: Region) -> BlockCost:
    """The methods that `bind` would choose, and their time and memory."""
    return estimate_together([program], device, volume, inputs, [wanted])


def _launch_together(
    programs: Sequence[Program],
    runtime: Runtime,
    volume: Shape,
    inputs: Sequence[Array],
    held: Region | Sequence[Region],
    wanted: Sequence[Region],
    outs: Sequence[Array],
    tallies: Sequence[Array | None],
) -> None:
    regions = [held] * len(inputs) if isinstance(held, Region) else held
    inputs = [x if x.shape == own.shape else runtime.xp.broadcast_to(x, own.shape) for x, own in zip(inputs, regions)]
    slabs = [Slab(own, Layout.of(x)) for x, own in zip(inputs, regions)]
    targets = [Slab(region, Layout.of(out)) for region, out in zip(wanted, outs)]
    _bind_together(programs, runtime, volume, slabs, targets, tallies)(*inputs, *outs)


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
    _launch_together([program], runtime, volume, inputs, held, [wanted], [out], [tally])


def compute_together(
    programs: Sequence[Program],
    runtime: Runtime,
    volume: Shape,
    inputs: Sequence[Array],
    held: Region | Sequence[Region],
    wanted: Sequence[Region],
    outs: Sequence[Array],
) -> list[Tally]:
    """As `compute`, for programs with the same nodes. Each node runs once, and each program fills one of `outs`."""
    counters = runtime.upload(np.zeros((len(programs), len(Tally._fields)), np.uint64))
    _launch_together(programs, runtime, volume, inputs, held, wanted, outs, list(counters))
    tallies = [Tally(*counts) for counts in runtime.download(counters).tolist()]
    for program, tally in zip(programs, tallies):
        if tally.filled and program.hole_refusal:
            raise program.hole_refusal.error()
    return tallies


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
    return compute_together([program], runtime, volume, inputs, held, [wanted], [out])[0]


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
    """As `compute`, for host arrays. This many `threads` compute on the CPU, or copy to and from a GPU."""

    def attempt() -> None:
        result = runtime.device_buffer_for(out)
        with using_cores(lambda: threads):
            compute(program, runtime, volume, [runtime.stream_in(x, threads) for x in inputs], held, wanted, result)
        runtime.stream_out(result, out, threads)

    runtime.with_memory_retries(attempt, f"the block {wanted}")
