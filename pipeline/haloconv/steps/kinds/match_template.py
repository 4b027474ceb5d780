"""`match_template`: the normalised cross-correlation with a template, from -1 to 1."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.holes import filled, smoothing_within, with_holes_of
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning, plain_linear
from haloconv.steps.reference import Exact, Sampler, exact_results
from haloconv.steps.settings import FilterSettings
from haloconv.steps.weights.fitting import Weighted, weighted_step
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.steps.expression import Expression, Tree, source_tree
from haloconv_workers.steps.features import FLAT_WINDOW, NormalisedCorrelation
from haloconv_workers.steps.linear import Linear


class MatchTemplateSettings(FilterSettings):
    template: WeightsSettings
    """The pattern to look for. It must be real, and not flat."""


def _build(context: Context, spec: MatchTemplateSettings) -> Built:
    """Build the score from sums in float64.

    Where the data has an offset, a window's variance is a small difference of large sums.
    """
    source = context.source()
    windows = set()

    def make(template: Weights, chosen: list[int]) -> Weighted:
        with context.at("template"):
            if template.dtype.kind == "c" or template.min() == template.max():
                raise JobError("a template must be real, and not flat.", "Give one that has some structure.")
        centred = template - template.mean()
        centred /= np.abs(centred).max()
        origin = [0] * len(chosen)
        stencil = Stencil.correlation(centred / np.linalg.norm(centred), chosen, origin)
        windows.add(Stencil.product([np.ones(length) for length in template.shape], chosen, origin))
        step = plain_linear(context, spec, stencil, context.boundary(spec, chosen))
        return Weighted(dataclasses.replace(step, wide=True), {})

    correlate, meaning = weighted_step(context.within("template"), spec.template, context.listed(spec), make)
    with context.at("template"):
        if len(windows) > 1:
            raise JobError("the channels' templates differ in shape.", "Crop them to one.")
    window = windows.pop()
    boundary = context.boundary(spec, meaning["axes"])
    graph = context.graph
    whole = filled(context, spec, source, smoothing_within(correlate.reach(len(context.axes))), boundary)
    squares = graph.add(Expression((Tree("square", (source_tree(0),)),), wide=True), whole)
    score = graph.add(
        NormalisedCorrelation(window.size),
        graph.add(Linear(window, boundary, "separable", wide=True), whole),
        graph.add(Linear(window, boundary.with_cval(boundary.cval * boundary.cval), "separable", wide=True), squares),
        graph.add(correlate, whole),
    )
    (result,) = with_holes_of(context, spec, source, [score])
    return Built(result, meaning | filter_meaning(context, spec, meaning["axes"]))


@exact_results.register
def _score(step: NormalisedCorrelation, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    total, squares, correlation = (source(region) for source in sources)
    spread = squares.values - total.values**2 / step.count
    is_flat = spread <= FLAT_WINDOW * squares.values
    score = np.where(is_flat, 0, np.clip(correlation.values / np.sqrt(spread), -1, 1))
    # What the window's values are rounded by, against how much they vary.
    size = 1 + (correlation.size + np.sqrt(squares.size / step.count)) / np.sqrt(np.abs(spread))
    return [Exact(score, np.where(spread <= 100 * FLAT_WINDOW * squares.size, np.inf, size))]


MATCH_TEMPLATE = StepKind(
    MatchTemplateSettings, _build, "Scores from -1 to 1 how much each voxel's surroundings look like a template."
)
