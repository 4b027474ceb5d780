"""Launch geometry of the kernel that sweeps separable weights along y. See sweep.cu."""

from __future__ import annotations

from collections.abc import Iterator

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import ceil_div
from haloconv_workers.cuda.frame import MAX_UNITS, Frame
from haloconv_workers.cuda.kernel import Kernel, Unit, launch_seconds
from haloconv_workers.engines.cuda.tiles import Tiles, march_depth, product_cost

_COLUMNS = 128
"""Of a thread block, which has a thread for each."""
_WARPS = 4
_TILE_ROWS = (16, 32)
_MAX_SUMS = 168
"""Registers for running sums."""


def tilings(gpu: Gpu, problem: Problem, frame: Frame, skip_zeros: bool) -> Iterator[Tiles]:
    _, ky, kx = frame.taps
    itemsize = problem.dtype.itemsize
    words = itemsize // 4
    filters_x = frame.x.axis is not None
    if frame.z.axis is not None or ky == 1 or max(ky, kx) * words > _MAX_SUMS or (filters_x and kx == 1):
        return
    quads = (kx + 6) // 4
    registers = max(56, ky * words + 44)
    for rows in _TILE_ROWS:
        shared = rows * (_COLUMNS + 4 * (quads - 1)) * itemsize
        resident = Kernel(Unit("", ()), "sweep", _COLUMNS, shared).resident(gpu, registers)
        if not resident:
            continue
        across = ceil_div(frame.x.size, _COLUMNS)
        depth = march_depth(frame.y.size, ky, across * frame.sheets, gpu.multiprocessors * resident)
        counts = 1, ceil_div(frame.y.size, depth), across
        blocks = counts[1] * across * frame.sheets
        if blocks > MAX_UNITS:
            continue
        unit = Unit.of(
            "sweep.cu", problem.source.dtype, problem.dtype,
            TAPS=ky, KY=1, KX=kx, TX=32, TY=_WARPS, RY=rows // _WARPS, BANDS=1,
            SKIP_ZEROS=int(skip_zeros), RESIDENT=resident,
        )  # fmt: skip
        multiply = (ky + (kx if filters_x else 0)) * product_cost(gpu, problem.dtype, skip_zeros)
        issued = multiply + quads / 4 + 10 + 150 / rows
        instructions = issued * _COLUMNS * (depth + ky - 1) * (1.05 + 2.5 / (resident * _WARPS))
        traffic = problem.target.size * (problem.source.dtype.itemsize * (1 + (ky - 1) / depth) + itemsize)
        seconds = launch_seconds(gpu, traffic, blocks, instructions) + problem.target.size * frame.stride_seconds
        detail = f"sweeps of {depth}x{_COLUMNS}, {rows} rows at a time"
        yield Tiles(Kernel(unit, "sweep", _COLUMNS, shared), counts, depth, blocks, seconds, detail)
