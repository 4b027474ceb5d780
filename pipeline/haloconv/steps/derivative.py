"""What the steps that are made of a Gaussian's derivatives have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence

from haloconv.steps.gaussian_factor import is_narrow
from haloconv.steps.holes import may_make_holes
from haloconv.steps.plane_fill import filled_with_planes
from haloconv.steps.sampled_gaussian import FittedGaussian
from haloconv_workers.program import Value
from haloconv_workers.steps.combination import Combination


def without_single_axes(gaussian: FittedGaussian, is_gradient: bool = False) -> FittedGaussian:
    """The Gaussian without its axes of length 1, which have no derivative."""
    kept = gaussian.smoothed_axes()
    ignored = [axis for axis, sigma in zip(gaussian.axes, gaussian.sigma) if sigma and axis not in kept]
    # Along such an axis, a gradient's part is 0 anyway, unless a constant lies beyond the faces.
    if any(not is_gradient or gaussian.boundary.modes[axis] == "constant" for axis in ignored):
        gaussian.context.graph.corrects("0.3.0", "derivatives were also taken along axes of length 1")
    return gaussian._replace(sigma=[sigma * (axis in kept) for axis, sigma in zip(gaussian.axes, gaussian.sigma)])


def note_lost_holes(gaussian: FittedGaussian, source: Value) -> None:
    """Say that earlier releases gave a gradient a value at a lone hole, since the weight that met the hole was 0."""
    context = gaussian.context
    if gaussian.spec.nan == "propagate":
        needs_nan = not may_make_holes(context, source)
        context.graph.corrects("0.3.0", "a gradient had a value at a hole", needs_nan)


def _with_constant_replaced(gaussian: FittedGaussian, mode: str) -> FittedGaussian:
    modes = {axis: mode if given == "constant" else given for axis, given in enumerate(gaussian.boundary.modes)}
    return gaussian._replace(spec=gaussian.spec.model_copy(update={"mode": modes}))


def _flat_derivative(gaussian: FittedGaussian, source: Value, along: Sequence[int]) -> Value:
    context, boundary = gaussian.context, gaussian.boundary
    if gaussian.spec.nan == "propagate":
        return gaussian.correlate(source, along)
    # The narrowest derivatives reach one voxel, along their own axes only. One filling serves all of them.
    smoothed = {axis for axis, sigma in zip(gaussian.axes, gaussian.sigma) if sigma}
    reach = gaussian.stencil(along).reach(len(context.axes))
    reach = tuple(max(length, int(axis in smoothed)) for axis, length in enumerate(reach))
    whole = filled_with_planes(context, source, reach, boundary)
    if not math.isnan(boundary.cval):
        return gaussian.correlate(whole, along)
    # A plane continues beyond a face as twice the face's value, less the value that mirrors it.
    terms = [_with_constant_replaced(gaussian, mode).correlate(whole, along) for mode in ("nearest", "mirror")]
    return context.graph.add(Combination((2, -1)), *terms)


def derivative(gaussian: FittedGaussian, source: Value, along: Sequence[int]) -> Value:
    """The source under the Gaussian, with one derivative along each of these axes, which may repeat.

    Unless holes propagate, a plane keeps its slope right up to them. A `cval` of NaN is a hole beyond the faces.
    """
    if any(is_narrow(sigma) and axis in along for axis, sigma in zip(gaussian.axes, gaussian.sigma)):
        gaussian.context.graph.corrects("0.3.0", "derivatives were inexact for a sigma under one voxel")
    return gaussian.differentiated(source, along, _flat_derivative)
