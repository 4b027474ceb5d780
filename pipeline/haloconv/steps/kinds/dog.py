"""`dog`: the difference of two Gaussians."""

from __future__ import annotations

from haloconv.settings.fields import Lengths
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import SmoothSettings
from haloconv_workers.program import Value
from haloconv_workers.steps.combination import Combination


class DogSettings(SmoothSettings):
    low: Lengths
    """The sigma of the Gaussian that is kept."""
    high: Lengths
    """The sigma of the Gaussian that is subtracted."""


def _build(context: Context, spec: DogSettings, source: Value) -> Built:
    low = FittedGaussian.of(context, spec, "low")
    high = FittedGaussian.of(context, spec, "high")
    chosen = list(dict.fromkeys(low.axes + high.axes))
    boundary = context.boundary(spec, chosen)
    results = context.graph.add(Combination((1, -1)), low.apply(source, boundary), high.apply(source, boundary))
    meaning = {
        "axes": low.axes,
        "low": low.sigma,
        "high_axes": high.axes,
        "high": high.sigma,
        "truncate": spec.truncate,
    }
    return Built(results, meaning | filter_meaning(context, spec, chosen))


DOG = StepKind(DogSettings, _build)
