"""`log` and `gradient_magnitude`: a Gaussian's second derivatives summed, and the length of its first ones."""

from __future__ import annotations

import functools

from haloconv.settings.fields import Lengths
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import SmoothSettings
from haloconv_workers.program import Value
from haloconv_workers.steps.combination import Combination


class DerivativesSettings(SmoothSettings):
    sigma: Lengths
    """In pixels or with a unit: one value, a list, or a mapping from axis names."""


def _build(context: Context, spec: DerivativesSettings, source: Value, order: int) -> Built:
    """An axis whose sigma is 0 has no term."""
    gaussian = FittedGaussian.of(context, spec, "sigma")
    smoothed = [axis for axis, sigma in zip(gaussian.axes, gaussian.sigma) if sigma > 0]
    with context.at("sigma"):
        if not smoothed:
            raise ValueError("a derivative needs a sigma above 0. Give one.")
    boundary = context.boundary(spec, gaussian.axes)
    terms = [
        gaussian.apply(source, boundary, [order if axis == along else 0 for axis in gaussian.axes])
        for along in smoothed
    ]
    results = context.graph.add(Combination((1,) * len(terms), magnitude=order == 1), *terms)
    meaning = {"axes": gaussian.axes, "sigma": gaussian.sigma, "truncate": spec.truncate}
    return Built(results, meaning | filter_meaning(context, spec, gaussian.axes))


LOG = StepKind(DerivativesSettings, functools.partial(_build, order=2))
GRADIENT_MAGNITUDE = StepKind(DerivativesSettings, functools.partial(_build, order=1))
