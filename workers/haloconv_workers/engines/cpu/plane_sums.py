"""Sums of planes of spectra, each weighted point by point. Compiled by numba and cached on disk."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from haloconv_workers.engines.cpu.compiling import compiled
from haloconv_workers.engines.cpu.vectors import Vectors

STRIP = 128
"""Floats taken from every plane at a time: a run long enough for memory to stream."""
_LANES = 8
_DEPTH = 4
"""Floats and planes summed at once. In float32, more would spill from AVX2's registers."""


def arrange(spectra: Any) -> Any:
    """Complex [tap][point], in whole strips, as `sum_planes` wants them: [vector][tap][part][lane].

    The parts multiply a pair (a, b) for the weight (c, d): first by (c, c), then by (d, -d). The second product is
    swapped and added.
    """
    parts = np.stack([np.stack([spectra.real] * 2, -1), np.stack([spectra.imag, -spectra.imag], -1)], 1)
    return np.ascontiguousarray(parts.reshape(len(spectra), 2, -1, _LANES).transpose(2, 0, 1, 3))


@intrinsic  # type: ignore[untyped-decorator]
def _sums(typing: Any, column: Any, at: Any, weights: Any) -> tuple[Any, Any]:
    """Replace `_DEPTH` consecutive vectors, from float `at` on, by their weighted sums with those that follow."""
    signature = numba.void(column, at, weights)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        x, w = (context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 2))
        vectors = Vectors(context, builder, column.dtype, _LANES)
        number = values[1].type
        starts = [builder.add(values[1], number(z * _LANES)) for z in range(_DEPTH)]
        totals = [(vectors.total(), vectors.total()) for _ in starts]
        with cgutils.for_range(builder, builder.extract_value(w.shape, 0)) as loop:
            tap, ahead = (builder.mul(loop.index, number(step)) for step in (2 * _LANES, _LANES))
            parts = [vectors.load(w, builder.add(tap, number(part * _LANES))) for part in range(2)]
            for start, pair in zip(starts, totals):
                row = vectors.load(x, builder.add(start, ahead))
                for total, part in zip(pair, parts):
                    vectors.accumulate(total, row, part)
        for start, (straight, crossed) in zip(starts, totals):
            swapped = vectors.shuffled(builder.load(crossed), [lane ^ 1 for lane in range(_LANES)])
            vectors.store(builder.fadd(builder.load(straight), swapped), x, start)

    return signature, generate


@compiled
def sum_planes(planes: Any, weights: Any) -> None:
    """`planes[z] = sum(weights[k] * planes[z + k])`, wherever all of those exist. A plane is complex pairs."""
    count = len(planes) - weights.shape[1] + 1
    vectors = STRIP // _LANES
    columns = np.zeros((vectors, len(planes) + _DEPTH, _LANES), planes.dtype)
    for strip in range(planes.shape[1] // STRIP):
        for z in range(len(planes)):
            stored = planes[z, strip * STRIP :]
            for i in range(vectors):
                for lane in range(_LANES):
                    columns[i, z, lane] = stored[i * _LANES + lane]
        for i in range(vectors):
            column = columns[i]
            own = weights[strip * vectors + i]
            for z in range(0, count, _DEPTH):
                _sums(column, z * _LANES, own)
        for z in range(count):
            stored = planes[z, strip * STRIP :]
            for i in range(vectors):
                for lane in range(_LANES):
                    stored[i * _LANES + lane] = columns[i, z, lane]
