"""Richardson-Lucy deconvolution with momentum, an unmatched back projector or total variation.

With blur `h` and back projector `b`, an iteration is `x *= 1 + step * b(observed / h(x) - 1)`. That is the usual
`x *= b(observed / h(x))`, except near a face or a hole. There the sum has fewer terms, and the step is
longer to match.
"""

from __future__ import annotations

from typing import NamedTuple

from haloconv_workers.core.region import Shape
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.varying import Varying

Projector = Linear | Varying

LEAST_EXTRAPOLATION = 1e-3
"""Momentum leaves at least this share of a value, since a zero would never grow again."""
LEAST_START = 0.3
"""An unmatched start is at least this share of the plain one, for the same reason."""


def sets_of(projector: Projector) -> tuple[Linear, ...]:
    return projector.sets if isinstance(projector, Varying) else (projector,)


class Rule(NamedTuple):
    """One kind of iteration."""

    back: Projector
    """Its weights sum to 1."""
    longest_step: float
    least_factor: float
    """The least by which an iteration multiplies a value."""
    largest_ratio: float
    """The most that `observed / h(x)` counts for."""


class Algorithm(NamedTuple):
    """The back projection of what is observed is the first iteration, as it is from a flat start."""

    blur: Projector
    plain: Rule
    unmatched: Rule | None
    """If given, it makes every iteration but the last. The last is plain, which restores the flux."""
    iterations: int
    has_momentum: bool
    tv: float

    def rule(self, iteration: int) -> Rule:
        """The first iteration is number 1."""
        return self.unmatched if self.unmatched and iteration < self.iterations else self.plain

    def momentum(self, iteration: int) -> float:
        """How far the estimate is extrapolated after an iteration (Wernersson et al. 2024)."""
        return (iteration - 1) / (iteration + 2) if self.has_momentum and iteration < self.iterations else 0.0

    def exact_halo(self, ndim: int) -> Shape:
        """Nothing beyond this can change a result."""
        return tuple(2 * self.iterations * reach for reach in self.blur.reach(ndim))
