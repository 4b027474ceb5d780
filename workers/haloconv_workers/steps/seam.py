"""Wraps a step round an axis whose last entries repeat its first, as longitudes from 0 to 360 inclusive do."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Call, CostClass, Estimate, Slab, Step

Stretch = tuple[slice, slice]
"""Entries along the axis: where they lie in the volume's array, and where in the inner step's."""


class _Inner(NamedTuple):
    """The work of the inner step on one block."""

    volume: Shape
    sources: list[Slab]
    targets: list[Slab]
    reads: list[list[Stretch]]
    writes: list[Stretch]


def _stretches(outer: Array, inner: Array) -> list[Stretch]:
    """Pairs of indices, gathered into slices."""
    cuts = [0, *(np.flatnonzero((np.diff(outer) != 1) | (np.diff(inner) != 1)) + 1), outer.size]
    return [
        (slice(int(outer[a]), int(outer[b - 1]) + 1), slice(int(inner[a]), int(inner[b - 1]) + 1))
        for a, b in itertools.pairwise(cuts)
    ]


@dataclass(frozen=True)
class RepeatedSeam(Step):
    """The inner step sees a volume without the repeated entries, and they get the results of the first ones."""

    step: Step
    axis: int
    period: int
    repeats: int
    """The number of entries after the first period."""

    @property
    def results(self) -> int:
        return self.step.results

    @property
    def takes_complex(self) -> bool:
        return self.step.takes_complex

    @property
    def is_independent_of_blocks(self) -> bool:
        return self.step.is_independent_of_blocks

    @property
    def cost_class(self) -> CostClass:
        key, nonzero = self.step.cost_class
        return CostClass((key, self.axis, self.period, self.repeats), nonzero)

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return self.step.result_dtype(sources, real)

    def reach(self, ndim: int) -> Shape:
        reach = list(self.step.reach(ndim))
        reach[self.axis] += self.repeats * (ceil_div(reach[self.axis], self.period) + 1)
        return tuple(reach)

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return self.step.wraps(ndim)

    def of_constants(self, values: Sequence[float]) -> float | None:
        return self.step.of_constants(values)

    def inner_volume(self, volume: Shape) -> Shape:
        return (*volume[: self.axis], self.period, *volume[self.axis + 1 :])

    def with_span(self, region: Region, start: int, stop: int) -> Region:
        return Region.of([(start, stop) if axis == self.axis else span for axis, span in enumerate(region.spans)])

    def _inner(self, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> _Inner:
        axis = self.axis
        length = volume[axis]
        wanted = targets[0].region
        turns, within = np.divmod(np.arange(*wanted.spans[axis]), length)
        columns = within % self.period if wanted.spans[axis] == (0, length) else turns * self.period + within
        made = self.with_span(wanted, int(columns.min()), int(columns.max()) + 1)
        needed = self.step.needs(made, self.inner_volume(volume))
        turns, within = np.divmod(np.arange(*needed.spans[axis]), self.period)
        read = turns * length + within
        return _Inner(
            self.inner_volume(volume),
            [Slab.contiguous(needed, source.layout.dtype.newbyteorder("=")) for source in sources],
            [Slab.contiguous(made, target.layout.dtype) for target in targets],
            [_stretches(read - source.region.start[axis], np.arange(read.size)) for source in sources],
            _stretches(np.arange(columns.size), columns - columns.min()),
        )

    def bind(self, runtime: Runtime, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Call:
        inner = self._inner(volume, sources, targets)
        call = self.step.bind(runtime, inner.volume, inner.sources, inner.targets)
        before = (slice(None),) * self.axis
        windows = [
            self.with_span(own.region, *source.region.spans[self.axis]).slices(source.region)
            for own, source in zip(inner.sources, sources)
        ]

        def run(*arrays: Array) -> None:
            copies = [runtime.empty(slab.layout.shape, slab.layout.dtype) for slab in inner.sources + inner.targets]
            for x, copy, window, stretches in zip(arrays, copies, windows, inner.reads):
                for outer, own in stretches:
                    copy[(*before, own)] = x[window][(*before, outer)]
            call(*copies)
            for out, copy in zip(arrays[len(sources) :], copies[len(sources) :]):
                for outer, own in inner.writes:
                    out[(*before, outer)] = copy[(*before, own)]

        return run

    def estimate(self, device: Device, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Estimate:
        inner = self._inner(volume, sources, targets)
        cost = self.step.estimate(device, inner.volume, inner.sources, inner.targets)
        return Estimate.in_turn([cost], sum(slab.layout.nbytes for slab in inner.sources + inner.targets))
