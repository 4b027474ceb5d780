"""The engine for any footprint that fits a multiprocessor, by bisection on bit planes. See rank_planes.cu."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Flags, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import ceil_div
from haloconv_workers.cuda.frame import Frame
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.cuda.rank.launch import Launches, OutputBoxes, pack_keys, rank_table, rank_unit

_WORD_BITS = 32
_MOST_PLANES = 16
"""The bits of a key that shared memory holds at once."""
_MOST_MASKS = 100
"""The most masks that a thread can keep. Each takes two registers."""
_OTHER_REGISTERS = 36
_LEAST_REGISTERS = 64
_GROUPS = (1, 2, 4, 8, 16, 32)
_THREADS = (128, 256, 512)

# The costs, counted in integer instructions. Those of a mask and a step count once for each bit of the keys.
_COST_OF_KEY = 4
_COST_OF_KEY_WITH_HOLES = 9
_COST_OF_TRANSPOSING = 150
_COST_OF_MASK = 3.3
_COST_OF_STEP = 12
_COST_OF_SHUFFLE = 2
_COST_OF_THREAD = 120


class _PlaneGeometry(NamedTuple):
    """The macros of rank_planes.cu."""

    words: int
    """The bundles of the footprint's rows. Each bundle has one word for each bit and column."""
    loads: int
    """The rows in a bundle."""
    span: int
    """The footprint's columns for each thread."""
    group: int
    """The threads that share an output."""
    threads: int

    @property
    def outputs(self) -> int:
        return self.threads // self.group

    @property
    def masks(self) -> int:
        return self.words * self.span

    @property
    def plane_words(self) -> int:
        return self.words * (self.outputs + self.span * self.group - 1)


def _tables(footprint: Flags, geometry: _PlaneGeometry) -> tuple[NDArray[np.int32], NDArray[np.uint32]]:
    """The section's rows (z, y) in bundles of 32, and the footprint's mask for each bundle and column.

    Spare bits in a bundle repeat the first row, and are in no mask.
    """
    rows = np.argwhere(footprint.any(axis=2))
    bundle, bit = np.divmod(np.arange(len(rows)), geometry.loads)
    section = np.full((geometry.words, _WORD_BITS, 2), rows[0], np.int32)
    section[bundle, bit] = rows
    bits = np.zeros((geometry.words, geometry.span * geometry.group, _WORD_BITS), np.uint32)
    bits[bundle, : footprint.shape[2], bit] = footprint[rows[:, 0], rows[:, 1]]
    return section, (bits << np.arange(_WORD_BITS, dtype=np.uint32)).sum(axis=2, dtype=np.uint32)


def _bind(
    problem: RankProblem, boxes: OutputBoxes, geometry: _PlaneGeometry, kernel: Kernel, runtime: CudaRuntime
) -> Operation:
    footprint = boxes.frame.arrange(problem.stencil.dense) != 0
    tables = map(runtime.constant, (*_tables(footprint, geometry), rank_table(problem)))
    return boxes.launcher(runtime, kernel, pack_keys(problem), *tables, np.int32(problem.count))


def _geometries(problem: RankProblem, frame: Frame) -> Iterator[_PlaneGeometry]:
    rows = int(frame.arrange(problem.stencil.dense).any(axis=2).sum())
    words = ceil_div(rows, _WORD_BITS)
    loads = _WORD_BITS if problem.is_one_of_many else ceil_div(rows, words)
    # Footprints of many widths share a few kernels, which are as wide as the next power of two.
    width = 1 << (frame.x.taps - 1).bit_length() if problem.is_one_of_many else frame.x.taps
    for group, threads in itertools.product(_GROUPS, _THREADS):
        geometry = _PlaneGeometry(words, loads, ceil_div(width, group), group, threads)
        if geometry.masks <= _MOST_MASKS and group < 2 * width:
            yield geometry


def _instructions(problem: RankProblem, geometry: _PlaneGeometry) -> float:
    """The time of a thread block, in integer instructions, if all bits vary."""
    bits = 8 * problem.dtype.itemsize
    cost_of_key = _COST_OF_KEY_WITH_HOLES if problem.may_have_holes else _COST_OF_KEY
    rounds = ceil_div(bits, _MOST_PLANES)
    slicing = rounds * geometry.plane_words * (cost_of_key * geometry.loads + _COST_OF_TRANSPOSING)
    cost_of_bit = _COST_OF_MASK * geometry.masks + _COST_OF_STEP + _COST_OF_SHUFFLE * geometry.group.bit_length()
    return slicing + geometry.threads * (bits * cost_of_bit + _COST_OF_THREAD)


def _slowness(resident: int, threads: int) -> float:
    """A factor on the time, fitted on Hopper. Few warps hide no latency, and few thread blocks idle at barriers."""
    warps = resident * threads / 32
    return 0.68 + 6 / warps + 0.15 / resident


def schemes(gpu: Gpu, problem: RankProblem) -> Iterator[Scheme]:
    planes = min(8 * problem.dtype.itemsize, _MOST_PLANES) + problem.may_have_holes
    if problem.stencil.size * planes > 8 * gpu.shared_per_block:
        return
    frame = Frame.of(problem).filled()
    for geometry in _geometries(problem, frame):
        words, loads, span, group, threads = geometry
        shared = 8 * _WORD_BITS * words + 16 + 4 * planes * geometry.plane_words
        registers = max(_LEAST_REGISTERS, 2 * geometry.masks + _OTHER_REGISTERS)
        resident = Kernel(Unit("", ()), "", threads, shared).resident(gpu, registers)
        if not resident:
            continue
        unit = rank_unit(
            "rank_planes.cu", problem,
            WORDS=words, LOADS=loads, SPAN=span, GROUP=group, THREADS=threads, RESIDENT=resident,
        )  # fmt: skip
        kernel = Kernel(unit, "rank_planes", threads, shared)
        boxes = OutputBoxes(frame, (1, 1, geometry.outputs))
        seconds = boxes.seconds(gpu, problem, _instructions(problem, geometry) * _slowness(resident, threads))
        detail = f"rows of {geometry.outputs}, {group} threads an output"
        launches = Launches(detail, seconds, functools.partial(_bind, problem, boxes, geometry, kernel))
        yield launches.scheme("bisection", gpu, problem)
