"""Builds each kind of filter from its settings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from haloconv import limits
from haloconv.job import steps as specs
from haloconv.programs import placement
from haloconv.programs.context import Built, Context
from haloconv.programs.gaussian import gaussian_factor
from haloconv.programs.weighted import weighted_step
from haloconv.units import format_shape
from haloconv.weights import psf
from haloconv.weights.load import check_size
from haloconv_workers.boundary import Boundary
from haloconv_workers.region import Shape
from haloconv_workers.stencil import Stencil, Weights
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.combination import Combination
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.richardson_lucy import RichardsonLucy


def _plain(context: Context, spec: specs.Filter, stencil: Stencil) -> Linear:
    context.hold(stencil)
    method = spec.method
    with context.at("method"):
        if stencil.size > limits.WEIGHTS and method not in ("auto", "separable"):
            raise ValueError(
                f"{method} would need all {format_shape(stencil.shape)} weights at once, over the limit of "
                f"{limits.WEIGHTS:,}. Use method auto."
            )
    boundary = Boundary(spec.mode, spec.cval if spec.mode == "constant" else 0.0)
    return Linear(stencil, boundary, "separable" if stencil.size > limits.WEIGHTS else method)


def _linear(context: Context, spec: specs.Filter, stencil: Stencil) -> Step:
    step = _plain(context, spec, stencil)
    if spec.nan == "propagate":
        return step
    with context.at("nan"):
        if any((part < 0).any() for part in stencil.parts) or not stencil.total:
            raise ValueError(f"{spec.nan} needs weights that are not negative. Fill the holes in an earlier step.")
    return Gaps(step, spec.min_weight, spec.nan == "preserve")


def weighted(context: Context, spec: specs.Convolve, flip: bool) -> Built:
    def make(weights: Weights, chosen: list[int]) -> Built:
        origin = context.origin(spec, chosen, weights.shape)
        place: Callable[..., Stencil] = Stencil.convolution if flip else Stencil.correlation
        if weights.dtype.kind != "c":
            return Built(_linear(context, spec, place(weights, chosen, origin)), {"origin": origin})
        with context.at("nan"):
            if spec.nan != "propagate":
                raise ValueError(f"{spec.nan} needs real weights. Fill the holes in an earlier step.")
        terms = tuple(_plain(context, spec, place(part, chosen, origin)) for part in (weights.real, weights.imag))
        # SciPy conjugates the weights when it correlates.
        return Built(Combination(terms, (1, 1j if flip else -1j)), {"origin": origin})

    return weighted_step(context.within("weights"), spec.weights, context.listed(spec), make)


def _sizes(context: Context, spec: specs.Filter, key: str, none: float = 0) -> tuple[list[int], list[float]]:
    """The axes that a size applies to, and its pixels on each."""
    listed = context.listed(spec)
    with context.at(key):
        chosen = placement.axes_of_sizes(context.axes, getattr(spec, key), listed, none)
    return chosen, context.pixels(spec, key, chosen, none)


def _bell(
    context: Context, spec: specs.Smooth, key: str, chosen: list[int], sigma: list[float], order: Sequence[int]
) -> Step:
    with context.at(key):
        factors = [gaussian_factor(s, o, spec.truncate) for s, o in zip(sigma, order)]
        placement.check_rank(context.axes, chosen, [factor.size for factor in factors])
    return _linear(context, spec, Stencil.product(factors, chosen, [0] * len(chosen)))


def gaussian(context: Context, spec: specs.Gaussian) -> Built:
    chosen, sigma = _sizes(context, spec, "sigma")
    order = context.line_up(spec, "order", chosen)
    meaning = {"axes": chosen, "sigma": sigma, "order": order, "truncate": spec.truncate}
    return Built(_bell(context, spec, "sigma", chosen, sigma, order), meaning)


def uniform(context: Context, spec: specs.Uniform) -> Built:
    chosen, pixels = _sizes(context, spec, "size", none=1)
    size = [max(1, round(n)) for n in pixels]
    with context.at("size"):
        for n, given in zip(size, context.line_up(spec, "size", chosen, 1)):
            check_size((n,))
            if isinstance(given, float) and not given.is_integer():
                raise ValueError(f"{given:g} is not a whole number of pixels. Round it, or give it a unit.")
        placement.check_rank(context.axes, chosen, size)
    origin = context.origin(spec, chosen, size)
    stencil = Stencil.product([np.full(n, 1 / n) for n in size], chosen, origin)
    return Built(_linear(context, spec, stencil), {"axes": chosen, "size": size, "origin": origin})


def dog(context: Context, spec: specs.Dog) -> Built:
    sizes = {key: _sizes(context, spec, key) for key in ("low", "high")}
    terms = tuple(_bell(context, spec, key, chosen, sigma, [0] * len(chosen)) for key, (chosen, sigma) in sizes.items())
    meaning = {"axes": sizes["low"][0], "low": sizes["low"][1], "high_axes": sizes["high"][0], "high": sizes["high"][1]}
    return Built(Combination(terms, (1, -1)), {**meaning, "truncate": spec.truncate})


def derivatives(context: Context, spec: specs.Derivatives, order: int) -> Built:
    """The sum of the second derivatives, or the magnitude of the first ones. An axis with no sigma has no term."""
    chosen, sigma = _sizes(context, spec, "sigma")
    orders = [[order * (i == j) for j in range(len(chosen))] for i, s in enumerate(sigma) if s > 0]
    with context.at("sigma"):
        if not orders:
            raise ValueError("a derivative needs a sigma above 0. Give one.")
    terms = tuple(_bell(context, spec, "sigma", chosen, sigma, one) for one in orders)
    meaning = {"axes": chosen, "sigma": sigma, "truncate": spec.truncate}
    return Built(Combination(terms, (1,) * len(terms), magnitude=order == 1), meaning)


def _auto_halo(stencil: Stencil, iterations: int) -> Shape:
    """A false face's error spreads like a random walk, in steps of the PSF's own width."""
    halo, weights = [], stencil.dense
    for axis, (anchor, n) in enumerate(zip(stencil.anchor, stencil.shape)):
        profile = weights.sum(tuple(a for a in range(weights.ndim) if a != axis))
        width = math.sqrt(np.average((np.arange(n) - anchor) ** 2, weights=profile))
        halo.append(max(anchor, n - 1 - anchor, math.ceil(width * (4 + math.sqrt(iterations)))))
    return tuple(halo)


def richardson_lucy(context: Context, spec: specs.RichardsonLucy) -> Built:
    def make(weights: Weights, chosen: list[int]) -> Built:
        with context.at("psf"):
            if weights.dtype.kind == "c" or weights.min() < -1e-6 * weights.max() or weights.max() <= 0:
                raise ValueError(
                    "a PSF must be real, positive somewhere and nowhere negative. Clip it with background: 0."
                )
        with context.at("nan"):
            if spec.nan != "propagate":
                raise ValueError("holes can't be deconvolved. Fill them in an earlier step.")
        blur = _plain(
            context, spec, Stencil.convolution(psf.normalised(np.maximum(weights, 0)), chosen, [0] * len(chosen))
        )
        halo = RichardsonLucy(blur, spec.iterations, ()).exact_halo
        if spec.halo == "auto":
            halo = tuple(map(min, halo, _auto_halo(blur.stencil, spec.iterations)))
        meaning = {"iterations": spec.iterations, "halo": spec.halo, "halo_voxels": list(halo)}
        return Built(RichardsonLucy(blur, spec.iterations, halo), meaning)

    if spec.halo == "auto":
        context.warnings.append(
            f"{context.place('halo')}: auto is the one setting by which blocks can change a result. Seams are usually "
            "under 0.1% of the peak."
        )
    return weighted_step(context.within("psf"), spec.psf, context.listed(spec), make)
