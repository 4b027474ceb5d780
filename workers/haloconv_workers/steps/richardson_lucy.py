"""The step `richardson_lucy`: a deconvolution whose source may have any real dtype and any values."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep
from haloconv_workers.steps.deconvolution.step import Deconvolution


@dataclass(frozen=True)
class RichardsonLucy(UnaryStep):
    """Reads negative values as zero, and deconvolves. Unlike `Counts`, it refuses no infinite value."""

    deconvolution: Deconvolution

    takes_complex = False
    is_independent_of_blocks = False

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return self.deconvolution.wraps(ndim)

    def reach(self, ndim: int) -> Shape:
        return self.deconvolution.reach(ndim)

    def _assuming(self, is_finite: bool) -> Deconvolution:
        return dataclasses.replace(self.deconvolution, reads_finite=is_finite)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        dtype = target.layout.dtype
        held = Slab.contiguous(self.needs(target.region, volume), dtype)
        # Values up to this size leave the iterations ample room before they overflow.
        largest_safe = math.sqrt(np.finfo(dtype).max)
        has_safe_cval = 0 <= self.deconvolution.algorithm.estimate_boundary(len(volume)).cval <= largest_safe

        @functools.cache
        def bound(is_finite: bool) -> Operation:
            return self._assuming(is_finite).bind_unary(runtime, volume, held, target)

        # The usual kernels are compiled now, and the others only once a block needs them.
        bound(has_safe_cval)

        def run(x: Array, out: Array) -> None:
            with np.errstate(invalid="ignore", over="ignore"):
                observed = x[held.region.slices(source.region)].astype(dtype, order="C")
                runtime.xp.maximum(observed, 0, out=observed)
                has_unsafe_values = x.dtype.kind == "f" and runtime.largest(observed) > largest_safe
                bound(has_safe_cval and not has_unsafe_values)(observed, out)

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        observed = Slab.contiguous(self.needs(target.region, volume), target.layout.dtype)
        may_have_holes = source.layout.dtype.kind == "f"
        cost = self._assuming(is_finite=False).cost(device, volume, target, may_have_holes)
        return Estimate.in_turn([cost], observed.layout.nbytes)

    def of_constant(self, value: float) -> float | None:
        return None if value < 0 else self.deconvolution.of_constant(value)
