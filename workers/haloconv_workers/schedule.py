"""Decides where each value of a program lies for one block, and in which order the nodes run."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.program import INPUT, Program, Value, result_dtypes
from haloconv_workers.steps import sharing
from haloconv_workers.steps.base import Call, Estimate, Slab
from haloconv_workers.steps.linear import Linear


class Group(NamedTuple):
    """One node, or several that share part of their work on one source."""

    nodes: tuple[int, ...]
    sources: tuple[Value, ...]
    results: tuple[Value, ...]
    freed: tuple[Value, ...] = ()
    """The values that no later group reads."""


class OutputSlot(NamedTuple):
    """One output of one of the programs."""

    target: int
    """The index of the program, and of the array that it fills."""
    position: int
    """The position among that program's outputs."""


def wanted_values(programs: Sequence[Program], wanted: Sequence[Region]) -> dict[Value, Region]:
    """For each output of some programs with the same nodes: the box around all that is wanted of it."""
    regions: dict[Value, Region] = {}
    for program, region in zip(programs, wanted):
        for value in program.outputs:
            regions[value] = region.hull(regions.get(value, region))
    return regions


def _repeated(source: Slab, needed: Region, region: Region) -> Slab:
    """The view of a source's `needed` part that repeats it over `region`, along its axes of length 1."""
    axes = zip(source.layout.strides, needed.shape, region.shape)
    strides = tuple(stride if own == length else 0 for stride, own, length in axes)
    return Slab(region, Layout(region.shape, strides, source.layout.dtype))


class BlockSchedule:
    """The work of one block, for programs that have the same nodes. Each program fills one target."""

    def __init__(
        self, programs: Sequence[Program], volume: Shape, inputs: Sequence[Slab], targets: Sequence[Slab]
    ) -> None:
        self._nodes = programs[0].nodes
        self._grids = programs[0].grids(volume)
        ndim = len(volume)
        self.outputs = [
            Slab(region, Layout(layout.shape[-ndim:], layout.strides[-ndim:], layout.dtype))
            for region, layout in targets
        ]
        """For each target, the layout of one output within it."""
        self._slots: dict[Value, list[OutputSlot]] = collections.defaultdict(list)
        for target, program in enumerate(programs):
            for position, value in enumerate(program.outputs):
                self._slots[value].append(OutputSlot(target, position))
        self.slabs = {Value(INPUT, position): slab for position, slab in enumerate(inputs)}
        self.in_target: dict[Value, OutputSlot] = {}
        """The values that are computed straight into a target."""
        self.views: dict[Value, tuple[slice, ...]] = {}
        """The values that take no memory, each with the part of its source that it repeats."""
        self._lay_out(programs, [target.region for target in targets])
        self.groups = self._with_lifetimes(self._groups())

    def _lay_out(self, programs: Sequence[Program], wanted: Sequence[Region]) -> None:
        regions = programs[0].regions(wanted_values(programs, wanted), self._grids)
        input_dtypes = [slab.layout.dtype for slab in self.slabs.values()]
        for value, dtype in result_dtypes(self._nodes, input_dtypes, programs[0].arithmetic).items():
            if value.node == INPUT:
                continue
            region = regions[value]
            step, sources = self._nodes[value.node]
            direct = [
                slot
                for slot in self._slots.get(value, ())
                if (self.outputs[slot.target].region, self.outputs[slot.target].layout.dtype) == (region, dtype)
                and programs[slot.target].follows_nodata(value)
            ]
            if direct:
                self.in_target[value] = direct[-1]
                self.slabs[value] = self.outputs[direct[-1].target]
            elif step.is_view and self.slabs[sources[0]].layout.dtype == dtype:
                source = self.slabs[sources[0]]
                needed = step.needs(region, self._grids[sources[0]].shape)
                self.views[value] = needed.slices(source.region)
                self.slabs[value] = _repeated(source, needed, region)
            else:
                self.slabs[value] = Slab.contiguous(region, dtype)

    def _groups(self) -> list[Group]:
        members: dict[Hashable, list[int]] = {}
        for number, (step, sources) in enumerate(self._nodes):
            key: Hashable = number
            if isinstance(step, Linear):
                branch = sharing.Branch(step, self.slabs[Value(number)])
                key = sources, sharing.sharing_key(branch, self.slabs[sources[0]]) or number
            members.setdefault(key, []).append(number)
        nodes = self._nodes
        return [
            Group(
                tuple(group),
                nodes[group[0]].sources,
                tuple(Value(number, position) for number in group for position in range(nodes[number].step.results)),
            )
            for group in members.values()
        ]

    def _with_lifetimes(self, groups: list[Group]) -> list[Group]:
        last_use = {value: index for index, group in enumerate(groups) for value in (*group.results, *group.sources)}
        # A view keeps the memory of its source.
        for view in reversed(self.views):
            (source,) = self._nodes[view.node].sources
            last_use[source] = max(last_use[source], last_use[view])
        freed: list[list[Value]] = [[] for _ in groups]
        for value, index in last_use.items():
            if value.node != INPUT:
                freed[index].append(value)
        return [group._replace(freed=tuple(values)) for group, values in zip(groups, freed)]

    def copies(self, values: Sequence[Value]) -> list[tuple[Value, OutputSlot]]:
        """The outputs among these values that must still be converted or copied into their targets."""
        slots = ((value, slot) for value in values for slot in self._slots.get(value, ()))
        return [(value, slot) for value, slot in slots if self.in_target.get(value) != slot]

    def own_bytes(self, values: Sequence[Value]) -> int:
        """The memory that these values take, apart from the inputs and the targets."""
        allocated = (value for value in values if value not in self.in_target and value not in self.views)
        return sum(self.slabs[value].layout.nbytes for value in allocated)

    def _volume_of(self, group: Group) -> Shape:
        """The shape of the grid that a group's sources lie on."""
        return self._grids[group.sources[0]].shape

    def _shared(self, group: Group, device: Device) -> sharing.Schedule:
        steps = zip((self._nodes[number].step for number in group.nodes), group.results)
        branches = [sharing.Branch(step, self.slabs[value]) for step, value in steps if isinstance(step, Linear)]
        return sharing.schedule(device, self._volume_of(group), self.slabs[group.sources[0]], branches)

    def _slabs_of(self, group: Group) -> tuple[list[Slab], list[Slab]]:
        return [self.slabs[value] for value in group.sources], [self.slabs[value] for value in group.results]

    def bind(self, group: Group, runtime: Runtime) -> Call | None:
        """The call that fills a group's results, or None if its result is a view."""
        if group.results[0] in self.views:
            return None
        if len(group.nodes) == 1:
            return self._nodes[group.nodes[0]].step.bind(runtime, self._volume_of(group), *self._slabs_of(group))
        fill = self._shared(group, runtime.device).bind(runtime)
        return lambda x, *outs: fill(x, outs)

    def estimate(self, group: Group, device: Device) -> Estimate:
        if len(group.nodes) == 1:
            return self._nodes[group.nodes[0]].step.estimate(device, self._volume_of(group), *self._slabs_of(group))
        return self._shared(group, device).estimate
