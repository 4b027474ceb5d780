"""The host's side of the FFT kernels' guard, which keeps non-finite values and rounding from spreading.

An FFT reads non-finite values as zero, and spoil.cuh and guard.cu put NaN back. rounding.cuh deals with rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.stencil import Stencil, Weights, narrow
from haloconv_workers.cuda.frame import Frame, Struct, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.rounding import sensitivity

LEVELS_BYTES = 12
"""The size of a `Levels` in rounding.cuh."""
_WORD = np.dtype(np.uint32)
_MASK = struct(("sheets", "i8"), ("planes", "i8"), ("rows", "i8"), ("words", "i8"))


def find_runs(weights: Weights) -> NDArray[np.int32]:
    """Rows of z, y, x and length: the non-zero weights, in runs along x that cross no multiple of 32."""
    padded = np.pad(weights != 0, ((0, 0), (0, 0), (0, -weights.shape[2] % 32)))
    edges = np.diff(padded.reshape(*padded.shape[:2], -1, 32).astype(np.int8), prepend=0, append=0)
    (z, y, word, start) = np.nonzero(edges > 0)
    stop = np.nonzero(edges < 0)[3]
    return np.stack([z, y, 32 * word + start, stop - start], axis=1).astype(np.int32)


class Rule(NamedTuple):
    """A `Rule` of rounding.cuh, with the arrays that it points to. They must live as long as it is used."""

    packed: Struct
    runs: Array
    weights: Array

    @classmethod
    def of(
        cls, runtime: CudaRuntime, problem: Problem, frame: Frame, stencil: Stencil, blocks_per_plane: int = 1
    ) -> Rule:
        """The levels hold the largest total of one thread block. A plane of the weights spans this many of those."""
        dense = frame.arrange(stencil.dense)
        runs = runtime.constant(find_runs(dense))
        weights = runtime.constant(narrow(dense[dense != 0], problem.dtype))
        numbers = sensitivity(stencil, problem.dtype, problem.magnification)
        peaks = np.abs(dense).max((1, 2))
        blocks = blocks_per_plane * float(peaks.sum() / peaks.max()) if peaks.any() else 0.0
        layout = struct(("runs", "u8"), ("weights", "u8"), ("count", "i4"), ("numbers", problem.dtype, len(numbers)))
        with np.errstate(over="ignore"):
            narrowed = np.array(numbers._replace(per_total=numbers.per_total * blocks), problem.dtype)
        return cls(record(layout, runtime.address(runs), runtime.address(weights), len(runs), narrowed), runs, weights)


def rule_bytes(problem: Problem) -> int:
    return sum(stencil.nonzero for stencil in problem.stencils) * problem.dtype.itemsize


Correlation = Callable[[Array, Array, Array, Array], None]
"""An `Operation` that also takes a flag to raise on meeting a non-finite value, and the levels of its patches."""


def zeroed_marks(runtime: CudaRuntime, patches: int) -> tuple[Array, Array]:
    """The flag and the levels for one call of a `Correlation`."""
    words = runtime.xp.zeros(1 + patches * LEVELS_BYTES // _WORD.itemsize, _WORD)
    return words, words[1:]


def _mask_shape(frame: Frame) -> Shape:
    planes, rows, columns = (dim.size + dim.taps - 1 for dim in frame.dims)
    return frame.sheets, planes, rows, ceil_div(columns, 32) + 2


def mask_bytes(frame: Frame) -> int:
    return 4 * math.prod(_mask_shape(frame))


def guarded(runtime: CudaRuntime, problem: Problem, patches: int, correlate: Correlation) -> Operation:
    """Wrap a correlation that takes several kernels. The host never waits."""
    frame = Frame.of(problem)
    unit = Unit.of("guard.cu", problem.source.dtype, problem.dtype)
    shape = _mask_shape(frame)
    blocks = 4 * runtime.device.multiprocessors
    geometry = frame.pack(problem.dtype), record(_MASK, *shape)
    find = runtime.launcher(Kernel(unit, "find_holes", 256), blocks, *geometry)
    spreads = [
        runtime.launcher(Kernel(unit, "spread_holes", 256), blocks, runs, np.int32(len(runs)), *geometry)
        for runs in (runtime.constant(find_runs(frame.arrange(stencil.dense))) for stencil in problem.stencils)
    ]

    def run(source: Array, target: Array) -> None:
        dirty, levels = zeroed_marks(runtime, patches)
        correlate(source, target, dirty, levels)
        mask = runtime.empty(shape, _WORD)
        find(source, dirty, mask)
        for spread, out in zip(spreads, problem.each(target)):
            spread(out, dirty, mask)

    return run
