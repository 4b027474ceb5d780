"""A deconvolution in float64, from the formulas."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from haloconv.steps.reference import Exact, Sampler, correlated_within, exact_result, exact_results, padded
from haloconv.steps.weights.varying import shares_of
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.deconvolution.algorithm import (
    FLAT_START,
    LEAST_EXTRAPOLATION,
    LEAST_START,
    Algorithm,
    Projector,
    UpdateRule,
    sets_of,
)
from haloconv_workers.steps.deconvolution.counts import Counts
from haloconv_workers.steps.deconvolution.holes import nearby_mean
from haloconv_workers.steps.deconvolution.step import Deconvolution
from haloconv_workers.steps.deconvolution.total_variation import SMOOTHING
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.richardson_lucy import RichardsonLucy

_WIDER = 1.5
"""How many times as wide as the step's halo the reference's is."""
_ALLOWANCE = 3e-5
"""What `verify` allows, as a share of a value's size."""


def _filtered(linear: Linear, values: Array, edges: str | Boundary) -> Array:
    if isinstance(edges, Boundary):
        return _applied(dataclasses.replace(linear, boundary=edges), values)
    taps = linear.stencil.spread(linear.stencil.shape, values.ndim, 1)
    anchor = linear.stencil.spread(linear.stencil.anchor, values.ndim, 0)
    extended = np.pad(values, [(a, n - 1 - a) for a, n in zip(anchor, taps)], edges)  # type: ignore[call-overload]
    return correlated_within(extended, linear.stencil.dense.reshape(taps))


def _projected(projector: Projector, values: Array, region: Region, edges: str | Boundary) -> Array:
    """Apply a projector to `values`, which hold `region`.

    `edges` says how the values continue: it is a boundary, or a mode of `numpy.pad`.
    """
    if isinstance(projector, Linear):
        return _filtered(projector, values, edges)
    total = np.zeros(values.shape)
    for linear, share in zip(projector.sets, shares_of(projector.grid, [np.arange(*span) for span in region.spans])):
        if share.any() and projector.spreads:
            total += _filtered(linear, share * values, edges)
        elif share.any():
            total += share * _filtered(linear, values, edges)
    return total


def _applied(step: Linear | Gaps, values: Array) -> Array:
    """A filter's result on an array that is a whole volume."""

    def field(part: Region) -> Exact:
        return Exact(values[part.slices()], values[part.slices()])

    return exact_result(step, field, values.shape, Region.whole(values.shape)).values


def _filled(mean: Gaps, values: Array) -> tuple[Array, Array]:
    """Fill each hole with the nearby mean, or else with 0. Also returns an array that is 1 where 0 was used."""
    if np.isnan(values).any():
        values = np.where(np.isnan(values), _applied(mean, values), values)
    return np.where(np.isnan(values), 0, values), np.isnan(values) * 1.0


def _step_lengths(algorithm: Algorithm, rule: UpdateRule, is_observed: Array) -> Array:
    """The length of the update at each position, which is longer where less of its light is observed.

    The faces of each axis are taken alone.
    """
    lengths = np.ones([1] * is_observed.ndim)
    if algorithm.boundary is not None:
        return lengths
    for axis, reach in enumerate(algorithm.blur.reach(is_observed.ndim)):
        others = tuple(other for other in range(is_observed.ndim) if other != axis)
        line = is_observed.any(others, keepdims=True) * 1.0
        if reach:
            shares = [_seen(linear, line, others) for linear in sets_of(algorithm.plain.back)]
            lengths = np.maximum(lengths, 1 / np.maximum(np.max(shares, axis=0), 1 / rule.longest_step))
    return lengths


def _seen(adjoint: Linear, line: Array, others: Shape) -> Array:
    stencil = adjoint.stencil
    planes = stencil.dense.reshape(stencil.spread(stencil.shape, line.ndim, 1)).sum(others, keepdims=True)
    anchor = stencil.spread(stencil.anchor, line.ndim, 0)
    widths = [(0, 0) if axis in others else (a, n - 1 - a) for axis, (a, n) in enumerate(zip(anchor, planes.shape))]
    return correlated_within(np.pad(line, widths), planes)


def _tv_divisor(x: Array, axes: Sequence[int], weight: float) -> Array:
    steps = [np.roll(x, -1, axis) - x for axis in axes]
    length = np.sqrt(sum(step**2 for step in steps) + (SMOOTHING * weight * x) ** 2 + 1e-300)
    divergence = np.zeros(x.shape)
    for step, axis in zip(steps, axes):
        divergence += step / length - np.roll(step / length, 1, axis)
    divisor = np.ones(x.shape)
    inner = tuple(slice(1, -1) if axis in axes else slice(None) for axis in range(x.ndim))
    divisor[inner] = 1 - weight * divergence[inner]
    return divisor


def _from_flat_start(algorithm: Algorithm, boundary: Boundary, observed: Array, region: Region) -> Array:
    """The textbook's first iteration. It is the plain back projection in every mode but the constant one."""
    blurred = _projected(algorithm.blur, np.full(observed.shape, FLAT_START), region, boundary)
    ratios = observed / np.maximum(blurred, 1e-300)
    return FLAT_START * _projected(algorithm.plain.back, ratios, region, boundary.with_cval(float(boundary.cval != 0)))


@functools.lru_cache(maxsize=2)
def _deconvolved(step: Deconvolution, source: Sampler, volume: Shape, held: Region) -> Array:
    algorithm = step.algorithm
    widths = [(m * (start == 0), m * (stop == n)) for m, (start, stop), n in zip(step.margin, held.spans, volume)]
    region = Region.of([(start - a, stop + b) for (start, stop), (a, b) in zip(held.spans, widths)])
    values = padded(source, held, volume, Boundary.everywhere("wrap", len(volume))).values
    observed = np.pad(np.maximum(values, 0), widths, "edge")
    is_observed = np.pad(np.ones(held.shape, bool), widths)
    axes = [axis for axis, width in enumerate(step.margin) if width]

    boundary = algorithm.boundary
    estimate_edges = boundary or "edge"
    start_edges = boundary.with_cval(0.0) if boundary else "edge"
    hole_edges = boundary.with_cval(0.0) if boundary else "constant"
    residual_edges = boundary.with_cval(0.0 if boundary.cval else -1.0) if boundary else "constant"

    holes = np.isnan(observed) & is_observed
    mean = nearby_mean(algorithm.blur.reach(len(volume)), boundary or Boundary.everywhere("nearest", len(volume)))
    observed, unfilled = _filled(mean, observed)
    lost = _projected(algorithm.plain.back, holes * 1.0, region, hole_edges) if holes.any() else 0

    def start(rule: UpdateRule) -> Array:
        stand_in = observed * _projected(rule.back, unfilled, region, start_edges) if unfilled.any() else 0
        if boundary:
            return _from_flat_start(algorithm, boundary, observed, region) + stand_in
        return _projected(rule.back, observed, region, start_edges) + stand_in

    estimate = np.maximum(start(algorithm.plain), 0)
    if algorithm.rule(1) is not algorithm.plain:
        estimate = np.maximum(LEAST_START * estimate, start(algorithm.rule(1)))
    previous = estimate
    for iteration in range(2, algorithm.iterations + 1):
        rule = algorithm.rule(iteration)
        blurred = np.maximum(
            _projected(algorithm.blur, estimate, region, estimate_edges), observed / rule.largest_ratio
        )
        residuals = np.where(is_observed & ~holes, observed / np.maximum(blurred, 1e-300) - 1, 0)
        seen = np.maximum(1 / _step_lengths(algorithm, rule, is_observed) - lost, 1 / rule.longest_step)
        change = _projected(rule.back, residuals, region, residual_edges) / seen
        result = estimate * np.maximum(1 + change, rule.least_factor)
        if algorithm.tv:
            result /= _tv_divisor(estimate, axes, algorithm.tv)
        extrapolated = result + algorithm.momentum(iteration) * (result - previous)
        estimate = np.maximum(extrapolated, LEAST_EXTRAPOLATION * result)
        previous = result
    return np.where(holes, np.nan, previous)[held.slices(region)]


def _values_and_peak(step: Deconvolution, source: Sampler, volume: Shape, region: Region) -> tuple[Array, float]:
    """Deconvolve the region with a wider halo than its block had. The peak is that of the region with this halo."""
    exact = step.algorithm.exact_halo(len(volume))
    halo = [min(round(_WIDER * own), most) for own, most in zip(step.halo, exact)]
    spans = []
    for (start, stop), length, wraps in zip(region.grown(halo).spans, volume, step.wraps(len(volume))):
        span = (start, stop) if wraps else (max(0, start), min(length, stop))
        spans.append((0, length) if span[1] - span[0] >= length else span)
    held = Region.of(spans)
    estimate = _deconvolved(step, source, volume, held)
    return estimate[region.slices(held)], float(np.max(estimate, initial=0, where=np.isfinite(estimate)))


@exact_results.register
def _deconvolution(step: Deconvolution, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    values, peak = _values_and_peak(step, sources[0], volume, region)
    rounding = step.algorithm.iterations * (np.nan_to_num(values) + peak / 30)
    return [Exact(values, rounding + step.seam * peak / _ALLOWANCE)]


@exact_results.register
def _richardson_lucy(
    step: RichardsonLucy, sources: Sequence[Sampler], volume: Shape, region: Region
) -> Sequence[Exact]:
    deconvolution = step.deconvolution
    values, peak = _values_and_peak(deconvolution, sources[0], volume, region)
    rounding = deconvolution.algorithm.iterations * values
    return [Exact(values, rounding + deconvolution.seam * peak / _ALLOWANCE)]


@exact_results.register
def _counts(step: Counts, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    values, size = sources[0](region)
    return [Exact(np.maximum(values - step.offset, 0), size + abs(step.offset))]
