"""Takes a Gaussian's derivatives of data with holes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from haloconv.steps.holes import filled
from haloconv_workers.program import Value

if TYPE_CHECKING:
    from haloconv.steps.sampled_gaussian import FittedGaussian


def derivative_across_holes(gaussian: FittedGaussian, source: Value, along: Sequence[int]) -> Value:
    """The derivative of the source after its holes are filled."""
    whole = filled(gaussian.context, gaussian.spec, source, gaussian.stencil(), gaussian.boundary)
    return gaussian.correlate(whole, along)
