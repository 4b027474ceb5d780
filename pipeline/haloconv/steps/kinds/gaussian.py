"""`gaussian`: a Gaussian or one of its derivatives."""

from __future__ import annotations

from haloconv.settings.fields import Lengths, Orders
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import SmoothSettings
from haloconv_workers.program import Value


class GaussianSettings(SmoothSettings):
    sigma: Lengths
    """In pixels or with a unit: one value, a list, or a mapping from axis names."""
    order: Orders = 0
    """The derivative to take along each axis."""


def _build(context: Context, spec: GaussianSettings, source: Value) -> Built:
    gaussian = FittedGaussian.of(context, spec, "sigma")
    order = context.line_up(spec, "order", gaussian.axes)
    result = gaussian.apply(source, context.boundary(spec, gaussian.axes), order)
    meaning = {"axes": gaussian.axes, "sigma": gaussian.sigma, "order": order, "truncate": spec.truncate}
    return Built((result,), meaning | filter_meaning(context, spec, gaussian.axes))


GAUSSIAN = StepKind(GaussianSettings, _build)
