"""The step that iterates each block with its halo."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.rounding import iterating_on
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep
from haloconv_workers.steps.deconvolution.algorithm import Algorithm
from haloconv_workers.steps.deconvolution.frame import BlockFrame
from haloconv_workers.steps.deconvolution.holes import estimate_fill, has_holes
from haloconv_workers.steps.deconvolution.iterations import bind_iterations
from haloconv_workers.steps.linear import Linear


@dataclass(frozen=True)
class Deconvolution(UnaryStep):
    """Deconvolves a source that is nowhere negative. Its holes are not observed, and are holes of the result."""

    algorithm: Algorithm
    margin: Shape
    halo: Shape
    """Like the margin, for each axis of the volume."""
    seam: float
    """The share of the peak by which this halo lets blocks change the result. It is 0 for the exact halo."""
    reads_finite: bool = True
    """Whether the source is known to be finite apart from its holes. If not, NaN spreads from an infinite value."""

    takes_complex = False
    is_independent_of_blocks = False

    def reach(self, ndim: int) -> Shape:
        return self.halo

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        modes = self.algorithm.estimate_boundary(ndim).modes
        return tuple(mode == "wrap" and reach > 0 for mode, reach in zip(modes, self.halo))

    def _bind_piece(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab, piece: Region) -> Operation:
        held = self.needs(piece, volume)
        frame = BlockFrame.around(held.folded(volume), volume, self.margin, target.layout.dtype, self.reads_finite)
        bind = functools.partial(bind_iterations, runtime, self.algorithm, frame, source.part(held).layout)
        iterate = bind(has_holes=False)
        # Most data has no holes, so the kernels for them are compiled only once one appears.
        with_holes = functools.cache(lambda: bind(has_holes=True))

        def run(x: Array, out: Array) -> None:
            observed = x[held.slices(source.region)]
            is_holed = has_holes(observed)
            with iterating_on(runtime, observed):
                estimate = with_holes()(observed) if is_holed else iterate(observed)
            result = out[piece.slices(target.region)]
            result[...] = estimate[frame.observed.slices()][piece.slices(held)]
            if is_holed:
                runtime.xp.copyto(result, math.nan, where=runtime.xp.isnan(observed[piece.slices(held)]))

        return run

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        pieces = self.pieces(target.region, volume)
        if self.algorithm.boundary is None:
            # A margin, and a PSF that varies, need each piece to lie within one copy of the volume.
            pieces = [part for piece in pieces for part in piece.split(volume)]
        operations = [self._bind_piece(runtime, volume, source, target, piece) for piece in pieces]

        def run(x: Array, out: Array) -> None:
            for operation in operations:
                operation(x, out)

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        return self.cost(device, volume, target, may_have_holes=True)

    def cost(self, device: Device, volume: Shape, target: Slab, may_have_holes: bool) -> Estimate:
        """The cost of one block. Filling holes may take more memory than iterating does."""
        algorithm = self.algorithm
        held = self.needs(target.region, volume)
        frame = BlockFrame.around(held, volume, self.margin, target.layout.dtype, self.reads_finite)
        whole = frame.estimate
        observed = Slab.contiguous(frame.observed, frame.dtype)
        blur_boundary = algorithm.estimate_boundary(len(volume))
        back_boundary = algorithm.back_boundary(len(volume), 0.0)
        blur = frame.placed(algorithm.blur, blur_boundary).estimate_unary(device, frame.shape, whole, observed)
        backs = [rule.back for rule in (algorithm.plain, algorithm.unmatched) if rule]
        # The first iteration projects the observed values, which continue into the margin.
        placed = [
            *(frame.placed_back(back, back_boundary) for back in backs),
            *(frame.placed(back, blur_boundary) for back in backs if algorithm.boundary is None),
        ]
        projections = [back.estimate_unary(device, frame.shape, whole, whole) for back in placed]
        # The estimate, the residuals, a projection, the light that holes lose, and the arrays of the options.
        iterating = 4 + algorithm.has_momentum + bool(algorithm.tv)
        # The filled values, the unfilled holes, their projection, and a projection for each rule.
        starting = 3 + len(backs)
        cost = Estimate.in_turn([blur, *projections], max(iterating, starting) * whole.layout.nbytes)
        if may_have_holes:
            cost = Estimate.in_turn([cost, estimate_fill(device, frame.fill_mean(algorithm), whole)])
        return cost._replace(choices=blur.choices, seconds=(2 * algorithm.iterations - 1) * blur.seconds)

    def of_constant(self, value: float) -> float | None:
        stays_flat = isinstance(self.algorithm.blur, Linear) and not self.algorithm.has_constant
        return value if value == 0 or math.isnan(value) or stays_flat else None
