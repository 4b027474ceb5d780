"""Steps that join the results of other steps, value by value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Call, Estimate, Slab, Step, UnaryStep
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.sharing import Branch, Schedule, schedule


@dataclass(frozen=True)
class Combination(Step):
    """The sum of its sources times their coefficients, or with `magnitude` the root of the sum of their squares."""

    coefficients: tuple[complex, ...]
    magnitude: bool = False

    @property
    def takes_complex(self) -> bool:
        return not self.magnitude

    def combine(self, xp: ModuleType, terms: Sequence[Array], out: Array) -> None:
        first, *rest = terms
        with np.errstate(invalid="ignore", over="ignore"):
            if self.magnitude:
                xp.absolute(first, out=out)
                for values in rest:
                    xp.hypot(out, values, out=out)
                return
            xp.multiply(first, self.coefficients[0], out=out)
            for values, coefficient in zip(rest, self.coefficients[1:]):
                out += values if coefficient == 1 else values * coefficient

    def bind(self, runtime: Runtime, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Call:
        windows = [targets[0].region.slices(source.region) for source in sources]

        def run(*arrays: Array) -> None:
            self.combine(runtime.xp, [array[window] for array, window in zip(arrays, windows)], arrays[-1])

        return run

    def estimate(self, device: Device, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Estimate:
        return Estimate((), 0.0, targets[0].layout.nbytes)

    def of_constants(self, values: Sequence[float]) -> float | None:
        if any(map(math.isnan, values)):
            return math.nan
        return None if any(values) else 0.0


@dataclass(frozen=True)
class ComplexLinear(UnaryStep):
    """Correlation with complex weights, as two correlations with real ones."""

    real: Linear
    imaginary: Linear
    unit: complex
    """What the result of `imaginary` is multiplied by: 1j, or -1j to conjugate the weights."""

    @property
    def _sum(self) -> Combination:
        return Combination((1, self.unit))

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return np.result_type(real, np.complex64)

    def reach(self, ndim: int) -> Shape:
        return self.real.reach(ndim)

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return self.real.wraps(ndim)

    def _schedule(self, device: Device, volume: Shape, source: Slab, target: Slab) -> tuple[Schedule, Layout]:
        """How both correlations run, and the layout of each one's result."""
        dtype = self.real.result_dtype([source.layout.dtype], np.finfo(target.layout.dtype).dtype)
        part = Slab.contiguous(target.region, dtype)
        return schedule(device, volume, source, [Branch(self.real, part), Branch(self.imaginary, part)]), part.layout

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        both, layout = self._schedule(runtime.device, volume, source, target)
        fill = both.bind(runtime)

        def run(x: Array, out: Array) -> None:
            parts = [runtime.empty(layout.shape, layout.dtype) for _ in range(2)]
            fill(x, parts)
            self._sum.combine(runtime.xp, parts, out)

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        both, layout = self._schedule(device, volume, source, target)
        return Estimate.in_turn([both.estimate], 2 * layout.nbytes + target.layout.nbytes)

    def of_constant(self, value: float) -> float | None:
        real = self.real.of_constant(value)
        imaginary = self.imaginary.of_constant(value)
        return None if real is None or imaginary is None else self._sum.of_constants([real, imaginary])
