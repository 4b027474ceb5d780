"""`gaussian`: a Gaussian or one of its derivatives."""

from __future__ import annotations

from haloconv.base import limits
from haloconv.settings.fields import Orders
from haloconv.steps.context import Context
from haloconv.steps.derivative import derivative, note_lost_holes
from haloconv.steps.graph import Built
from haloconv.steps.holes import with_holes_of
from haloconv.steps.kind import StepKind
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import GaussianWidthSettings
from haloconv_workers.core.errors import JobError


class GaussianSettings(GaussianWidthSettings):
    order: Orders = 0
    """The derivative to take along each axis, as in `{x: 1}`. 0 only smooths."""
    keep_slopes: bool = False
    """With `nan: preserve` or `interpolate`: continue slopes into holes, so that a tilted plane stays a plane beside
    them."""


def _build(context: Context, spec: GaussianSettings) -> Built:
    source = context.source()
    gaussian = FittedGaussian.of_width(context, spec)
    order = context.line_up(spec, "order", gaussian.axes)
    counts = [min(count, limits.DERIVATIVE_ORDER + 1) if sigma else 0 for count, sigma in zip(order, gaussian.sigma)]
    along = [axis for axis, count in zip(gaussian.axes, counts) for _ in range(count)]
    with context.at("keep_slopes"):
        if spec.keep_slopes and spec.nan == "propagate":
            raise JobError("holes spread unless nan says otherwise.", "Add nan: preserve or nan: interpolate.")
    if any(count % 2 for count in counts):
        note_lost_holes(gaussian, source)
    if along or spec.keep_slopes:
        (result,) = with_holes_of(context, spec, source, [derivative(gaussian, source, along)])
    else:
        result = gaussian.smooth(source, gaussian.boundary)
    meaning = {"axes": gaussian.axes, "sigma": gaussian.sigma, "order": order} | gaussian.meaning()
    return Built(result, meaning | {"keep_slopes": True} if spec.keep_slopes else meaning)


GAUSSIAN = StepKind(GaussianSettings, _build, "Smooths with a Gaussian, or takes one of its derivatives.")
