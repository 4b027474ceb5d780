"""Turns stored values into the values that they stand for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep


def storable(value: float, dtype: DType) -> float | None:
    """`value` as an array of `dtype` holds it: rounded for floats, and None if it is out of range."""
    if dtype.kind in "fc":
        with np.errstate(over="ignore"):
            rounded: float = np.array(value).astype(dtype).item()
        return rounded if np.isfinite(rounded) or not np.isfinite(value) else None
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int(value) if math.isfinite(value) and value == int(value) and low <= value <= high else None


@dataclass(frozen=True)
class Unpack(UnaryStep):
    """`stored * scale + offset`, and NaN for the `nodata` values, which the stored dtype holds exactly."""

    nodata: tuple[float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    valid: tuple[float, float] | None = None
    """The least and the greatest stored value that is no hole. The stored dtype holds both exactly."""

    def holes(self, stored: Array) -> Array:
        """Where a host array has values that become NaN."""
        found = np.isin(stored, np.array(self.nodata, stored.dtype))
        return found | (stored < self.valid[0]) | (stored > self.valid[1]) if self.valid else found

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        window = target.region.slices(source.region)
        xp = runtime.xp

        def run(x: Array, out: Array) -> None:
            x = x[window]
            out[...] = x
            for value in self.nodata:
                xp.copyto(out, math.nan, where=x == x.dtype.type(value))
            if self.valid:
                xp.copyto(out, math.nan, where=x < x.dtype.type(self.valid[0]))
                xp.copyto(out, math.nan, where=x > x.dtype.type(self.valid[1]))
            if (self.scale, self.offset) != (1, 0):
                out *= self.scale
                out += self.offset

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        return Estimate((), 0.0, target.region.size)

    def of_constant(self, value: float) -> float | None:
        is_invalid = self.valid is not None and not self.valid[0] <= value <= self.valid[1]
        return math.nan if is_invalid or value in self.nodata else value * self.scale + self.offset
