"""Launch geometry of the kernels for 1-D and 2-D weights. See tile.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import DType
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Shape, ceil_div, even_share
from haloconv_workers.core.stencil import Weights, narrow
from haloconv_workers.cuda.frame import DIVISOR, MAX_UNITS, Frame, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit, launch_seconds

KernelKind = Literal["direct", "separable"]

_TILING = struct(("across", DIVISOR), ("down", DIVISOR), ("per_sheet", DIVISOR), ("depth", "i4"), ("accumulate", "i4"))

MAX_LENGTH = 81
"""Weights along one axis in one launch."""
MAX_UNROLLED = 2700
"""Multiply-adds in a thread's unrolled code. More would overflow the instruction cache and compile slowly."""

_BLOCK_SHAPES = (
    (32, 8, 8, 1), (32, 8, 4, 1), (32, 8, 2, 1), (32, 8, 1, 1), (32, 4, 8, 1), (32, 4, 4, 1), (32, 4, 2, 1),
    (32, 4, 4, 2), (32, 8, 4, 2), (32, 4, 2, 4), (256, 1, 1, 1),
)  # fmt: skip
"""Threads along x, threads along y, rows a thread, and bands."""


class Tiles(NamedTuple):
    kernel: Kernel
    counts: Shape
    """Tiles of one sheet along z, y and x."""
    depth: int
    blocks: int
    seconds: float
    detail: str

    def pack(self, accumulate: bool = False) -> Struct:
        _, down, across = self.counts
        return record(_TILING, divisor(across), divisor(down), divisor(math.prod(self.counts)), self.depth, accumulate)


def pack_weights(weights: Weights, dtype: DType) -> Struct:
    return record(struct(("values", dtype, (weights.size,))), narrow(np.ravel(weights), dtype))


def product_cost(gpu: Gpu, dtype: DType, skip_zeros: bool) -> float:
    """A multiply-add, in instructions."""
    if dtype.itemsize == 8:
        return gpu.double_ratio
    return 1.25 if skip_zeros else 1


def tilings(
    gpu: Gpu, problem: Problem, frame: Frame, kind: KernelKind, taps: Shape, skip_zeros: bool
) -> Iterator[Tiles]:
    """The thread block shapes that fit, for one launch with weights of shape `taps`, which is 1 along z."""
    _, ky, kx = taps
    itemsize = problem.dtype.itemsize
    words = itemsize // 4
    quads = (kx + 6) // 4
    for tx, ty, ry, bands in _BLOCK_SHAPES:
        height = bands * ty * ry
        rows = height + ky - 1
        pitch = 4 * (tx + quads - 1)
        if kind == "direct":
            products = 4 * ry * ky * kx
            reads = (ry + ky - 1) * quads
        else:
            row_passes = ceil_div(rows, ty)
            products = 4 * (row_passes * kx + ry * ky)
            reads = row_passes * (quads + 1) + ry + ky - 1
        sums = 4 * ry * words
        if products > MAX_UNROLLED or (tx > 32 and (kind == "separable" or ky > 1)):
            continue
        if bands > 1 and kind == "separable":
            continue
        threads = tx * ty
        shared = (rows * pitch + 4 * threads) * itemsize
        registers = min(255, max(64, sums + min(4 * quads * words, 40) + 32))
        resident = Kernel(Unit("", ()), kind, threads, shared).resident(gpu, registers)
        if not resident:
            continue
        unit = Unit.of(
            f"{kind}.cu", problem.source.dtype, problem.dtype,
            KY=ky, KX=kx, TX=tx, TY=ty, RY=ry, BANDS=bands, SKIP_ZEROS=int(skip_zeros), RESIDENT=resident,
        )  # fmt: skip

        down = ceil_div(frame.y.size, height)
        across = ceil_div(frame.x.size, 4 * tx)
        counts = frame.z.size, down, across
        blocks = math.prod(counts) * frame.sheets
        if blocks > MAX_UNITS:
            continue

        loads = ceil_div(rows, ty) * ceil_div(pitch, tx)
        multiply = products * product_cost(gpu, problem.dtype, skip_zeros)
        # Code beyond the first instruction cache, about 1,400 multiply-adds, waits to be fetched.
        multiply *= 1 + 0.18 * max(0, products / 1400 - 1)
        issued = max(bands * (multiply + reads + 6 * ry + 40) + 4 * loads + 170, 16 * words * bands * reads + 8 * loads)
        warps = resident * threads / 32
        instructions = issued * threads * (1.05 + 2.5 / warps + 0.3 / resident**2)
        traffic = problem.target.size * (problem.source.dtype.itemsize + itemsize)
        seconds = launch_seconds(gpu, traffic, blocks, instructions) + problem.target.size * frame.stride_seconds
        if kx == 1 and ky > 12:
            # As measured against sweep.cu, which reads no row twice.
            seconds *= 1.15
        if problem.source.dtype != problem.dtype or gpu.capability < 80:
            # Loads that convert, or that lack cp.async, hold their threads up.
            seconds += 4e-6
        detail = f"tiles of {height}x{4 * tx}, {ry}x4 a thread"
        yield Tiles(Kernel(unit, kind, threads, shared), counts, 1, blocks, seconds, detail)


def march_depth(planes: int, taps: int, columns: int, slots: int) -> int:
    """Rows or planes that a thread block takes in turn. Each run repeats `taps - 1`, but short ones share evenly."""
    depths = {even_share(planes, most) for most in (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)}
    return min(depths, key=lambda d: (d + taps) * (ceil_div(columns * ceil_div(planes, d), slots) + 0.05))
