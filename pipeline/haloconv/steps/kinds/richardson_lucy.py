"""`richardson_lucy`: the textbook deconvolution."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Literal

from pydantic import Field

from haloconv.base import limits
from haloconv.settings.fields import AnyCase, Count
from haloconv.steps.context import Context
from haloconv.steps.deconvolution import reference, seams  # noqa: F401 (reference registers itself)
from haloconv.steps.graph import Built
from haloconv.steps.holes import may_make_holes
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import filter_meaning, plain_linear
from haloconv.steps.settings import FilterSettings
from haloconv.steps.weights import psf
from haloconv.steps.weights.fitting import Weighted, weighted_step
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.steps.deconvolution.algorithm import Algorithm, plain_rule
from haloconv_workers.steps.deconvolution.step import Deconvolution
from haloconv_workers.steps.richardson_lucy import RichardsonLucy


class RichardsonLucySettings(FilterSettings):
    psf: WeightsSettings
    """The point spread function. It is scaled to a sum of 1."""
    iterations: Annotated[Count, Field(le=limits.ITERATIONS)] = 10
    """The number of iterations."""
    halo: Annotated[Literal["exact", "auto"], AnyCase] = "exact"
    """`exact` is 2 x the PSF's radius x `iterations`, and leaves no [seams](deconvolution.md#seams). `auto` is smaller,
    and keeps them under 0.1% of the peak."""


def _build(context: Context, spec: RichardsonLucySettings) -> Built:
    ndim = len(context.axes)
    source = context.source()
    seam = seams.DEFAULT_SEAM if spec.halo == "auto" else 0.0

    def make(weights: Weights, chosen: list[int]) -> Weighted:
        with context.at("psf"):
            weights = psf.as_psf(weights)
        with context.at("nan"):
            if spec.nan == "interpolate":
                raise JobError("holes are treated as unknown, and stay holes.", "Leave nan out.")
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


RICHARDSON_LUCY = StepKind(
    RichardsonLucySettings,
    _build,
    "Deconvolves with the textbook algorithm, to compare with other programs. Prefer `deconvolve`.",
)
