"""`gaussian`: a Gaussian or one of its derivatives."""

from __future__ import annotations

from haloconv.base import limits
from haloconv.settings.fields import Orders
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.holes import with_holes_of
from haloconv.steps.kind import StepKind
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import GaussianWidthSettings


class GaussianSettings(GaussianWidthSettings):
    order: Orders = 0
    """The derivative to take along each axis."""


def _build(context: Context, spec: GaussianSettings) -> Built:
    source = context.source()
    gaussian = FittedGaussian.of_width(context, spec)
    order = context.line_up(spec, "order", gaussian.axes)
    counts = [min(count, limits.DERIVATIVE_ORDER + 1) if sigma else 0 for count, sigma in zip(order, gaussian.sigma)]
    if along := [axis for axis, count in zip(gaussian.axes, counts) for _ in range(count)]:
        (result,) = with_holes_of(context, spec, source, [gaussian.derivative(source, along)])
    else:
        result = gaussian.smooth(source, gaussian.boundary)
    return Built(result, {"axes": gaussian.axes, "sigma": gaussian.sigma, "order": order} | gaussian.meaning())


GAUSSIAN = StepKind(GaussianSettings, _build)
