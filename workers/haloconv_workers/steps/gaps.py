"""Filters across holes: each output is a weighted mean of the values that are there."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import CostClass, Estimate, Slab, UnaryStep
from haloconv_workers.steps.linear import Linear

_HARMLESS_SHARE = 0.1
"""The bound on an FFT's rounding has room for a division by this share of the weight."""


@dataclass(frozen=True)
class Gaps(UnaryStep):
    """`sum(w) * conv(x where valid) / conv(valid)`, for weights that are mostly positive. NaN is the only hole."""

    linear: Linear
    min_weight: float
    """An output is NaN where the valid share of the weight is less."""
    preserve: bool

    takes_complex = False

    @property
    def cost_class(self) -> CostClass:
        key, nonzero = self.linear.cost_class
        return CostClass(("across holes", key), nonzero)

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return self.linear.wraps(ndim)

    def reach(self, ndim: int) -> Shape:
        return self.linear.reach(ndim)

    def _slabs(self, volume: Shape, source: Slab, target: Slab) -> tuple[Slab, Slab]:
        """The values with their holes zeroed, and the valid share of the weights."""
        dtype = target.layout.dtype
        return Slab.contiguous(self.needs(target.region, volume), dtype), Slab.contiguous(target.region, dtype)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        held, share = self._slabs(volume, source, target)
        boundary = self.linear.boundary
        xp = runtime.xp
        # Beyond a face in the constant mode: the value, and whether it is valid.
        beyond = (0.0, 0.0) if math.isnan(boundary.cval) else (boundary.cval, float(boundary.has_constant))
        linear = dataclasses.replace(self.linear, magnification=max(1.0, _HARMLESS_SHARE / self.min_weight))
        sum_values, sum_weights = (
            dataclasses.replace(linear, boundary=boundary.with_cval(value)).bind_unary(runtime, volume, held, slab)
            for value, slab in zip(beyond, (target, share))
        )
        total = self.linear.stencil.total
        dtype = target.layout.dtype
        # A share of exactly min_weight must pass by every method, whichever way it was rounded.
        least = total * max(self.min_weight - 8 * float(np.finfo(dtype).eps), self.min_weight / 2)
        window = held.region.slices(source.region)
        inner = target.region.slices(held.region)

        def run(x: Array, out: Array) -> None:
            values = x[window].astype(dtype, order="C")
            weights = runtime.empty(out.shape, dtype)
            holes = xp.isnan(values)
            xp.copyto(values, 0, where=holes)
            sum_values(values, out)
            values[...] = ~holes
            sum_weights(values, weights)
            xp.copyto(weights, math.nan, where=(weights < least) | holes[inner] if self.preserve else weights < least)
            out /= weights
            out *= total

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        held, share = self._slabs(volume, source, target)
        each = self.linear.estimate_unary(device, volume, held, share)
        both = [each, each._replace(spectra=0)]
        return Estimate.in_turn(both, held.layout.nbytes + share.layout.nbytes + 3 * held.region.size)

    def of_constant(self, value: float) -> float | None:
        boundary = self.linear.boundary
        if math.isnan(value):
            return value if self.preserve or not boundary.has_constant or math.isnan(boundary.cval) else None
        return self.linear.of_constant(value)


@dataclass(frozen=True)
class Smoothing(Gaps):
    """`Gaps` with no constant boundary. It filters integers only once, since they have no holes."""

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        bind = super().bind_unary if source.layout.dtype.kind == "f" else self.linear.bind_unary
        return bind(runtime, volume, source, target)

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        estimate = super().estimate_unary if source.layout.dtype.kind == "f" else self.linear.estimate_unary
        return estimate(device, volume, source, target)
