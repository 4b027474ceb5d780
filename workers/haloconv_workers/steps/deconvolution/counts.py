"""What a deconvolution starts from: an image without the camera's offset, and with no holes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import DataError
from haloconv_workers.core.formula import call, record_formula
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep


@dataclass(frozen=True)
class Counts(UnaryStep):
    """`max(x - offset, 0)`. It raises DataError at a value that is NaN or infinitely large."""

    offset: float
    place: str
    """What messages call the step."""

    takes_complex = False

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        formula = record_formula(1, lambda x: [call("max", x - self.offset, 0.0)])
        subtract = runtime.pointwise(formula, [source.part(target.region).layout], [target.layout], target.layout.dtype)
        window = target.region.slices(source.region)

        def run(x: Array, out: Array) -> None:
            subtract(x[window], out)
            if x.dtype.kind == "f" and not math.isfinite(out.max()):
                within = np.unravel_index(int(runtime.xp.isfinite(out).argmin()), out.shape)
                position = [int(start + i) % n for start, i, n in zip(target.region.start, within, volume)]
                raise DataError(
                    f"{self.place}: the value at {position} is missing or not finite, and holes can't be deconvolved. "
                    'Fill them in an earlier step, as with compute: "where(isnan(x), 0, x)".'
                )

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        return Estimate((), 0.0, 0)

    def of_constant(self, value: float) -> float | None:
        return max(value - self.offset, 0.0) if math.isfinite(value) else None
