"""The CPU's inner loop: sums of shifted rows, in vector registers. Compiled by numba and cached on disk."""

from __future__ import annotations

from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic

from haloconv_workers.engines.cpu.compiling import compiled
from haloconv_workers.engines.cpu.sizes import GROUP_TAPS, STRIP_BYTES
from haloconv_workers.engines.cpu.vectors import Vectors


@intrinsic  # type: ignore[untyped-decorator]
def sum_strip(
    typing: Any, source: Any, at: Any, offsets: Any, weights: Any, target: Any, to: Any, add: Any
) -> tuple[Any, Any]:
    """`target[to + i] (+)= sum(weights[k] * source[at + offsets[k] + i])` for one strip of `i`."""
    signature = numba.void(source, at, offsets, weights, target, to, add)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        x, steps, w, y = (context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 2, 3, 4))
        vectors = Vectors(context, builder, source.dtype, STRIP_BYTES * 8 // source.dtype.bitwidth)
        total = vectors.total()
        with cgutils.for_range(builder, w.nitems) as loop:
            offset, weight = (builder.load(builder.gep(array.data, [loop.index])) for array in (steps, w))
            vectors.accumulate(total, vectors.spread(weight), vectors.load(x, builder.add(values[1], offset)))
        with builder.if_then(values[6]):
            builder.store(builder.fadd(builder.load(total), vectors.load(y, values[5])), total)
        vectors.store(builder.load(total), y, values[5])

    return signature, generate


@compiled
def sum_taps(source: Any, starts: Any, length: int, offsets: Any, weights: Any, target: Any) -> None:
    """Fill consecutive rows of `target`, each `length` long, from the rows of `source` that begin at `starts`.

    Rows are rounded up to whole strips, so both flat arrays need `STRIP_BYTES` of slack at the end.
    """
    lanes = STRIP_BYTES // source.itemsize
    head_offsets = offsets[:GROUP_TAPS]
    head_weights = weights[:GROUP_TAPS]
    for row in range(starts.size):
        for i in range(0, length, lanes):
            sum_strip(source, starts[row] + i, head_offsets, head_weights, target, row * length + i, False)
        for k in range(GROUP_TAPS, weights.size, GROUP_TAPS):
            more_offsets = offsets[k : k + GROUP_TAPS]
            more_weights = weights[k : k + GROUP_TAPS]
            for i in range(0, length, lanes):
                sum_strip(source, starts[row] + i, more_offsets, more_weights, target, row * length + i, True)
