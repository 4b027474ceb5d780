"""`deconvolve`: deconvolution that is fast, and whose blocks change the result by less than a stated bound."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from haloconv.axes.per_axis import is_list
from haloconv.base import limits
from haloconv.settings.fields import AnyCase, Model, Number, at_least, number, per_axis, shown
from haloconv.steps.channels import by_stored_channel, per_channel
from haloconv.steps.context import Context
from haloconv.steps.deconvolution import filters, reference, seams  # noqa: F401 (reference registers itself)
from haloconv.steps.deconvolution.auto import AutoDeconvolution, is_auto
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import plain_linear
from haloconv.steps.settings import AxisList, FilterSettings
from haloconv.steps.weights import psf
from haloconv.steps.weights.fitting import Weighted, weighted_step
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.problem import Method
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.deconvolution.algorithm import Algorithm, Projector, UpdateRule, plain_rule
from haloconv_workers.steps.deconvolution.counts import Counts
from haloconv_workers.steps.deconvolution.step import Deconvolution
from haloconv_workers.steps.deconvolution.total_variation import LARGEST_WEIGHT
from haloconv_workers.steps.varying import SetGrid, Varying

_ITERATIONS = {"accelerated": 20, "wiener_butterworth": 8, "plain": 50}
_ALPHAS = {"wiener_butterworth": 0.05, "wiener": 0.01}


def _offset(value: Any) -> float:
    if not math.isfinite(number(value)):
        raise JobError(f"expected a finite number, got {shown(value)}.")
    return number(value)


def _iterations(value: Any) -> int | str:
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    try:
        count = at_least(1)(value)
    except JobError:
        raise JobError(f"expected auto, or a whole number from 1, got {shown(value)}.") from None
    if count > limits.DECONVOLVE_ITERATIONS:
        raise JobError(f"expected at most {limits.DECONVOLVE_ITERATIONS}, got {shown(value)}.")
    return count


_COUNT_SCHEMA = {"type": "integer", "minimum": 1, "maximum": limits.DECONVOLVE_ITERATIONS}
_Iterations = Annotated[
    int | Literal["auto"],
    PlainValidator(_iterations),
    WithJsonSchema({"anyOf": [_COUNT_SCHEMA, {"type": "string", "const": "auto"}]}),
]


class DeconvolveSettings(Model):
    psf: WeightsSettings
    """The [point spread function](deconvolution.md#psfs). It is scaled to sum to 1, and may not be negative."""
    offset: Annotated[Any, *per_axis(_offset, "number")] = 0.0
    """What the camera adds to every value: one number, a list, or a mapping from channel names. It is subtracted, and
    what is then negative counts as 0."""
    algorithm: Annotated[Literal["accelerated", "wiener_butterworth", "plain", "wiener"], AnyCase] = "accelerated"
    """The [algorithm](deconvolution.md#algorithms). All but `wiener` are kinds of Richardson-Lucy, and iterate."""
    iterations: _Iterations | None = None
    """The number of iterations, or [`auto`](deconvolution.md#the-number-of-iterations), which chooses it for each
    channel from samples of the image. By default 20 for `accelerated`, 8 for `wiener_butterworth` and 50 for
    `plain`."""
    alpha: Annotated[Number, Field(ge=1e-6, le=100)] | None = None
    """The Wiener term. Less is sharper and noisier. By default 0.05 for `wiener_butterworth`, and 0.01 for
    `wiener`."""
    tv: Annotated[Number, Field(ge=0, le=LARGEST_WEIGHT)] = 0.0
    """The weight of total variation, which smooths noise and keeps edges. Try 0.002. It goes by pixels, and loses a
    little flux."""
    seam: Annotated[Number, Field(ge=1e-5, le=0.1)] = seams.DEFAULT_SEAM
    """The most, as a share of the peak, by which blocks may [change the result](deconvolution.md#seams)."""
    halo: Annotated[Literal["auto", "exact"], AnyCase] = "auto"
    """With `auto`, the halo follows from `seam`. With `exact`, it is 2 x radius x iterations, and leaves no seam."""
    axes: AxisList = None
    """The axes to deconvolve, by name or position. By default the spatial ones."""
    method: Annotated[Method, AnyCase] = "auto"
    """The method of convolution. It changes the speed, not the answer."""

    @model_validator(mode="before")
    @classmethod
    def _no_boundary_or_holes(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and "nan" in data:
            raise JobError("holes are treated as unknown, and stay holes.", "Leave nan out.")
        if isinstance(data, Mapping) and {"mode", "cval"} & data.keys():
            raise JobError("what lies beyond the edges is treated as unknown.", "Leave mode and cval out.")
        return data

    @model_validator(mode="after")
    def _keys_suit_the_algorithm(self) -> Self:
        if self.alpha is not None and self.algorithm not in _ALPHAS:
            raise JobError(f"alpha is for {' and '.join(_ALPHAS)}.", "Choose one of them, or leave alpha out.")
        if self.algorithm == "wiener" and (self.iterations not in (None, 1) or self.tv):
            raise JobError("wiener doesn't iterate.", "Leave out iterations and tv, or choose another algorithm.")
        return self

    @property
    def iteration_count(self) -> int:
        """The count that is given, or else the algorithm's default."""
        return self.iterations if isinstance(self.iterations, int) else _ITERATIONS.get(self.algorithm, 1)

    @property
    def wiener_term(self) -> float:
        return self.alpha or _ALPHAS[self.algorithm]


def _counts(context: Context, spec: DeconvolveSettings) -> tuple[UnaryStep, Any]:
    """The step that subtracts the offset, and the offset's meaning."""
    counts = functools.partial(Counts, where=context.where(""), takes_holes=spec.algorithm != "wiener")
    if not is_list(spec.offset) and not isinstance(spec.offset, Mapping):
        return counts(spec.offset), spec.offset
    with context.at("offset"):
        axis, offsets = by_stored_channel(context, spec.offset, "offsets")
    step = per_channel(context, axis, {index: counts(offset) for index, offset in offsets.items()})
    return step, {str(index): offset for index, offset in sorted(offsets.items())}


def _algorithm(spec: DeconvolveSettings, blurs: Sequence[Stencil], projector: Callable[..., Projector]) -> Algorithm:
    adjoints = [blur.flipped() for blur in blurs]
    blur = projector(blurs, spreads=True)
    plain = plain_rule(blur, projector(adjoints))
    unmatched = None
    if spec.algorithm == "wiener_butterworth":
        # Its negative weights would carry one large ratio, or one long step, to the neighbours.
        back = projector([filters.wiener_butterworth(adjoint, spec.wiener_term) for adjoint in adjoints])
        unmatched = UpdateRule(back, longest_step=2, least_factor=0.1, largest_ratio=2)
    return Algorithm(blur, plain, spec.iteration_count, unmatched, spec.algorithm == "accelerated", spec.tv)


def _build(context: Context, spec: DeconvolveSettings) -> Built:
    ndim = len(context.axes)
    as_filter = FilterSettings(axes=spec.axes, method=spec.method)
    boundary = Boundary.everywhere("nearest", ndim)
    seam = 0.0 if spec.halo == "exact" or spec.algorithm == "wiener" else spec.seam

    def make_varying(sets: list[Weights], chosen: list[int], grid: SetGrid | None) -> Weighted:
        def projector(stencils: Sequence[Stencil], spreads: bool = False) -> Projector:
            linears = tuple(plain_linear(context, as_filter, stencil, boundary) for stencil in stencils)
            return Varying(linears, grid, spreads) if grid else linears[0]

        with context.at("psf"):
            blurs = [Stencil.convolution(psf.as_psf(weights), chosen, [0] * len(chosen)) for weights in sets]
            if spec.algorithm == "wiener":
                inverse = projector([filters.wiener(blur.flipped(), spec.wiener_term, spec.seam) for blur in blurs])
                return Weighted(inverse, {"halo_voxels": [inverse.reach(ndim)[axis] for axis in chosen]})
            algorithm = _algorithm(spec, blurs, projector)
        margin, halo = seams.margin(algorithm, ndim), seams.halo(algorithm, ndim, seam)
        if spec.iterations == "auto":
            number = sum(is_auto(node.step) for node in context.graph.nodes)
            return Weighted(AutoDeconvolution(algorithm, margin, halo, seam, number=number), {})
        return Weighted(Deconvolution(algorithm, margin, halo, seam), {"halo_voxels": [halo[axis] for axis in chosen]})

    def make(weights: Weights, chosen: list[int]) -> Weighted:
        return make_varying([weights], chosen, None)

    source = context.source()
    counts, offset = _counts(context, spec)
    listed = context.listed(as_filter)
    step, meaning = weighted_step(context.within("psf"), spec.psf, listed, make, make_varying, is_psf=True)
    context.notes.seam += seam
    if spec.algorithm != "wiener":
        context.notes.iterative_halos.add("bounded" if seam else "exact")
    iterations = spec.iterations or spec.iteration_count
    settings = {"algorithm": spec.algorithm, "iterations": iterations, "offset": offset, "tv": spec.tv}
    if spec.algorithm in _ALPHAS:
        settings["alpha"] = spec.wiener_term
    result = context.graph.add(step, context.graph.add(counts, source))
    return Built(result, settings | meaning | {"seam": seam, "method": spec.method})


DECONVOLVE = StepKind(DeconvolveSettings, _build, "Reverses a microscope's blur, given its PSF.")
