"""Sampled Gaussians and their derivatives, as `scipy.ndimage` defines them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import hermite_e

from haloconv.base import limits, placement
from haloconv.steps.context import Context
from haloconv.steps.linear import linear_step, sizes_in_pixels
from haloconv.steps.settings import SmoothSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.program import Value


def gaussian_factor(sigma: float, order: int, truncate: float) -> Weights:
    """1-D correlation weights. A sigma of zero leaves the axis alone."""
    if sigma <= 1e-15:
        return np.ones(1)
    if 2 * truncate * sigma + 1 > limits.WEIGHTS_LENGTH:
        raise ValueError(
            f"a sigma of {sigma:g} pixels makes {2 * truncate * sigma:.3g} weights along an axis, over the limit of "
            f"{limits.WEIGHTS_LENGTH:,}. Check its unit, or filter a coarser level."
        )
    if order > limits.DERIVATIVE_ORDER:
        raise ValueError(f"order {order} is over the limit of {limits.DERIVATIVE_ORDER}. Use a lower one.")
    radius = int(truncate * sigma + 0.5)
    x = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * x * x)
    weights: Weights = bell / bell.sum() * hermite_e.hermeval(x, [0] * order + [1]) / sigma**order
    return weights


class FittedGaussian(NamedTuple):
    """A Gaussian that is fitted to a volume's axes. It filters with any of its derivatives."""

    context: Context
    spec: SmoothSettings
    key: str
    """The key of `spec` that gives its width."""
    axes: list[int]
    sigma: list[float]
    """In pixels."""

    @classmethod
    def of(cls, context: Context, spec: SmoothSettings, key: str) -> FittedGaussian:
        return cls(context, spec, key, *sizes_in_pixels(context, spec, key))

    def apply(self, source: Value, boundary: Boundary, order: Sequence[int] | None = None) -> Value:
        context = self.context
        with context.at(self.key):
            orders = order or [0] * len(self.axes)
            factors = [gaussian_factor(sigma, n, self.spec.truncate) for sigma, n in zip(self.sigma, orders)]
            placement.check_rank(context.axes, self.axes, [factor.size for factor in factors])
        stencil = Stencil.product(factors, self.axes, [0] * len(self.axes))
        return context.graph.add(linear_step(context, self.spec, stencil, boundary), source)[0]
