"""The engine for windows of any size, by histograms that slide. See rank_histogram.cu."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Numbers, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import even_share
from haloconv_workers.cuda.frame import Frame, record, struct
from haloconv_workers.cuda.kernel import Kernel
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.cuda.rank.launch import Boxes, Plan, pack_keys, rank_table, rank_unit

_SWEEP = struct(("count", "i4"), ("edge", "i4"), ("length", "i4"))

_WARP = 32
_HISTOGRAM_BYTES = 4 * 256
_MOST_VOXELS = 1 << 22
"""The largest box around a footprint. The kernel takes a list of the window's positions."""
_LONGEST_SWEEP = 256
_STEADY_BYTES = 2
"""The estimate takes so many of a result's highest bytes to change only rarely from one output to the next."""


def _edges(problem: RankProblem, frame: Frame) -> tuple[Numbers, Numbers]:
    """The positions that the window loses and those that it gains, when it moves on by one along x."""
    changes = np.diff(frame.arrange(problem.stencil.dense), prepend=0, append=0)
    return np.argwhere(changes > 0), np.argwhere(changes < 0)


def _bind(problem: RankProblem, boxes: Boxes, runtime: CudaRuntime) -> Operation:
    lost, gained = _edges(problem, boxes.frame)
    window = np.argwhere(boxes.frame.arrange(problem.stencil.dense))
    positions = runtime.constant(np.concatenate([window, lost, gained]).astype(np.int32))
    sweep = record(_SWEEP, len(window), len(lost), boxes.shape[2])
    shared = _HISTOGRAM_BYTES * problem.dtype.itemsize
    kernel = Kernel(rank_unit("rank_histogram.cu", problem), "rank_histogram", _WARP, shared)
    return boxes.launcher(runtime, kernel, pack_keys(problem), sweep, positions, runtime.constant(rank_table(problem)))


def schemes(gpu: Gpu, problem: RankProblem) -> Iterator[Scheme]:
    if problem.stencil.size > _MOST_VOXELS:
        return
    frame = Frame.of(problem).filled()
    length = even_share(frame.x.size, _LONGEST_SWEEP)
    levels = problem.dtype.itemsize
    recounts = levels + length * max(0.05, levels - _STEADY_BYTES - 1)
    keys_read = recounts * problem.count + length * 2 * len(_edges(problem, frame)[0])
    boxes = Boxes(frame, (1, 1, length))
    seconds = boxes.seconds(gpu, problem, 70 * keys_read + length * _WARP * 150 * levels)
    plan = Plan(f"rows of {length}", seconds, functools.partial(_bind, problem, boxes))
    yield plan.scheme("histogram", gpu, problem)
