"""Filters across holes: each output is a weighted mean of the values that are there."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from haloconv_workers.boundary import Boundary
from haloconv_workers.device import Device
from haloconv_workers.layout import Array, Layout, Operation
from haloconv_workers.region import Shape
from haloconv_workers.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, Step
from haloconv_workers.steps.linear import Linear


@dataclass(frozen=True)
class Gaps(Step):
    """`sum(w) * conv(x where valid) / conv(valid)`, for weights that are not negative. NaN is the only hole."""

    linear: Linear
    min_weight: float
    """An output is NaN where the valid share of the weight is less."""
    preserve: bool

    takes_complex = False

    @property
    def wraps(self) -> bool:
        return self.linear.wraps

    def reach(self, ndim: int) -> Shape:
        return self.linear.reach(ndim)

    def _slabs(self, volume: Shape, source: Slab, target: Slab) -> tuple[Slab, Slab]:
        held, dtype = self.needs(target.region, volume), target.layout.dtype
        return Slab(held, Layout.contiguous(held.shape, dtype)), Slab(
            target.region, Layout.contiguous(target.region.shape, dtype)
        )

    def bind(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        (held, share), (mode, cval), xp = self._slabs(volume, source, target), self.linear.boundary, runtime.xp
        beyond = (0.0, 0.0) if math.isnan(cval) else (cval, 1.0 if mode == "constant" else 0.0)
        sum_values, sum_weights = (
            dataclasses.replace(self.linear, boundary=Boundary(mode, value)).bind(runtime, volume, held, slab)
            for value, slab in zip(beyond, (target, share))
        )
        total, dtype = self.linear.stencil.total, target.layout.dtype
        # A share of exactly min_weight must pass by every method, whichever way it was rounded.
        least = total * max(self.min_weight - 8 * float(np.finfo(dtype).eps), self.min_weight / 2)
        window, inner = held.region.slices(source.region), target.region.slices(held.region)

        def run(x: Array, out: Array) -> None:
            values, weights = x[window].astype(dtype, order="C"), runtime.empty(out.shape, dtype)
            holes = xp.isnan(values)
            xp.copyto(values, 0, where=holes)
            sum_values(values, out)
            values[...] = ~holes
            sum_weights(values, weights)
            xp.copyto(weights, math.nan, where=(weights < least) | holes[inner] if self.preserve else weights < least)
            out /= weights
            out *= total

        return run

    def estimate(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        held, share = self._slabs(volume, source, target)
        each = self.linear.estimate(device, volume, held, share)
        return Estimate.in_turn([each, each], held.layout.nbytes + share.layout.nbytes + 3 * held.region.size)

    def of_constant(self, value: float) -> float | None:
        mode, cval = self.linear.boundary
        if math.isnan(value):
            return value if self.preserve or mode != "constant" or math.isnan(cval) else None
        return self.linear.of_constant(value)
