"""What a deconvolution starts from: an image without the camera's offset."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import DataError
from haloconv_workers.core.formula import call, record_formula
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep

_INFINITE = (
    "is infinite, so it can't be deconvolved.",
    'Make such values holes in an earlier step, as with compute: "x + 0 * x".',
)
_MISSING = ("is missing, and wiener is one linear filter, which needs every value.", "Use the algorithm accelerated.")


@dataclass(frozen=True)
class Counts(UnaryStep):
    """`max(x - offset, 0)`. It raises DataError at an infinite value, and at a hole unless `takes_holes`."""

    offset: float
    where: str
    """What messages call the step."""
    takes_holes: bool

    takes_complex = False

    def _refuse(self, is_refused: Array, region: Region, volume: Shape, state: str, remedy: str) -> NoReturn:
        within = np.unravel_index(int(is_refused.argmax()), is_refused.shape)
        position = [int(start + i) % n for start, i, n in zip(region.start, within, volume)]
        raise DataError(f"the value at {position} {state}", remedy, self.where)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        formula = record_formula(1, lambda x: [call("max", x - self.offset, 0.0)])
        subtract = runtime.pointwise(formula, [source.part(target.region).layout], [target.layout], target.layout.dtype)
        window = target.region.slices(source.region)

        def run(x: Array, out: Array) -> None:
            subtract(x[window], out)
            if x.dtype.kind != "f" or math.isfinite(out.max()):
                return
            if runtime.largest(out) == math.inf:
                self._refuse(runtime.xp.isinf(out), target.region, volume, *_INFINITE)
            if not self.takes_holes:
                self._refuse(runtime.xp.isnan(out), target.region, volume, *_MISSING)

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        return Estimate((), 0.0, 0)

    def of_constant(self, value: float) -> float | None:
        if math.isnan(value) and self.takes_holes:
            return value
        return max(value - self.offset, 0.0) if math.isfinite(value) else None
