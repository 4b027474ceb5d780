"""Puts NaN back after an FFT that read non-finite values as zero. See spoil.cuh and guard.cu."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.cuda.frame import Frame, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.cuda.runtime import CudaRuntime

_MASK = struct(("sheets", "i8"), ("planes", "i8"), ("rows", "i8"), ("words", "i8"))


def find_runs(weights: Weights) -> NDArray[np.int32]:
    """Rows of z, y, x and length: the non-zero weights, in runs along x that cross no multiple of 32."""
    padded = np.pad(weights != 0, ((0, 0), (0, 0), (0, -weights.shape[2] % 32)))
    edges = np.diff(padded.reshape(*padded.shape[:2], -1, 32).astype(np.int8), prepend=0, append=0)
    (z, y, word, start) = np.nonzero(edges > 0)
    stop = np.nonzero(edges < 0)[3]
    return np.stack([z, y, 32 * word + start, stop - start], axis=1).astype(np.int32)


def device_runs(runtime: CudaRuntime, stencil: Stencil, frame: Frame) -> tuple[Array, np.int32]:
    runs = runtime.constant(find_runs(frame.arrange(stencil.dense)))
    return runs, np.int32(len(runs))


def _mask_shape(frame: Frame) -> Shape:
    planes, rows, columns = (dim.size + dim.taps - 1 for dim in frame.dims)
    return frame.sheets, planes, rows, ceil_div(columns, 32) + 2


def mask_bytes(frame: Frame) -> int:
    return 4 * math.prod(_mask_shape(frame))


def guarded(runtime: CudaRuntime, problem: Problem, correlate: Callable[[Array, Array, Array], None]) -> Operation:
    """Wrap a correlation that raises its third argument on meeting a non-finite value. The host never waits."""
    frame = Frame.of(problem)
    unit = Unit.of("guard.cu", problem.source.dtype, problem.dtype)
    shape = _mask_shape(frame)
    blocks = 4 * runtime.device.multiprocessors
    word = np.dtype(np.uint32)
    geometry = frame.pack(problem.dtype), record(_MASK, *shape)
    find = runtime.launcher(Kernel(unit, "find_holes", 256), blocks, *geometry)
    spreads = [
        runtime.launcher(Kernel(unit, "spread_holes", 256), blocks, *device_runs(runtime, stencil, frame), *geometry)
        for stencil in problem.stencils
    ]

    def run(source: Array, target: Array) -> None:
        dirty = runtime.xp.zeros(1, word)
        correlate(source, target, dirty)
        mask = runtime.empty(shape, word)
        find(source, dirty, mask)
        for spread, out in zip(spreads, problem.each(target)):
            spread(out, dirty, mask)

    return run
