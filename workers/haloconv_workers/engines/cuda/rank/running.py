"""The engine for minima and maxima. It takes a footprint by its runs, and a box also one axis after another."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.cuda.frame import Frame
from haloconv_workers.cuda.kernel import Kernel
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.cuda.rank import runs
from haloconv_workers.engines.cuda.rank.launch import Launches, OutputBoxes, pack_keys, rank_unit

_LINE_WIDTH = 64
_LINE_STACKED = 4
_LINE_ROWS = (2, 4, 8, 16, 32)
"""The numbers of outputs that a thread of rank_lines.cu may own."""

# The costs of rank_lines.cu, counted in integer instructions.
_COST_OF_KEY = 4
_COST_OF_KEY_WITH_HOLES = 8
_COST_OF_OUTPUT = 6
_COST_OF_THREAD = 100


def _bind_lines(problem: RankProblem, boxes: OutputBoxes, kernel: Kernel, runtime: CudaRuntime) -> Operation:
    return boxes.launcher(runtime, kernel, pack_keys(problem, as_minimum=True), np.int32(problem.count))


def _by_lines(gpu: Gpu, problem: RankProblem) -> Iterator[Launches]:
    """The launches of rank_lines.cu, for a box along one axis that isn't the fastest."""
    frame = Frame.of(problem).filled()
    length = problem.count
    if frame.taps != (1, length, 1):
        return
    threads = _LINE_WIDTH * _LINE_STACKED
    for rows in _LINE_ROWS:
        if rows - 1 <= length:
            boxes = OutputBoxes(frame, (1, _LINE_STACKED * rows, _LINE_WIDTH))
            kernel = Kernel(rank_unit("rank_lines.cu", problem, ROWS=rows), "rank_lines", threads)
            cost_of_key = _COST_OF_KEY_WITH_HOLES if problem.may_have_holes else _COST_OF_KEY
            instructions = cost_of_key * (length + rows - 1) + _COST_OF_OUTPUT * rows + _COST_OF_THREAD
            seconds = boxes.seconds(gpu, problem, threads * instructions)
            yield Launches(f"lines by {rows}", seconds, functools.partial(_bind_lines, problem, boxes, kernel))


def _along(problem: RankProblem, axes: list[int], source: Layout, target: Layout) -> RankProblem:
    """The problem of a box along only some of its axes."""
    stencil = problem.stencil
    kept = [i for i, axis in enumerate(stencil.axes) if axis in axes]
    box = Stencil(tuple(axes), tuple(stencil.anchor[i] for i in kept), [np.ones(stencil.shape[i]) for i in kept])
    offset = tuple(start if axis in axes else 0 for axis, start in enumerate(problem.offset))
    return problem._replace(stencil=box, source=source, target=target, offset=offset)


def _bind_in_turn(first: Launches, between: Layout, second: Launches, runtime: CudaRuntime) -> Operation:
    run_first = first.bind(runtime)
    run_second = second.bind(runtime)

    def run(source: Array, target: Array) -> None:
        values = runtime.empty(between.shape, between.dtype)
        run_first(source, values)
        run_second(values, target)

    return run


def _quickest(gpu: Gpu, problem: RankProblem) -> Launches:
    return min(_offers(gpu, problem), key=lambda launches: launches.seconds)


def _axis_by_axis(gpu: Gpu, problem: RankProblem) -> Launches:
    """A box along all its axes but the first, into a temporary array, and then along the first."""
    slowest, *others = problem.stencil.axes
    shape = list(problem.target.shape)
    shape[slowest] = problem.source.shape[slowest]
    between = Layout.contiguous(tuple(shape), problem.dtype)
    first = _quickest(gpu, _along(problem, others, problem.source, between))
    second = _quickest(gpu, _along(problem, [slowest], between, problem.target))
    bind = functools.partial(_bind_in_turn, first, between, second)
    return Launches(
        f"{first.detail}, then {second.detail}", first.seconds + second.seconds, bind, between.nbytes + first.scratch
    )


def _offers(gpu: Gpu, problem: RankProblem) -> Iterator[Launches]:
    yield from runs.offers(gpu, problem)
    if problem.is_box and len(problem.stencil.axes) == 1:
        yield from _by_lines(gpu, problem)
    elif problem.is_box:
        yield _axis_by_axis(gpu, problem)


def schemes(gpu: Gpu, problem: RankProblem) -> Iterator[Scheme]:
    if problem.is_extreme:
        yield from (launches.scheme("running", gpu, problem) for launches in _offers(gpu, problem))
