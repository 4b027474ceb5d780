"""`convolve` and `correlate`: any weights, centred as in `scipy.ndimage`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from haloconv.settings.fields import Offsets
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.holes import filled, smoothing_within, with_holes_of
from haloconv.steps.kind import StepKind
from haloconv.steps.linear import averages, filter_meaning, linear_step, plain_linear
from haloconv.steps.plane_fill import filled_for_cancelling
from haloconv.steps.reference import Exact, Sampler, exact_result, exact_results
from haloconv.steps.settings import FilterSettings
from haloconv.steps.sphere_windows import mean_in_ring
from haloconv.steps.variance import check_independent, filtered_variance
from haloconv.steps.weights.fitting import Weighted, weighted_step
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.steps.combination import ComplexLinear
from haloconv_workers.steps.varying import SetGrid, Varying


class ConvolveSettings(FilterSettings):
    weights: WeightsSettings
    """The kernel: a path, a nested list, or keys such as `{disk: 5}`."""
    origin: Offsets = 0
    """Shifts the kernel by this many voxels, as in `scipy.ndimage`."""


def _build(context: Context, spec: ConvolveSettings, flip: bool) -> Built:
    if on_earth := mean_in_ring(context, spec, spec.weights, spec.origin):
        return on_earth
    source = context.source()
    make_stencil = Stencil.convolution if flip else Stencil.correlation

    fills_first = False

    def make(weights: Weights, chosen: list[int]) -> Weighted:
        nonlocal fills_first
        origin = context.origin(spec, chosen, weights.shape)
        boundary = context.boundary(spec, chosen)
        if weights.dtype.kind == "c" and spec.nan != "propagate":
            raise JobError(
                f"{spec.nan} needs a real kernel.", "Fill the holes in an earlier step.", context.where("nan")
            )
        if spec.weights.squared:
            # A complex weight multiplies a variance by the square of its size.
            stencil = make_stencil(np.abs(weights) if weights.dtype.kind == "c" else weights, chosen, origin)
            check_independent(context, spec, stencil, boundary)
            return Weighted(plain_linear(context, spec, stencil, boundary), {"origin": origin})
        if weights.dtype.kind != "c":
            stencil = make_stencil(weights, chosen, origin)
            fills_first = fills_first or (spec.nan != "propagate" and not averages(stencil))
            return Weighted(linear_step(context, spec, stencil, boundary), {"origin": origin})
        real = plain_linear(context, spec, make_stencil(weights.real, chosen, origin), boundary)
        imaginary = plain_linear(context, spec, make_stencil(weights.imag, chosen, origin), boundary)
        # SciPy conjugates the weights when it correlates.
        return Weighted(ComplexLinear(real, imaginary, 1j if flip else -1j), {"origin": origin})

    def make_varying(sets: list[Weights], chosen: list[int], grid: SetGrid) -> Weighted:
        nonlocal fills_first
        if spec.weights.squared:
            raise JobError(
                "kernels that vary are blended, and the square of a blend is not the blend of the squares, so the "
                "variance would be wrong between the positions.",
                "Use one kernel, or square the sets yourself if an upper bound will do.",
                context.where("weights.squared"),
            )
        fills_first = spec.nan != "propagate"
        boundary = context.boundary(spec, chosen)
        with context.at("cval"):
            if flip and boundary.cval:
                raise JobError("with kernels that vary, only 0 can lie beyond the edges.", "Use 0, or another mode.")
        with context.at("weights"):
            if any(weights.dtype.kind == "c" for weights in sets):
                raise JobError("kernels that vary must be real.", "Filter with their two parts in a bank.")
        origins = [context.origin(spec, chosen, weights.shape) for weights in sets]
        stencils = [make_stencil(weights, chosen, origin) for weights, origin in zip(sets, origins)]
        linears = tuple(plain_linear(context, spec, stencil, boundary) for stencil in stencils)
        return Weighted(Varying(linears, grid, spreads=flip), {"origin": origins[0]})

    listed = context.listed(spec)
    step, meaning = weighted_step(context.within("weights"), spec.weights, listed, make, make_varying, can_square=True)
    if spec.weights.squared:
        result = filtered_variance(context, spec, step, source, context.boundary(spec, meaning["axes"]))
    elif fills_first:
        smoothing = smoothing_within(step.reach(len(context.axes)))
        fill = filled if isinstance(step, Varying) else filled_for_cancelling
        whole = fill(context, spec, source, smoothing, context.boundary(spec, meaning["axes"]))
        (result,) = with_holes_of(context, spec, source, [context.graph.add(step, whole)])
    else:
        result = context.graph.add(step, source)
    return Built(result, meaning | filter_meaning(context, spec, meaning["axes"]))


@exact_results.register
def _complex_linear(step: ComplexLinear, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    real = exact_result(step.real, sources[0], volume, region)
    imaginary = exact_result(step.imaginary, sources[0], volume, region)
    return [Exact(real.values + step.unit * imaginary.values, real.size + imaginary.size)]


CONVOLVE = StepKind(ConvolveSettings, functools.partial(_build, flip=True), "Convolves with a kernel of your own.")
CORRELATE = StepKind(
    ConvolveSettings,
    functools.partial(_build, flip=False),
    "Correlates with a kernel of your own, which is a convolution without flipping the kernel.",
)
