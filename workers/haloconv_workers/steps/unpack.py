"""Turns stored values into the values that they stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep

_FLOAT32_STEPS = 2**23
"""Up to this many steps of a packing from zero, float32 keeps neighbouring integers apart, with a bit to spare."""
_FLOAT32_OFFSET = 2**10
"""An offset that is this many times the scale takes about three digits from stored floats of order 1."""
_LOW_BITS = 2**32 - 1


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

    def precision(self, stored: DType) -> DType:
        """The real dtype in which the unpacked values keep the digits of the stored ones."""
        most = _FLOAT32_OFFSET if stored.kind in "fc" else _FLOAT32_STEPS
        is_far = abs(self.offset) > most * abs(self.scale)
        return np.dtype(np.float64) if is_far else arithmetic_dtype(stored, None)

    def integer_dtype(self, stored: DType) -> DType | None:
        """The integer dtype that holds the unpacked values, if any.

        FITS stores unsigned integers as signed ones with an offset of half their range, and signed bytes likewise.
        """
        half = 2 ** (8 * stored.itemsize - 1)
        kinds: dict[tuple[str, float], str] = {("i", 0): "i", ("u", 0): "u", ("i", half): "u", ("u", -half): "i"}
        kind = kinds.get((stored.kind, self.offset)) if self.scale == 1 else None
        return np.dtype(f"{kind}{stored.itemsize}") if kind else None

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return super().result_dtype(sources, np.result_type(real, self.precision(sources[0])))

    def _needs_two_parts(self, stored: DType) -> bool:
        """Whether float64 would round stored integers before the offset brings them back, as with FITS's uint64."""
        return stored.kind in "iu" and stored.itemsize == 8 and self.offset != 0

    def rescale(self, stored: Array, out: Array) -> None:
        """Fill `out` with `stored * scale + offset`, on the device of both."""
        low = stored & _LOW_BITS if self._needs_two_parts(stored.dtype) else None
        out[...] = stored if low is None else stored - low
        if (self.scale, self.offset) != (1, 0):
            out *= self.scale
            out += self.offset
        if low is not None:
            out += low * float(self.scale)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        window = target.region.slices(source.region)
        xp = runtime.xp

        def run(x: Array, out: Array) -> None:
            x = x[window]
            self.rescale(x, out)
            for value in self.nodata:
                xp.copyto(out, math.nan, where=x == x.dtype.type(value))
            if self.valid:
                xp.copyto(out, math.nan, where=x < x.dtype.type(self.valid[0]))
                xp.copyto(out, math.nan, where=x > x.dtype.type(self.valid[1]))

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        temporaries = 2 * 8 if self._needs_two_parts(source.layout.dtype) else 1
        return Estimate((), 0.0, temporaries * target.region.size)

    def of_constant(self, value: float) -> float | None:
        is_invalid = self.valid is not None and not self.valid[0] <= value <= self.valid[1]
        return math.nan if is_invalid or value in self.nodata else value * self.scale + self.offset
