"""The weights of a Gaussian, or of one of its derivatives, along one axis."""

from __future__ import annotations

import math

import numpy as np
from numpy.polynomial import hermite_e

from haloconv.base import limits
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Weights

_RESOLVED_SIGMA = 1 - 1e-9
"""The least sigma, in pixels, at which samples describe a Gaussian's derivatives. It allows for rounded units."""
_FARTHEST_SIGMAS = 4
"""The voxels that a narrow derivative can't do without lie within this many sigmas, so that their weights count."""
_TOKEN_WEIGHT = 1e-20
"""An odd derivative's middle weight, as a share of the largest. Unlike 0, it makes the result at a hole a hole."""


def is_narrow(sigma: float) -> bool:
    """Tell if a sigma in pixels is above 0, but too small for a sampled Gaussian's derivatives to be right."""
    return 0 < sigma < _RESOLVED_SIGMA


def least_reach(order: int) -> int:
    """How many voxels a derivative of this order needs on each side."""
    return (order + 1) // 2


def _narrow_derivative(sigma: float, order: int, reach: int) -> Weights:
    """The derivative of the polynomial of that order which fits best under the Gaussian.

    The weights are exact on polynomials of up to that order. As sigma shrinks, they become central differences.
    """
    reach = max(reach, least_reach(order))
    offsets = np.arange(-reach, reach + 1.0)
    x = offsets / max(sigma, least_reach(order) / _FARTHEST_SIGMAS)
    root_of_bell = np.exp(-0.25 * x * x)
    orthogonal, _ = np.linalg.qr(root_of_bell[:, None] * np.vander(x, order + 1, increasing=True))
    weights: Weights = root_of_bell * orthogonal[:, order]
    weights += (-1) ** order * weights[::-1].copy()
    weights *= math.factorial(order) / float(weights @ offsets**order)
    return weights


def _sampled(sigma: float, order: int, reach: int) -> Weights:
    """The weights of `scipy.ndimage`."""
    x = np.arange(-reach, reach + 1) / sigma
    bell = np.exp(-0.5 * x * x)
    weights: Weights = bell / bell.sum() * hermite_e.hermeval(x, [0] * order + [1]) / sigma**order
    return weights


def gaussian_factor(
    sigma: float, order: int, truncate: float, radius: float | None = None, zero_sum: bool = False
) -> Weights:
    """1-D correlation weights. A sigma of zero leaves the axis alone.

    From a sigma of one pixel up they are SciPy's, whose even derivatives pass up to a thousandth of a constant.
    `zero_sum` takes that out.
    """
    if sigma <= 1e-15:
        return np.ones(1)
    reach = truncate * sigma if radius is None else radius
    if 2 * reach + 1 > limits.WEIGHTS_LENGTH:
        raise JobError(
            f"a sigma of {sigma:g} pixels makes a kernel {2 * reach:.3g} voxels long, over the limit of "
            f"{limits.WEIGHTS_LENGTH:,}.",
            "Check its unit, or filter a coarser level.",
        )
    if sigma > limits.AXIS_LENGTH:
        raise JobError(f"a sigma of {sigma:g} pixels is longer than any axis can be.", "Check its unit.")
    if order > limits.DERIVATIVE_ORDER:
        raise JobError(f"the order is over the limit of {limits.DERIVATIVE_ORDER}.", "Use a lower one.")
    half = int(reach + 0.5)
    if not order:
        return _sampled(sigma, 0, half)
    weights = _narrow_derivative(sigma, order, half) if is_narrow(sigma) else _sampled(sigma, order, half)
    if order % 2:
        weights[weights.size // 2] = _TOKEN_WEIGHT * np.abs(weights).max()
    elif zero_sum and not is_narrow(sigma):
        weights -= weights.sum() * _sampled(sigma, 0, half)
    return weights
