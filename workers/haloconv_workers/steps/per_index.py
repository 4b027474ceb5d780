"""A different step for each index along one axis, such as one PSF for each channel."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import CostClass, Estimate, Slab, UnaryStep, common_constant, costliest_of_each_class


@dataclass(frozen=True)
class PerIndex(UnaryStep):
    """The steps share one boundary, and none reaches along `axis`."""

    axis: int
    steps: tuple[UnaryStep, ...]

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(map(any, zip(*(step.wraps(ndim) for step in self.steps))))

    @property
    def takes_complex(self) -> bool:
        return self.steps[0].takes_complex

    @property
    def is_independent_of_blocks(self) -> bool:
        return all(step.is_independent_of_blocks for step in self.steps)

    @functools.cached_property
    def _classes(self) -> dict[Hashable, tuple[UnaryStep, int]]:
        return costliest_of_each_class(self.steps)

    @property
    def cost_class(self) -> CostClass:
        members = frozenset((step.cost_class, count) for step, count in self._classes.values())
        return CostClass((self.axis, members))

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return np.result_type(*(step.result_dtype(sources, real) for step in self.steps))

    def reach(self, ndim: int) -> Shape:
        return tuple(map(max, zip(*(step.reach(ndim) for step in self.steps))))

    def parts(self, region: Region) -> Iterator[tuple[UnaryStep, Region]]:
        for i in range(*region.spans[self.axis]):
            spans = [(i, i + 1) if axis == self.axis else span for axis, span in enumerate(region.spans)]
            yield self.steps[i % len(self.steps)], Region.of(spans)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        calls = [
            (step.bind_unary(runtime, volume, source, target.part(part)), part.slices(target.region))
            for step, part in self.parts(target.region)
        ]

        def run(x: Array, out: Array) -> None:
            for operation, part in calls:
                operation(x, out[part])

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        """The estimate covers the steps of all indices, also those that lie in other blocks."""
        _, part = next(self.parts(target.region))
        estimates = []
        for step, count in self._classes.values():
            each = step.estimate_unary(device, volume, source, target.part(part))
            share = count * target.region.shape[self.axis] / len(self.steps)
            estimates.append(each._replace(seconds=share * each.seconds, spectra=count * each.spectra))
        return Estimate.in_turn(estimates)

    def of_constant(self, value: float) -> float | None:
        return common_constant(step.of_constant(value) for step in self.steps)
