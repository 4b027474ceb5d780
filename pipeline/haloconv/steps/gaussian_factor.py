"""The weights of a Gaussian, or of one of its derivatives, along one axis."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import hermite_e

from haloconv.base import limits
from haloconv_workers.core.stencil import Weights


def gaussian_factor(sigma: float, order: int, truncate: float, radius: float | None = None) -> Weights:
    """1-D correlation weights. A sigma of zero leaves the axis alone."""
    if sigma <= 1e-15:
        return np.ones(1)
    reach = truncate * sigma if radius is None else radius
    if 2 * reach + 1 > limits.WEIGHTS_LENGTH:
        raise ValueError(
            f"a sigma of {sigma:g} pixels makes {2 * reach:.3g} weights along an axis, over the limit of "
            f"{limits.WEIGHTS_LENGTH:,}. Check its unit, or filter a coarser level."
        )
    if sigma > limits.AXIS_LENGTH:
        raise ValueError(f"a sigma of {sigma:g} pixels is longer than any axis can be. Check its unit.")
    if order > limits.DERIVATIVE_ORDER:
        raise ValueError(f"the order is over the limit of {limits.DERIVATIVE_ORDER}. Use a lower one.")
    half = int(reach + 0.5)
    x = np.arange(-half, half + 1) / sigma
    bell = np.exp(-0.5 * x * x)
    weights: Weights = bell / bell.sum() * hermite_e.hermeval(x, [0] * order + [1]) / sigma**order
    return weights
