"""Picks bits out of integer flags, without passing them through floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import DataError
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep

ALL_BITS = 2**64 - 1


@dataclass(frozen=True)
class Bits(UnaryStep):
    """`(flags + offset) & mask`, in two's complement. Flags that are floats must be whole, and NaN stays NaN."""

    mask: int
    offset: int = 0
    """The number that turns a stored integer into the flags, as FITS's BZERO does for unsigned ones."""
    where: str = field(default="steps", compare=False)
    """The step's location in the job, for messages."""

    @property
    def takes_complex(self) -> bool:
        return False

    def mask_for(self, source: DType) -> int:
        """The mask without the bits that flags of this dtype don't have."""
        width = 8 * source.itemsize
        keeps_width = source.kind in "biu" and abs(self.offset) in (0, 2 ** (width - 1))
        return self.mask & ((1 << width) - 1) if keeps_width else self.mask

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        narrowest = np.min_scalar_type(self.mask_for(sources[0]))
        return np.result_type(narrowest, np.float32) if sources[0].kind == "f" else narrowest

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        window = target.region.slices(source.region)
        xp = runtime.xp
        mask = self.mask_for(source.layout.dtype)

        def of_integers(flags: Array, dtype: DType) -> Array:
            # Unsigned integers wrap, which keeps the low bits of any sum.
            picked = flags.astype(dtype)
            if self.offset:
                picked += dtype.type(self.offset % (1 << 8 * dtype.itemsize))
            picked &= dtype.type(mask)
            return picked

        def run(x: Array, out: Array) -> None:
            flags = x[window]
            if flags.dtype.kind != "f":
                out[...] = of_integers(flags, out.dtype)
                return
            holes = xp.isnan(flags)
            flags = xp.where(holes, 0, flags).astype(np.float64)
            sizes = abs(flags)
            if runtime.largest(sizes) >= 2.0**63 or runtime.largest(sizes - xp.floor(sizes)) > 0:
                cause = "bits needs whole numbers, and its flags have others."
                raise DataError(cause, "Give it flags that no filter has changed.", self.where)
            out[...] = of_integers(flags.astype(np.int64), np.dtype(np.uint64))
            xp.copyto(out, math.nan, where=holes)

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        has_floats = source.layout.dtype.kind == "f"
        return Estimate((), 0.0, target.region.size * (4 * 8 + 1) if has_floats else target.layout.nbytes)

    def of_constant(self, value: float) -> float | None:
        return 0.0 if value + self.offset == 0 else None
