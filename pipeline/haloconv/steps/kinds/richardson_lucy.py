"""`richardson_lucy`: the textbook deconvolution."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from haloconv.base import limits
from haloconv.settings.fields import AnyCase, Count
from haloconv.steps.context import Context
from haloconv.steps.deconvolution import seams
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
from haloconv_workers.steps.deconvolution.algorithm import FLAT_START, Algorithm, plain_rule
from haloconv_workers.steps.deconvolution.holes import LONGEST_STEP, nearby_mean
from haloconv_workers.steps.deconvolution.step import Deconvolution
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.richardson_lucy import RichardsonLucy


class RichardsonLucySettings(FilterSettings):
    psf: WeightsSettings
    """It is scaled to sum to 1."""
    iterations: Annotated[Count, Field(le=limits.ITERATIONS)] = 10
    halo: Annotated[Literal["exact", "auto"], AnyCase] = "exact"
    """Exact is 2 x radius x iterations. Auto is smaller, and keeps seams under 0.1% of the peak."""


def _build(context: Context, spec: RichardsonLucySettings) -> Built:
    ndim = len(context.axes)
    source = context.source()
    seam = seams.DEFAULT_SEAM if spec.halo == "auto" else 0.0

    def make(weights: Weights, chosen: list[int]) -> Weighted:
        with context.at("psf"):
            weights = psf.as_psf(weights)
        with context.at("nan"):
            if spec.nan == "interpolate":
                raise ValueError("holes are treated as unknown, and stay holes. Leave nan out.")
        stencil = Stencil.convolution(weights, chosen, [0] * len(chosen))
        blur = plain_linear(context, spec, stencil, context.boundary(spec, chosen))
        adjoint = dataclasses.replace(blur, stencil=stencil.flipped())
        algorithm = Algorithm(blur, plain_rule(blur, adjoint), spec.iterations, boundary=blur.boundary)
        halo = seams.bounded_halo(algorithm, ndim, seam) if seam else algorithm.exact_halo(ndim)
        deconvolution = Deconvolution(algorithm, margin=(0,) * ndim, halo=halo, seam=seam)
        halo_voxels = [halo[axis] for axis in stencil.axes]
        meaning = {"iterations": spec.iterations, "halo": spec.halo, "halo_voxels": halo_voxels}
        return Weighted(RichardsonLucy(deconvolution), meaning)

    context.notes.seam += seam
    context.notes.iterative_halos.add("bounded" if seam else "exact")
    if seam:
        context.graph.corrects("0.3.0", "the seams of richardson_lucy with halo: auto had no bound")
    step, meaning = weighted_step(context.within("psf"), spec.psf, context.listed(spec), make, is_psf=True)
    context.graph.corrects("0.3.0", "richardson_lucy spread holes", needs_nan=not may_make_holes(context, source))
    return Built(context.graph.add(step, source), meaning | filter_meaning(context, spec, meaning["axes"]))


@functools.lru_cache(maxsize=2)
def _deconvolved(algorithm: Algorithm, source: Sampler, volume: Shape, held: Region) -> Array:
    """The textbook's iteration in float64, on `held` as if it were the whole volume."""
    blur, back = algorithm.blur, algorithm.plain.back
    assert isinstance(blur, Linear)
    assert isinstance(back, Linear)
    adjoint = dataclasses.replace(back, boundary=blur.boundary.with_cval(1.0 if blur.boundary.cval else 0.0))
    adjoint_within = dataclasses.replace(back, boundary=blur.boundary.with_cval(0.0))
    observed = np.maximum(padded(source, held, volume, Boundary.everywhere("wrap", len(volume))).values, 0)

    holes = np.isnan(observed)
    observed, unfilled = filled(nearby_mean(blur.reach(len(volume)), blur.boundary), observed)
    seen = 1 - applied(adjoint_within, holes * 1.0)

    estimate = np.full(held.shape, FLAT_START)
    estimate *= np.maximum(applied(adjoint, observed / np.maximum(applied(blur, estimate), 1e-300)), 0)
    if unfilled.any():
        estimate += observed * np.maximum(applied(adjoint_within, unfilled), 0)
    floor = np.maximum(observed / algorithm.plain.largest_ratio, 1e-300)
    for _ in range(1, algorithm.iterations):
        ratio = np.where(holes, 0, observed / np.maximum(applied(blur, estimate), floor))
        estimate *= np.maximum(1 + (applied(adjoint, ratio) - seen) / np.maximum(seen, 1 / LONGEST_STEP), 0)
    return np.where(holes, np.nan, estimate)


@exact_results.register
def _richardson_lucy(
    step: RichardsonLucy, sources: Sequence[Sampler], volume: Shape, region: Region
) -> Sequence[Exact]:
    """Deconvolve the region with the exact halo, or with twice a bounded one."""
    ndim = len(volume)
    algorithm = step.deconvolution.algorithm
    halo = [min(2 * own, exact) for own, exact in zip(step.reach(ndim), algorithm.exact_halo(ndim))]
    spans = []
    for (start, stop), length, wraps in zip(region.grown(halo).spans, volume, step.wraps(ndim)):
        span = (start, stop) if wraps else (max(0, start), min(length, stop))
        spans.append((0, length) if span[1] - span[0] >= length else span)
    held = Region.of(spans)
    estimate = _deconvolved(algorithm, sources[0], volume, held)
    values = estimate[region.slices(held)]
    peak = np.max(estimate, initial=0, where=np.isfinite(estimate))
    return [Exact(values, values * algorithm.iterations + step.deconvolution.seam * peak / 3e-5)]


RICHARDSON_LUCY = StepKind(RichardsonLucySettings, _build)
