"""Overlap-save arithmetic that the FFT engines of every device share.

A patch of length `n` gives `n - taps + 1` outputs, the first ones of its circular correlation with the weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.stencil import Weights

Costs = NDArray[np.float64]

_LENGTHS = sorted(odd << k for odd in (1, 3, 5, 9) for k in range(1, 28))


def _lengths(extent: int, taps: int) -> list[int]:
    """Fast FFT lengths, from the shortest that holds the weights to the shortest that needs one patch."""
    usable = [n for n in _LENGTHS if n >= taps]
    return usable[: 1 + sum(n < extent + taps - 1 for n in usable)]


def cheapest_patch(
    extents: Shape, taps: Shape, axis_cost: Callable[[int], float], patch_cost: Callable[[Costs, Costs], Costs]
) -> tuple[Shape, float]:
    """The patch shape with the least cost for all of `extents`, and that cost.

    `patch_cost` prices one patch from its number of samples and the sum of `axis_cost` over its lengths.
    """
    lengths = [_lengths(e, k) for e, k in zip(extents, taps)]

    def outer(ufunc: np.ufunc, rows: Sequence[Sequence[float]]) -> Costs:
        return functools.reduce(ufunc.outer, [np.array(row, np.float64) for row in rows])

    counts = outer(np.multiply, [[ceil_div(e, n - k + 1) for n in row] for row, e, k in zip(lengths, extents, taps)])
    costs = counts * patch_cost(outer(np.multiply, lengths), outer(np.add, [[*map(axis_cost, r)] for r in lengths]))
    best = np.unravel_index(np.argmin(costs), costs.shape)
    return tuple(row[i] for row, i in zip(lengths, best)), float(costs[best])


def half_spectrum(weights: Weights, patch: Shape) -> NDArray[np.complex128]:
    """What multiplies a patch's real-input transform to correlate it, unscaled."""
    spectrum = np.fft.rfftn(weights, patch, range(len(patch)))
    return np.conj(spectrum, out=spectrum)
