"""The iterations on one block, all on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.formula import Formula, Operand, Term, call, fold_terms, record_formula
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.problem import Finish
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Call
from haloconv_workers.steps.deconvolution.algorithm import (
    FLAT_START,
    LEAST_EXTRAPOLATION,
    LEAST_START,
    Algorithm,
    Projector,
    UpdateRule,
)
from haloconv_workers.steps.deconvolution.frame import BlockFrame
from haloconv_workers.steps.deconvolution.holes import bind_fill
from haloconv_workers.steps.deconvolution.total_variation import bind_total_variation
from haloconv_workers.steps.finishing import bind_finished


def _baseline(algorithm: Algorithm, has_holes: bool) -> float:
    """What is subtracted from each ratio before the back projection: 1 if some positions are not observed, else 0."""
    return 1.0 if algorithm.boundary is None or has_holes else 0.0


def _residual_formula(algorithm: Algorithm, rule: UpdateRule, tiny: float, has_holes: bool) -> Formula:
    def residual(blurred: Term, observed: Term) -> list[Term]:
        value = observed / call("max", blurred, observed * (1 / rule.largest_ratio) + tiny)
        if baseline := _baseline(algorithm, has_holes):
            value = value - baseline
        return [call("where", call("isnan", observed), 0.0, value) if has_holes else value]

    return record_formula(2, residual)


def _update_formula(algorithm: Algorithm, rule: UpdateRule, axes: int, has_holes: bool) -> Formula:
    """Its sources are the back projection, the estimate, a step for each axis, and then those of the options.

    Total variation adds its divisor. Holes add the share of each position's light that falls on them. Momentum adds the
    previous result and its share, and keeps the new result too.
    """

    def update(projected: Term, estimate: Term, *others: Term) -> list[Term]:
        step: Operand = fold_terms("max", others[:axes]) if axes else 1.0
        if has_holes:
            lost = others[axes + bool(algorithm.tv)]
            seen = -lost + (call("divide", 1.0, step) if axes else 1.0)
            step = call("divide", 1.0, call("max", seen, 1 / rule.longest_step))
        baseline = _baseline(algorithm, has_holes)
        factor = projected * step + baseline if baseline else projected
        result = estimate * call("max", factor, rule.least_factor)
        if algorithm.tv:
            result = result / others[axes]
        if not algorithm.has_momentum:
            return [result]
        previous, share = others[-2:]
        return [call("max", result + (result - previous) * share, result * LEAST_EXTRAPOLATION), result]

    return record_formula(2 + axes + bool(algorithm.tv) + has_holes + (2 if algorithm.has_momentum else 0), update)


def _bind_projector(runtime: Runtime, frame: BlockFrame, projector: Projector, boundary: Boundary) -> Operation:
    return frame.placed(projector, boundary).bind_unary(runtime, frame.shape, frame.estimate, frame.estimate)


def _bind_flat_start(runtime: Runtime, algorithm: Algorithm, frame: BlockFrame) -> Operation:
    """The first iteration in the constant mode, where a flat estimate doesn't stay flat when it is blurred."""
    xp = runtime.xp
    ndim = len(frame.shape)
    blur = _bind_projector(runtime, frame, algorithm.blur, algorithm.estimate_boundary(ndim))
    # Beside a face, a one-sided PSF may blur the estimate to zero. The ratio there is then infinite.
    back = _bind_projector(
        runtime, frame._replace(is_finite=False), algorithm.plain.back, algorithm.back_boundary(ndim, 0.0)
    )
    tiny = float(np.finfo(frame.dtype).tiny)

    def run(observed: Array, estimate: Array) -> None:
        ratios = runtime.empty(frame.shape, frame.dtype)
        estimate[...] = FLAT_START
        blur(estimate, ratios)
        xp.maximum(ratios, tiny, out=ratios)
        xp.divide(observed, ratios, out=ratios)
        back(ratios, estimate)
        estimate *= FLAT_START

    return run


def _bind_start(runtime: Runtime, algorithm: Algorithm, frame: BlockFrame, has_holes: bool) -> Callable[[Array], Array]:
    """The result makes the first estimate from what is observed."""
    whole = frame.estimate
    # In the constant mode, nothing beyond a face is a hole.
    boundary = algorithm.estimate_boundary(len(frame.shape)).with_cval(0.0)
    rules = dict.fromkeys([algorithm.plain, algorithm.rule(1)])
    projections = [_bind_projector(runtime, frame, rule.back, boundary) for rule in rules]
    first_iterations = [_bind_flat_start(runtime, algorithm, frame)] if algorithm.has_constant else projections
    formula = record_formula(2, lambda plain, own: [call("max", call("max", plain * LEAST_START, own), 0.0)])
    combine = runtime.pointwise(formula, [whole.layout] * 2, [whole.layout], frame.dtype)
    fill = bind_fill(runtime, frame.fill_mean(algorithm), whole) if has_holes else None

    def run(observed: Array) -> Array:
        padded = runtime.empty(frame.shape, frame.dtype)
        padded[frame.observed.slices()] = observed
        for axis, (start, stop) in enumerate(frame.observed.spans):
            planes = padded.swapaxes(0, axis)
            planes[:start] = planes[start : start + 1]
            planes[stop:] = planes[stop - 1 : stop]
        unfilled = fill(padded) if fill else None
        projected = []
        for iterate, project in zip(first_iterations, projections, strict=True):
            projected.append(runtime.empty(frame.shape, frame.dtype))
            iterate(padded, projected[-1])
            if unfilled is not None:
                # Each position's own value stands in for the holes that nothing filled.
                stand_in = runtime.empty(frame.shape, frame.dtype)
                project(unfilled, stand_in)
                stand_in *= padded
                projected[-1] += stand_in
                del stand_in
        combine(projected[0], projected[-1], projected[0])
        return projected[0]

    return run


def _bind_lost_light(runtime: Runtime, algorithm: Algorithm, frame: BlockFrame) -> Callable[[Array], Array]:
    """A function of what is observed. It gives the share of each position's light that falls on holes."""
    boundary = algorithm.back_boundary(len(frame.shape), 0.0).with_cval(0.0)
    whole = frame.estimate
    project = frame.placed_back(algorithm.plain.back, boundary).bind_unary(runtime, frame.shape, whole, whole)

    def run(observed: Array) -> Array:
        holes = runtime.xp.zeros(frame.shape, frame.dtype)
        holes[frame.observed.slices()] = runtime.xp.isnan(observed)
        lost = runtime.empty(frame.shape, frame.dtype)
        project(holes, lost)
        return lost

    return run


class _BoundRule(NamedTuple):
    find_residuals: Call
    update: Call


def _bind_rule(
    runtime: Runtime,
    algorithm: Algorithm,
    rule: UpdateRule,
    frame: BlockFrame,
    observed: Layout,
    steps: Sequence[Layout],
    has_holes: bool,
) -> _BoundRule:
    whole = frame.estimate
    scalar = whole.layout._replace(strides=(0,) * len(frame.shape))
    operands = [whole.layout, *steps]
    results = [whole.layout]
    if algorithm.tv:
        operands.append(whole.layout)
    if has_holes:
        operands.append(whole.layout)
    if algorithm.has_momentum:
        operands += [whole.layout, scalar]
        results.append(whole.layout)
    ndim = len(frame.shape)
    blur = frame.placed(algorithm.blur, algorithm.estimate_boundary(ndim))
    back = frame.placed_back(rule.back, algorithm.back_boundary(ndim, _baseline(algorithm, has_holes)))
    tiny = float(np.finfo(frame.dtype).tiny)
    residual_formula = _residual_formula(algorithm, rule, tiny, has_holes)
    residual = Finish(residual_formula, (observed,), (whole.part(frame.observed).layout,))
    update = Finish(_update_formula(algorithm, rule, len(steps), has_holes), tuple(operands), tuple(results))
    return _BoundRule(
        bind_finished(runtime, blur, whole, frame.observed, residual),
        bind_finished(runtime, back, whole, whole.region, update),
    )


def bind_each_iteration(
    runtime: Runtime, algorithm: Algorithm, frame: BlockFrame, observed: Layout, has_holes: bool
) -> Callable[[Array], Iterator[Array]]:
    """A function that takes what is observed, and yields each iteration's result with its margin.

    The next iteration may overwrite that result.
    """
    xp = runtime.xp
    axes = [axis for axis, reach in enumerate(algorithm.blur.reach(len(frame.shape))) if reach]
    later = range(2, algorithm.iterations + 1)
    # With a boundary, no light is lost at the faces, and so the steps there are no longer.
    open_axes = axes if algorithm.boundary is None else []
    profiles = {
        rule: [frame.steps(algorithm.blur, axis, rule.longest_step) for axis in open_axes]
        for rule in set(map(algorithm.rule, later))
    }
    bound = {
        rule: _bind_rule(
            runtime, algorithm, rule, frame, observed, [step.layout(frame.shape) for step in steps], has_holes
        )
        for rule, steps in profiles.items()
    }
    start = _bind_start(runtime, algorithm, frame, has_holes)
    find_lost_light = _bind_lost_light(runtime, algorithm, frame) if has_holes else None
    find_divisor = bind_total_variation(runtime, frame.estimate.layout, axes, algorithm.tv) if algorithm.tv else None
    momenta = np.array([algorithm.momentum(number) for number in later], frame.dtype)

    def run(values: Array) -> Iterator[Array]:
        estimate = start(values)
        yield estimate
        lost = [find_lost_light(values)] if find_lost_light else []
        # They stay zero in the margin.
        residuals = xp.zeros(frame.shape, frame.dtype)
        divisor = xp.ones(frame.shape, frame.dtype) if find_divisor else None
        previous = estimate.copy() if algorithm.has_momentum else None
        steps = {rule: [step.broadcast(runtime, frame.shape) for step in own] for rule, own in profiles.items()}
        shares = runtime.upload(momenta) if momenta.size else momenta
        for index, rule in enumerate(map(algorithm.rule, later)):
            operands = [estimate, *steps[rule]]
            results = [estimate]
            if find_divisor:
                find_divisor(estimate, divisor)
                operands.append(divisor)
            operands += lost
            if previous is not None:
                operands += [previous, xp.broadcast_to(shares[index : index + 1], frame.shape)]
                results.append(previous)
            bound[rule].find_residuals(estimate, values, residuals[frame.observed.slices()])
            bound[rule].update(residuals, *operands, *results)
            yield results[-1]

    return run


def bind_iterations(
    runtime: Runtime, algorithm: Algorithm, frame: BlockFrame, observed: Layout, has_holes: bool
) -> Callable[[Array], Array]:
    """A function that takes what is observed, and returns the last iteration's result with its margin."""
    each_iteration = bind_each_iteration(runtime, algorithm, frame, observed, has_holes)

    def run(values: Array) -> Array:
        *_, last = each_iteration(values)
        return last

    return run
