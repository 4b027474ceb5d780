"""The loops that keep an FFT's rounding from its results. Compiled by numba and cached on disk."""

from __future__ import annotations

from typing import Any

import numpy as np

from haloconv_workers.engines.cpu.compiling import compiled

_LANES = 256


@compiled
def measure_cells(values: Any, rows: int) -> tuple[float, float, float]:
    """The `Levels` of the cells that run down the first `rows` rows of each sheet, in [sheet][row][column].

    The total isn't finite if a value isn't. Each lane keeps its own levels, so that the loop runs in vectors.
    """
    largest = np.zeros(_LANES, values.dtype)
    total = np.zeros(_LANES, values.dtype)
    faintest = np.full(_LANES, np.inf, values.dtype)
    for sheet in range(values.shape[0]):
        for start in range(0, rows, 4):
            # The last cell overlaps the one before it.
            last = min(start + 3, rows - 1)
            for left in range(0, values.shape[2], _LANES):
                a = values[sheet, max(last - 3, 0)][left : left + _LANES]
                b = values[sheet, max(last - 2, 0)][left : left + _LANES]
                c = values[sheet, max(last - 1, 0)][left : left + _LANES]
                d = values[sheet, last][left : left + _LANES]
                for i in range(a.size):
                    cell = abs(a[i]) + abs(b[i]) + abs(c[i]) + abs(d[i])
                    most = largest[i]
                    least = faintest[i]
                    total[i] += cell
                    largest[i] = cell if cell > most else most
                    faintest[i] = cell if (cell > 0) & (cell < least) else least
    return float(largest.max()), float(total.sum()), float(faintest.min())


@compiled
def flush(values: Any, noise: Any) -> None:
    """Set to zero the values of a flat array that are under `noise`, which has their dtype."""
    zero = values.dtype.type(0)
    for i in range(values.size):
        values[i] = zero if abs(values[i]) < noise else values[i]


@compiled
def sum_at(samples: Any, starts: Any, offsets: Any, weights: Any) -> Any:
    """`sum(weights[k] * samples[start + offsets[k]])` for each of the starts, in float64."""
    sums = np.zeros(starts.size)
    for k in range(weights.size):
        for i in range(starts.size):
            sums[i] += weights[k] * samples[starts[i] + offsets[k]]
    return sums
