"""The minimum or maximum over any footprint in one launch, by its runs along x. See rank_runs.cu."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Flags, Numbers, Operation
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import Region, Shape, ceil_div, even_share
from haloconv_workers.cuda.frame import Frame, record, struct
from haloconv_workers.cuda.kernel import Kernel
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.cuda.rank.launch import (
    Launches,
    OutputBoxes,
    keys_a_word,
    pack_keys,
    rank_unit,
    word_bytes,
)

_PIECES = struct(("tile_height", "i4"), ("tile_width", "i4"), ("steps", "i4"))

_THREADS = 256
_HEIGHT = 32
_WIDTH = 64
_REGISTERS = 64
_PIECE_HEIGHTS = (9, 33, 65)
_PIECE_WIDTHS = (33, 65, _THREADS - _WIDTH + 1)
"""The limits that are tried for a piece of the footprint. A tile is at most as wide as there are threads."""
_MOST_VOXELS = 1 << 22
"""The largest box around a footprint. Only full boxes are larger, and they are taken one axis at a time."""

# The costs, counted in integer instructions.
_COST_OF_SHARED_BYTE = 0.5
_COST_OF_TILE_KEY = 6
_COST_OF_THREAD = 200
_LONE_BLOCK_DELAY = 0.6
"""The share by which a thread block takes longer if no other one works while it waits at its barriers."""


def _runs(piece: Flags) -> tuple[Numbers, Numbers, Numbers]:
    """The row, first column and length of each run in a flat piece of a footprint."""
    changes = np.diff(piece.astype(np.int8), prepend=0, append=0)
    rows, starts = np.nonzero(changes > 0)
    return rows, starts, np.nonzero(changes < 0)[1] - starts


def _tables(footprint: Flags, piece: Shape, pitch: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The kernel's steps and runs, for a footprint that is cut into pieces of shape `piece`."""
    steps: list[tuple[int, ...]] = []
    runs: list[tuple[int, int]] = []
    for part in Region.whole(footprint.shape).split(piece):
        rows, starts, lengths = _runs(footprint[part.slices()][0])
        firsts = rows * pitch + starts
        # Each word of the tile is the minimum of `covered` keys.
        covered = 1
        while lengths.size:
            is_due = lengths <= 2 * covered
            runs += zip(firsts[is_due].tolist(), (firsts + lengths - covered)[is_due].tolist())
            steps.append((covered // 2, *part.start, len(runs)))
            firsts, lengths = firsts[~is_due], lengths[~is_due]
            covered *= 2
    return np.array(steps, np.int32), np.array(runs, np.int32)


def _tile(piece: Shape) -> Shape:
    return _HEIGHT + piece[1] - 1, _WIDTH + piece[2] - 1


def _bind(problem: RankProblem, boxes: OutputBoxes, piece: Shape, kernel: Kernel, runtime: CudaRuntime) -> Operation:
    height, width = _tile(piece)
    steps, runs = _tables(boxes.frame.arrange(problem.stencil.dense) != 0, piece, width)
    pieces = record(_PIECES, height, width, len(steps))
    keys = pack_keys(problem, as_minimum=True)
    return boxes.launcher(runtime, kernel, keys, pieces, runtime.constant(steps), runtime.constant(runs))


def offers(gpu: Gpu, problem: RankProblem) -> Iterator[Launches]:
    if problem.stencil.size > _MOST_VOXELS:
        return
    frame = Frame.of(problem).filled()
    _, ky, kx = frame.taps
    _, _, lengths = _runs(frame.arrange(problem.stencil.dense).reshape(-1, kx) != 0)
    packed = keys_a_word(gpu, problem)
    boxes = OutputBoxes(frame, (1, _HEIGHT, packed * _WIDTH))
    unit = rank_unit("rank_runs.cu", problem, PACKED=packed)
    limits = itertools.product(_PIECE_HEIGHTS, _PIECE_WIDTHS)
    for piece in dict.fromkeys((1, even_share(ky, height), even_share(kx, width)) for height, width in limits):
        height, width = _tile(piece)
        kernel = Kernel(unit, "rank_runs", _THREADS, height * (8 + 2 * width * word_bytes(problem)))
        resident = kernel.resident(gpu, _REGISTERS)
        if not resident:
            continue
        pieces = math.prod(map(ceil_div, frame.taps, piece))
        doublings = max(0, (min(int(lengths.max()), piece[2]) - 1).bit_length() - 1)
        lookups = 2 * int(np.ceil(lengths / piece[2]).sum())
        accesses = pieces * height * width * (2 + 3 * doublings) + lookups * _HEIGHT * _WIDTH
        cost_of_loading = _COST_OF_TILE_KEY * packed * height * width + _COST_OF_THREAD * _THREADS
        instructions = _COST_OF_SHARED_BYTE * accesses * word_bytes(problem) + pieces * cost_of_loading
        seconds = boxes.seconds(gpu, problem, instructions * (1 + _LONE_BLOCK_DELAY / resident))
        detail = "runs" if pieces == 1 else f"runs in {pieces} pieces"
        yield Launches(detail, seconds, functools.partial(_bind, problem, boxes, piece, kernel))
