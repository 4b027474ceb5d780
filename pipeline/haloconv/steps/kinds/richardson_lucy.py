"""`richardson_lucy`: the textbook deconvolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from haloconv.base import limits
from haloconv.settings.fields import AnyCase, Count
from haloconv.steps.context import Context
from haloconv.steps.deconvolution.reference import applied, filled
from haloconv.steps.graph import Built
from haloconv.steps.holes import may_make_holes
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning, plain_linear
from haloconv.steps.reference import Exact, Sampler, exact_results, padded
from haloconv.steps.settings import FilterSettings
from haloconv.steps.weights import psf
from haloconv.steps.weights.fitting import Weighted, weighted_step
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.steps.deconvolution.holes import LONGEST_STEP
from haloconv_workers.steps.richardson_lucy import RichardsonLucy


class RichardsonLucySettings(FilterSettings):
    psf: WeightsSettings
    """It is scaled to sum to 1."""
    iterations: Annotated[Count, Field(le=limits.ITERATIONS)] = 10
    halo: Annotated[Literal["exact", "auto"], AnyCase] = "exact"
    """Exact is 2 x radius x iterations. Auto is smaller, and lets blocks change the result slightly."""


def _auto_halo(stencil: Stencil, iterations: int) -> Shape:
    """A false face's error spreads like a random walk, in steps of the PSF's own width."""
    halo = []
    weights = stencil.dense
    for axis, (anchor, n) in enumerate(zip(stencil.anchor, stencil.shape)):
        profile = weights.sum(tuple(a for a in range(weights.ndim) if a != axis))
        width = math.sqrt(np.average((np.arange(n) - anchor) ** 2, weights=profile))
        halo.append(max(anchor, n - 1 - anchor, math.ceil(width * (4 + math.sqrt(iterations)))))
    return tuple(halo)


def _build(context: Context, spec: RichardsonLucySettings) -> Built:
    source = context.source()

    def make(weights: Weights, chosen: list[int]) -> Weighted:
        with context.at("psf"):
            weights = psf.as_psf(weights)
        with context.at("nan"):
            if spec.nan == "interpolate":
                raise ValueError("holes are treated as unknown, and stay holes. Leave nan out.")
        stencil = Stencil.convolution(weights, chosen, [0] * len(chosen))
        blur = plain_linear(context, spec, stencil, context.boundary(spec, chosen))
        halo = RichardsonLucy(blur, spec.iterations, ()).exact_halo
        if spec.halo == "auto":
            halo = tuple(map(min, halo, _auto_halo(blur.stencil, spec.iterations)))
        meaning = {"iterations": spec.iterations, "halo": spec.halo, "halo_voxels": list(halo)}
        return Weighted(RichardsonLucy(blur, spec.iterations, halo), meaning)

    context.notes.iterative_halos.add(spec.halo)
    if spec.halo == "auto":
        context.notes.warnings.append(
            f"{context.place('halo')}: auto lets blocks change the result. Seams are usually under 0.1% of the peak, "
            "but larger with a widefield PSF. The step deconvolve bounds them."
        )
    step, meaning = weighted_step(context.within("psf"), spec.psf, context.listed(spec), make, is_psf=True)
    context.graph.corrects("0.3.0", "richardson_lucy spread holes", needs_nan=not may_make_holes(context, source))
    return Built(context.graph.add(step, source), meaning | filter_meaning(context, spec, meaning["axes"]))


@functools.lru_cache(maxsize=2)
def _deconvolved(step: RichardsonLucy, source: Sampler, volume: Shape, held: Region) -> Array:
    observed = np.maximum(padded(source, held, volume, Boundary.everywhere("wrap", len(volume))).values, 0)

    holes = np.isnan(observed)
    observed, unfilled = filled(step.fill_mean(len(volume)), observed)
    seen = 1 - applied(step.adjoint_within, holes * 1.0)

    estimate = np.full(held.shape, 0.5)
    estimate *= np.maximum(applied(step.adjoint, observed / np.maximum(applied(step.blur, estimate), 1e-300)), 0)
    if unfilled.any():
        estimate += observed * np.maximum(applied(step.adjoint_within, unfilled), 0)
    floor = np.maximum(observed / step.largest_ratio, 1e-300)
    for _ in range(1, step.iterations):
        ratio = np.where(holes, 0, observed / np.maximum(applied(step.blur, estimate), floor))
        estimate *= np.maximum(1 + (applied(step.adjoint, ratio) - seen) / np.maximum(seen, 1 / LONGEST_STEP), 0)
    return np.where(holes, np.nan, estimate)


@exact_results.register
def _richardson_lucy(
    step: RichardsonLucy, sources: Sequence[Sampler], volume: Shape, region: Region
) -> Sequence[Exact]:
    """Deconvolve the region with the exact halo, or with twice an approximate one."""
    ndim = len(volume)
    halo = step.blur.stencil.spread([min(2 * own, exact) for own, exact in zip(step.halo, step.exact_halo)], ndim, 0)
    spans = []
    for (start, stop), length, wraps in zip(region.grown(halo).spans, volume, step.wraps(ndim)):
        span = (start, stop) if wraps else (max(0, start), min(length, stop))
        spans.append((0, length) if span[1] - span[0] >= length else span)
    held = Region.of(spans)
    estimate = _deconvolved(step, sources[0], volume, held)
    values = estimate[region.slices(held)]
    # An approximate halo may leave seams of 0.1% of the peak, which is 100 times float32's accuracy.
    seams = 0 if step.halo == step.exact_halo else 100 * np.max(estimate, initial=0, where=np.isfinite(estimate))
    return [Exact(values, values * step.iterations + seams)]


RICHARDSON_LUCY = StepKind(RichardsonLucySettings, _build)
