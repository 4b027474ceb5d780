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
from haloconv_workers.engines.cuda.rank.launch import Launches, OutputBoxes, pack_keys, rank_table, rank_unit

_SWEEP = struct(("count", "i4"), ("edge", "i4"), ("length", "i4"), ("last", "i4", 3))

_WARP = 32
_HISTOGRAM_BYTES = 4 * 256 + 8
_WAYS = 4
"""The histograms that a thread block keeps for each byte of a key but the first."""
_MOST_VOXELS = 1 << 22
"""The largest box around a footprint. The kernel takes a list of the window's positions."""
_LONGEST_SWEEP = 256
_STEADY_BYTES = 3
"""This many of a result's highest bytes rarely need a new histogram. Each further byte needs one for every output."""
_RECOUNTS_A_SWEEP = 3
"""The passes over the whole window that each of those steady bytes takes in a row of outputs."""

# The costs, counted in integer instructions.
_COST_OF_EDGE_KEY = 130
_COST_OF_WINDOW_KEY = 40
_COST_OF_SEARCH = 150 * _WARP


def _edges(problem: RankProblem, frame: Frame) -> tuple[Numbers, Numbers]:
    """The positions that the window loses and those that it gains, when it moves on by one along x."""
    changes = np.diff(frame.arrange(problem.stencil.dense), prepend=0, append=0)
    return np.argwhere(changes > 0), np.argwhere(changes < 0)


def _bind(problem: RankProblem, boxes: OutputBoxes, runtime: CudaRuntime) -> Operation:
    frame = boxes.frame
    lost, gained = _edges(problem, frame)
    window = np.argwhere(frame.arrange(problem.stencil.dense))
    positions = np.concatenate([window, lost, gained])
    size = problem.dtype.itemsize
    offsets = positions @ np.array([dim.source_stride * size for dim in frame.dims], np.int64)
    sweep = record(_SWEEP, len(window), len(lost), boxes.shape[2], [taps - 1 for taps in frame.taps])
    shared = _HISTOGRAM_BYTES * (1 + (size - 1) * _WAYS)
    kernel = Kernel(rank_unit("rank_histogram.cu", problem, WAYS=_WAYS), "rank_histogram", _WARP, shared)
    tables = map(runtime.constant, (positions.astype(np.int32, order="C"), offsets, rank_table(problem)))
    return boxes.launcher(runtime, kernel, pack_keys(problem), sweep, *tables)


def schemes(gpu: Gpu, problem: RankProblem) -> Iterator[Scheme]:
    if problem.stencil.size > _MOST_VOXELS:
        return
    frame = Frame.of(problem).filled()
    length = even_share(frame.x.size, _LONGEST_SWEEP)
    levels = problem.dtype.itemsize
    steady = min(levels, _STEADY_BYTES)
    passes = 1 + (steady - 1) * _RECOUNTS_A_SWEEP + (levels - steady) * length
    edge_keys = 2 * len(_edges(problem, frame)[0])
    cost_of_output = edge_keys * _COST_OF_EDGE_KEY + levels * _COST_OF_SEARCH
    boxes = OutputBoxes(frame, (1, 1, length))
    seconds = boxes.seconds(gpu, problem, passes * problem.count * _COST_OF_WINDOW_KEY + length * cost_of_output)
    launches = Launches(f"rows of {length}", seconds, functools.partial(_bind, problem, boxes))
    yield launches.scheme("histogram", gpu, problem)
