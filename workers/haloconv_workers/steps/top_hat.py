"""The last part of a top hat: the difference between values and their background, in their own dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Call, Estimate, Slab, Step
from haloconv_workers.steps.rank import plain_dtype


def _subtract(xp: ModuleType, a: Array, b: Array, out: Array) -> None:
    """Fill `out` with `a - b`. An integer that the dtype can't hold becomes the nearest one that it can."""
    if out.dtype.kind == "u":
        xp.maximum(a, b, out=out)
        out -= b
        return
    with np.errstate(invalid="ignore", over="ignore"):
        xp.subtract(a, b, out=out)
    if out.dtype.kind == "i":
        limits = np.iinfo(out.dtype)
        xp.copyto(out, out.dtype.type(limits.max), where=(a > b) & (out < 0))
        xp.copyto(out, out.dtype.type(limits.min), where=(a < b) & (out >= 0))


@dataclass(frozen=True)
class TopHat(Step):
    """The sources are the values, and then their opening (for bright features) or their closing (for dark ones)."""

    is_bright: bool
    fills_holes: bool
    """True if a hole is taken to lie at the background's level, so that its result is 0."""

    takes_complex = False

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return np.result_type(*map(plain_dtype, sources))

    def bind(self, runtime: Runtime, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Call:
        own_values, own_background = (targets[0].region.slices(source.region) for source in sources)
        xp = runtime.xp

        def run(values: Array, background: Array, out: Array) -> None:
            values, background = values[own_values], background[own_background]
            if self.is_bright:
                _subtract(xp, values, background, out)
            else:
                _subtract(xp, background, values, out)
            if self.fills_holes and out.dtype.kind == "f":
                xp.copyto(out, 0, where=(values != values) & (background == background))

        return run

    def estimate(self, device: Device, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Estimate:
        masks = 3
        return Estimate((), 0.0, masks * targets[0].region.size)

    def of_constants(self, values: Sequence[float]) -> float | None:
        if math.isnan(values[1]):
            return math.nan
        return 0.0 if values[0] == values[1] and math.isfinite(values[0]) else None
