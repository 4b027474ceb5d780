"""Turns a job's steps into the steps that workers run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from haloconv import limits
from haloconv.job import steps as specs
from haloconv.programs import placement
from haloconv.programs.context import Built, Context
from haloconv.programs.gaussian import gaussian_factor
from haloconv.programs.weighted import weighted_step
from haloconv.units import format_shape
from haloconv_workers.boundary import Boundary
from haloconv_workers.errors import JobError
from haloconv_workers.layout import DType
from haloconv_workers.program import Program, arithmetic_dtype
from haloconv_workers.stencil import Stencil, Weights
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.linear import Linear


def _linear(context: Context, spec: specs.Filter, stencil: Stencil) -> Step:
    method = spec.method
    if stencil.size > limits.WEIGHTS:
        if method not in ("auto", "separable"):
            raise JobError(
                f"{context.place('method')}: {method} would need all {format_shape(stencil.shape)} weights at once, "
                f"over the limit of {limits.WEIGHTS:,}. Use method auto."
            )
        method = "separable"
    return Linear(stencil, Boundary(spec.mode, spec.cval if spec.mode == "constant" else 0.0), method)


def _weighted(context: Context, spec: specs.Convolve, stencil: Callable[..., Stencil]) -> Built:
    def make(weights: Weights, chosen: list[int]) -> Built:
        origin = context.origin(spec, chosen, weights.shape)
        return Built(_linear(context, spec, stencil(weights, chosen, origin)), {"origin": origin})

    return weighted_step(context.within("weights"), spec.weights, context.listed(spec), make)


def _gaussian(context: Context, spec: specs.Gaussian) -> Built:
    listed = context.listed(spec)
    with context.at("sigma"):
        chosen = placement.axes_of_sizes(context.axes, spec.sigma, listed)
    sigma, order = context.pixels(spec, "sigma", chosen), context.line_up(spec, "order", chosen)
    with context.at("sigma"):
        factors = [gaussian_factor(s, o, spec.truncate) for s, o in zip(sigma, order)]
        placement.check_rank(context.axes, chosen, [factor.size for factor in factors])
    stencil = Stencil.product(factors, chosen, [0] * len(chosen))
    return Built(
        _linear(context, spec, stencil), {"axes": chosen, "sigma": sigma, "order": order, "truncate": spec.truncate}
    )


_BUILDERS: dict[str, Callable[[Context, Any], Built]] = {
    "convolve": lambda context, spec: _weighted(context, spec, Stencil.convolution),
    "correlate": lambda context, spec: _weighted(context, spec, Stencil.correlation),
    "gaussian": _gaussian,
}


def build_step(context: Context, step: specs.Step) -> Built:
    spec = step.settings
    built, meaning = _BUILDERS[step.name](context.within(step.name), spec)
    if isinstance(spec, specs.Filter):
        meaning |= {"mode": spec.mode, "cval": repr(spec.cval), "method": spec.method, "nan": spec.nan}
    return Built(built, {step.name: meaning})


def build_steps(context: Context, steps: Sequence[specs.Step]) -> list[Built]:
    """Raises one JobError for all the steps that are wrong."""
    built, faults = [], []
    for index, step in enumerate(steps):
        try:
            built.append(build_step(context.within(f"steps[{index}]"), step))
        except JobError as error:
            faults.append(str(error))
    if faults:
        raise JobError("\n".join(faults))
    return built


def make_program(built: Sequence[Built], source: DType, output: str | None, fill: float = 0.0) -> Program:
    asked = None if output is None else np.dtype(output)
    arithmetic = arithmetic_dtype(source, asked)
    return Program(tuple(one.step for one in built), arithmetic, arithmetic if asked is None else asked, fill)


def check_numeric(dtype: DType, volume: str) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise JobError(
            f"{volume} holds {dtype}, which can't be filtered. Give booleans, integers or floats of up to 64 bits."
        )
