"""Sampled Gaussians and their derivatives, as `scipy.ndimage` defines them."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import hermite_e

from haloconv import limits
from haloconv_workers.stencil import Weights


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
