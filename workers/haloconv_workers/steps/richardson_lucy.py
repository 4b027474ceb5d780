"""Richardson-Lucy deconvolution, with every iteration on the device."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.rounding import iterating_on
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep
from haloconv_workers.steps.deconvolution.holes import LONGEST_STEP, bind_fill, estimate_fill, has_holes, nearby_mean
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear

START = 0.5
"""The flat first estimate. Its value shows only in the constant mode."""


@dataclass(frozen=True)
class RichardsonLucy(UnaryStep):
    """`estimate *= adjoint(x / blur(estimate))`, for `x` clipped at zero and a PSF that sums to 1.

    A block with its halo is iterated as if it were the whole volume. The error from its false faces moves in by twice
    the PSF's radius each time, so an exact halo keeps it from the block.

    Holes are not observed, and stay holes. The correction beside one is scaled by the share of the light that is.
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
    def adjoint_within(self) -> Linear:
        """The adjoint, with zero beyond the faces in the constant mode."""
        return dataclasses.replace(self.adjoint, boundary=self.blur.boundary.with_cval(0.0))

    def fill_mean(self, ndim: int) -> Gaps:
        """The filter that fills holes for the first iteration."""
        return nearby_mean(self.blur.reach(ndim), self.blur.boundary)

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

    def _bind_holes(
        self, runtime: Runtime, held: Region, target: Slab
    ) -> Callable[[Array, Array], tuple[Array, Array]]:
        """A function of the observed values and their mask of holes, which fills the holes in place.

        It returns what the holes that stay unfilled add to the first estimate, and the share of each voxel's light that
        falls on no hole.
        """
        volume, whole, _ = self._own_volume(held, target)
        fill = bind_fill(runtime, self.fill_mean(len(volume)), whole)
        adjoint = self.adjoint_within.bind_unary(runtime, volume, whole, whole)

        def run(observed: Array, holes: Array) -> tuple[Array, Array]:
            unfilled = fill(observed)
            stand_in, seen = (runtime.empty(volume, observed.dtype) for _ in range(2))
            adjoint(unfilled, stand_in)
            stand_in *= observed
            adjoint(holes.astype(observed.dtype), seen)
            runtime.xp.subtract(1, seen, out=seen)
            return stand_in, seen

        return run

    def _bind_piece(self, runtime: Runtime, held: Region, piece: Region, target: Slab) -> Operation:
        xp = runtime.xp
        dtype = target.layout.dtype
        blur, adjoint = (
            step.bind_unary(runtime, *self._own_volume(held, target)) for step in (self.blur, self.adjoint)
        )
        for_holes = functools.cache(lambda: self._bind_holes(runtime, held, target))
        is_constant = self.blur.boundary.has_constant
        cap = self.largest_ratio
        tiny = float(np.finfo(dtype).tiny)

        def run(x: Array, out: Array) -> None:
            observed = xp.maximum(x.astype(dtype, order="C"), 0)
            holes = xp.isnan(observed) if x.dtype.kind == "f" and has_holes(observed) else None
            if holes is not None:
                with np.errstate(invalid="ignore", over="ignore"):
                    stand_in, seen = for_holes()(observed, holes)
            with np.errstate(invalid="ignore", over="ignore"), iterating_on(runtime, observed):
                floor = xp.maximum(observed / cap, tiny)
                estimate, ratio, correction = (runtime.empty(held.shape, dtype) for _ in range(3))
                estimate[...] = START
                for iteration in range(self.iterations):
                    if iteration or is_constant:
                        blur(estimate, ratio)
                    else:
                        ratio[...] = START
                    xp.maximum(ratio, floor if iteration else tiny, out=ratio)
                    xp.divide(observed, ratio, out=ratio)
                    if holes is not None and iteration:
                        xp.copyto(ratio, 0, where=holes)
                    adjoint(ratio, correction)
                    if holes is not None and iteration:
                        correction -= seen
                        correction /= xp.maximum(seen, 1 / LONGEST_STEP, out=ratio)
                        correction += 1
                    xp.maximum(correction, 0, out=correction)
                    estimate *= correction
                    if holes is not None and not iteration:
                        estimate += xp.maximum(stand_in, 0, out=stand_in)
            if holes is not None:
                xp.copyto(estimate, math.nan, where=holes)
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
        if source.layout.dtype.kind == "f":
            # Holes add their mask, the stand-in for the unfilled ones, and the share of the light that is seen.
            filling = estimate_fill(device, self.fill_mean(len(volume)), own[1])
            scratch = max(scratch + 2 * own[1].layout.nbytes, filling.scratch) + own[1].region.size
        return Estimate(once.choices, 2 * self.iterations * once.seconds, scratch, spectra=2 * once.spectra)

    def of_constant(self, value: float) -> float | None:
        return (
            value
            if value == 0 or math.isnan(value) or (not self.blur.boundary.has_constant and not value < 0)
            else None
        )
