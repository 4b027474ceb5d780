"""Richardson-Lucy deconvolution with momentum, an unmatched back projector or total variation.

With blur `h` and back projector `b`, an iteration is `x *= 1 + step * b(observed / h(x) - 1)`. That is the usual
`x *= b(observed / h(x))`, except near a face or a hole. There the sum has fewer terms, and the step is
longer to match.

What lies beyond the faces is unknown, unless the algorithm has a boundary. With a boundary and no holes, no sum lacks a
term, and the usual form is computed. That form keeps its accuracy where a factor is far under 1.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.region import Shape
from haloconv_workers.steps.deconvolution.holes import LONGEST_STEP
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.varying import Varying

Projector = Linear | Varying

LEAST_EXTRAPOLATION = 1e-3
"""Momentum leaves at least this share of a value, since a zero would never grow again."""
LEAST_START = 0.3
"""An unmatched start is at least this share of the plain one, for the same reason."""
FLAT_START = 0.5
"""The value of the flat estimate before the first iteration. It changes the result only in the constant mode."""


def sets_of(projector: Projector) -> tuple[Linear, ...]:
    return projector.sets if isinstance(projector, Varying) else (projector,)


class UpdateRule(NamedTuple):
    """One kind of iteration."""

    back: Projector
    """Its weights sum to 1."""
    longest_step: float
    least_factor: float
    """The least by which an iteration multiplies a value."""
    largest_ratio: float
    """The most that `observed / h(x)` counts for."""


def plain_rule(blur: Projector, adjoint: Projector) -> UpdateRule:
    """The iteration of Richardson and Lucy, whose back projector is the blur's adjoint."""
    # This is far above any true ratio. It stops an FFT's rounding from being divided by.
    largest_ratio = max(100 / float(np.square(linear.stencil.dense).sum()) for linear in sets_of(blur))
    return UpdateRule(adjoint, longest_step=LONGEST_STEP, least_factor=0, largest_ratio=largest_ratio)


class Algorithm(NamedTuple):
    """The back projection of what is observed is the first iteration, as it is from a flat start."""

    blur: Projector
    plain: UpdateRule
    iterations: int
    unmatched: UpdateRule | None = None
    """If given, it makes every iteration but the last. The last is plain, which restores the flux."""
    has_momentum: bool = False
    tv: float = 0.0
    boundary: Boundary | None = None
    """How the image and the estimate continue beyond the faces. With None, what lies there is unknown."""

    @property
    def has_constant(self) -> bool:
        """Whether any axis has the constant mode."""
        return self.boundary is not None and self.boundary.has_constant

    def estimate_boundary(self, ndim: int) -> Boundary:
        """How the estimate continues beyond its array."""
        return self.boundary or Boundary.everywhere("nearest", ndim)

    def back_boundary(self, ndim: int, baseline: float) -> Boundary:
        """How `observed / h(x) - baseline` continues beyond its array.

        Beyond a face in the constant mode, the ratio is 0 if the constant is 0, and otherwise 1.
        """
        if self.boundary is None:
            return Boundary.everywhere("constant", ndim)
        ratio = 1.0 if self.boundary.cval else 0.0
        return self.boundary.with_cval(ratio - baseline if self.has_constant else 0.0)

    def rule(self, iteration: int) -> UpdateRule:
        """The first iteration is number 1."""
        return self.unmatched if self.unmatched and iteration < self.iterations else self.plain

    def momentum(self, iteration: int) -> float:
        """How far the estimate is extrapolated after an iteration (Wernersson et al. 2024)."""
        return (iteration - 1) / (iteration + 2) if self.has_momentum and iteration < self.iterations else 0.0

    def exact_halo(self, ndim: int) -> Shape:
        """Nothing beyond this can change a result."""
        return tuple(2 * self.iterations * reach for reach in self.blur.reach(ndim))
