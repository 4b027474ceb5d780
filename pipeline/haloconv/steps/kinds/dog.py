"""`dog`: the difference of two Gaussians."""

from __future__ import annotations

from typing import Any

from haloconv.settings.fields import Lengths
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv.steps.settings import SmoothSettings
from haloconv_workers.steps.combination import Combination


class DogSettings(SmoothSettings):
    low: Lengths
    """The sigma of the narrow Gaussian, which smooths away noise."""
    high: Lengths
    """The sigma of the wide Gaussian, which is subtracted."""


def _build(context: Context, spec: DogSettings) -> Built:
    source = context.source()
    low = FittedGaussian.of(context, spec, "low")
    high = FittedGaussian.of(context, spec, "high")
    chosen = list(dict.fromkeys(low.axes + high.axes))
    boundary = context.boundary(spec, chosen)
    result = context.graph.add(Combination((1, -1)), low.smooth(source, boundary), high.smooth(source, boundary))
    meaning: dict[str, Any] = {
        "axes": low.axes,
        "low": low.sigma,
        "high_axes": high.axes,
        "high": high.sigma,
        "truncate": spec.truncate,
    }
    if low.widths or high.widths:
        meaning["on_earth"] = [[[axis, *width[:2]] for axis, width in one.widths.items()] for one in (low, high)]
    if spec.radius is not None:
        meaning["radius"] = [low.radius, high.radius]
    return Built(result, meaning | filter_meaning(context, spec, chosen))


DOG = StepKind(DogSettings, _build, "Keeps the detail between two sizes, with the difference of two Gaussians.")
