"""`log` and `gradient_magnitude`: a Gaussian's second derivatives summed, and the length of its first ones."""

from __future__ import annotations

import functools

from haloconv.steps.context import Context
from haloconv.steps.derivative import derivative, note_lost_holes, without_single_axes
from haloconv.steps.graph import Built
from haloconv.steps.holes import with_holes_of
from haloconv.steps.kind import StepKind
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import GaussianWidthSettings
from haloconv_workers.steps.combination import Combination


def _build(context: Context, spec: GaussianWidthSettings, order: int) -> Built:
    source = context.source()
    gaussian = FittedGaussian.of_width(context, spec)
    narrowed = without_single_axes(gaussian, is_gradient=order == 1)
    terms = [derivative(narrowed, source, [axis] * order) for axis in narrowed.smoothed_axes()]
    if order == 1:
        note_lost_holes(gaussian, source)
    combined = context.graph.add(Combination((1,) * len(terms), magnitude=order == 1), *terms)
    return Built(with_holes_of(context, spec, source, [combined])[0], gaussian.meaning())


LOG = StepKind(
    GaussianWidthSettings,
    functools.partial(_build, order=2),
    "Brings out spots of one size, with the Laplacian of a Gaussian. Bright spots become negative.",
)
GRADIENT_MAGNITUDE = StepKind(
    GaussianWidthSettings,
    functools.partial(_build, order=1),
    "Measures how steep the image is, to find outlines or the slope of terrain.",
)
