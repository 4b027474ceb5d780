"""Applies weights with `squared: true`, which turn the variances of an image into those of the filtered image.

A sum of independent values has the variance `sum(w**2 * variance)`. That is a plain filter only if each value enters
the sum once and by one weight, so the cases in which it doesn't are refused.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from haloconv.axes.axis import label
from haloconv.inputs.conventions.beams import has_beam
from haloconv.steps.context import Context
from haloconv.steps.input_beams import header_of
from haloconv.steps.linear import averages
from haloconv.steps.resolution import inputs_of
from haloconv.steps.settings import FilterSettings
from haloconv.steps.sphere import mean_across_holes
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import Value
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.per_index import PerIndex

_LEAST_SHARE = 1e-12
"""A smaller `min_weight` asks no more of an FFT than this one, and its inverse square could overflow."""


def check_independent(context: Context, spec: FilterSettings, stencil: Stencil, boundary: Boundary) -> None:
    """Refuse settings under which the filter with these weights, not yet squared, reads a voxel more than once."""
    for axis, taps in zip(stencil.axes, stencil.shape):
        mode, name = boundary.modes[axis], label(context.axes, axis)
        if taps > 1 and mode not in ("constant", "wrap"):
            raise JobError(
                f"{mode} repeats voxels beyond the edges of axis {name}, so a squared kernel would give the wrong "
                "variance there.",
                "Give mode: constant to this step, and to the step whose variance it computes.",
                context.where("mode"),
            )
        if mode == "wrap" and taps > (context.axes[axis].length or taps):
            raise JobError(
                f"the kernel is longer than axis {name}, so wrap repeats voxels under it, and a squared kernel "
                "would give the wrong variance.",
                "Crop the kernel.",
                context.where("mode"),
            )
    if spec.nan != "propagate" and not averages(stencil):
        raise JobError(
            "under a kernel that cancels, a hole is filled from its neighbours, so a squared kernel would give the "
            "wrong variance near it.",
            "Leave nan out.",
            context.where("nan"),
        )


def _squared(stencil: Stencil) -> Stencil:
    return Stencil(stencil.axes, stencil.anchor, [part * part for part in stencil.parts])


def _normalised(stencil: Stencil) -> Stencil:
    first, *others = stencil.parts
    return Stencil(stencil.axes, stencil.anchor, [first / stencil.total, *others])


def _with_each(step: UnaryStep, change: Callable[[Linear], Linear]) -> UnaryStep:
    """The step with its filter changed, or with the filter of each channel."""
    if isinstance(step, PerIndex):
        changed = {member: _with_each(member, change) for member in set(step.steps)}
        return dataclasses.replace(step, steps=tuple(changed[member] for member in step.steps))
    assert isinstance(step, Linear)
    return change(step)


def _warn_of_beam(context: Context, source: Value) -> None:
    headers = (header_of(context, position) for position in inputs_of([source], context.graph.nodes))
    if any(header and has_beam(header) for header in headers):
        context.notes.warnings.append(
            f"{context.where('weights.squared')}: the image has a beam. If that correlates the noise of neighbouring "
            "pixels, as in an interferometer's image, then a squared kernel doesn't give the variance."
        )


def filtered_variance(
    context: Context, spec: FilterSettings, step: UnaryStep, source: Value, boundary: Boundary
) -> Value:
    """The variance of the result of `step`, which is a plain filter or one for each channel.

    Across holes, the filter divides its sum by the share of its weights that is valid. So the variance is divided by
    the square of that share, which is a share of the weights before they are squared.
    """
    _warn_of_beam(context, source)

    def filtered(treat: Callable[[Stencil], Stencil], least_divisor: float, value: Value, beyond: Boundary) -> Value:
        def change(linear: Linear) -> Linear:
            # The later division magnifies an FFT's rounding.
            return Linear(treat(linear.stencil), beyond, linear.method, magnification=1 / least_divisor)

        return context.graph.add(_with_each(step, change), value)

    least_share = 1.0 if spec.nan == "propagate" else max(spec.min_weight, _LEAST_SHARE)
    mean = functools.partial(filtered, _normalised, least_share)
    variance = functools.partial(filtered, _squared, least_share**2)
    return mean_across_holes(context, spec, source, boundary, mean, variance)
