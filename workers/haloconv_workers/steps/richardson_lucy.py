"""Richardson-Lucy deconvolution, with every iteration on the device."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep
from haloconv_workers.steps.linear import Linear

START = 0.5
"""The flat first estimate. Its value shows only in the constant mode."""


@dataclass(frozen=True)
class RichardsonLucy(UnaryStep):
    """`estimate *= adjoint(x / blur(estimate))`, for `x` clipped at zero and a PSF that sums to 1.

    A block with its halo is iterated as if it were the whole volume. The error from its false faces moves in by twice
    the PSF's radius each time, so an exact halo keeps it from the block.
    """

    blur: Linear
    iterations: int
    halo: Shape
    """The halo along each axis of the PSF."""

    takes_complex = False
    hides_blocks = False

    @property
    def adjoint(self) -> Linear:
        boundary = self.blur.boundary.with_cval(1.0 if self.blur.boundary.cval else 0.0)
        return dataclasses.replace(self.blur, stencil=self.blur.stencil.flipped(), boundary=boundary)

    @property
    def exact_halo(self) -> Shape:
        stencil = self.blur.stencil
        return tuple(2 * self.iterations * max(a, n - 1 - a) for a, n in zip(stencil.anchor, stencil.shape))

    @property
    def largest_ratio(self) -> float:
        """Far above any true `x / blur(estimate)`. It stops an FFT's rounding from being divided by."""
        return 100 / float(np.square(self.blur.stencil.dense).sum())

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return self.blur.wraps(ndim)

    def reach(self, ndim: int) -> Shape:
        return self.blur.stencil.spread(self.halo, ndim, 0)

    def _own_volume(self, held: Region, target: Slab) -> tuple[Shape, Slab, Slab]:
        slab = Slab(Region.whole(held.shape), Layout.contiguous(held.shape, target.layout.dtype))
        return held.shape, slab, slab

    def _bind_piece(self, runtime: Runtime, held: Region, piece: Region, target: Slab) -> Operation:
        xp = runtime.xp
        dtype = target.layout.dtype
        blur, adjoint = (
            step.bind_unary(runtime, *self._own_volume(held, target)) for step in (self.blur, self.adjoint)
        )
        is_constant = self.blur.boundary.has_constant
        cap = self.largest_ratio
        tiny = float(np.finfo(dtype).tiny)

        def run(x: Array, out: Array) -> None:
            observed = xp.maximum(x.astype(dtype, order="C"), 0)
            floor = xp.maximum(observed / cap, tiny)
            estimate, ratio, correction = (runtime.empty(held.shape, dtype) for _ in range(3))
            estimate[...] = START
            with np.errstate(invalid="ignore", over="ignore"):
                for iteration in range(self.iterations):
                    if iteration or is_constant:
                        blur(estimate, ratio)
                    else:
                        ratio[...] = START
                    xp.maximum(ratio, floor if iteration else tiny, out=ratio)
                    xp.divide(observed, ratio, out=ratio)
                    adjoint(ratio, correction)
                    xp.maximum(correction, 0, out=correction)
                    estimate *= correction
            out[...] = estimate[piece.slices(held)]

        return run

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        parts = [(self.needs(piece, volume), piece) for piece in self.pieces(target.region, volume)]
        calls = [(self._bind_piece(runtime, held, piece, target), held, piece) for held, piece in parts]

        def run(x: Array, out: Array) -> None:
            for operation, held, piece in calls:
                operation(x[held.slices(source.region)], out[piece.slices(target.region)])

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        own = self._own_volume(self.needs(target.region, volume), target)
        once = self.blur.estimate_unary(device, *own)
        # The observed values, their floor, the estimate, the ratio and the correction.
        scratch = once.scratch + 5 * own[1].layout.nbytes
        return Estimate(once.choices, 2 * self.iterations * once.seconds, scratch, spectra=2 * once.spectra)

    def of_constant(self, value: float) -> float | None:
        return value if value == 0 or (not self.blur.boundary.has_constant and not value < 0) else None
