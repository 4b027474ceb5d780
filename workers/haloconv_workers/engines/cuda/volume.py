"""Launch geometry of the kernels for 3-D weights. See volume.cuh."""

from __future__ import annotations

from collections.abc import Iterator

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import ceil_div
from haloconv_workers.cuda.frame import MAX_UNITS, Frame
from haloconv_workers.cuda.kernel import Kernel, Unit, launch_seconds
from haloconv_workers.engines.cuda.tiles import MAX_UNROLLED, KernelKind, Tiles, march_depth, product_cost

_BLOCK_SHAPES = ((64, 2, 8), (64, 4, 8), (64, 8, 4), (32, 4, 8), (32, 8, 4), (64, 2, 16), (64, 4, 16), (64, 4, 2))
"""Threads along x, threads along y, and rows a thread."""
_MAX_LOADS = 32
_MAX_REGISTERS = 255
_LEAST_TO_COPY_AHEAD = 5
"""Weights along z. With fewer, device memory bounds the speed, and loads through registers are quicker."""


def tilings(gpu: Gpu, problem: Problem, frame: Frame, kind: KernelKind, skip_zeros: bool) -> Iterator[Tiles]:
    """The thread block shapes that fit."""
    kz, ky, kx = frame.taps
    if frame.z.axis is None or sum(abs(dim.source_size * dim.source_stride) for dim in (frame.y, frame.x)) >= 2**31:
        return
    source = problem.source.dtype
    itemsize = problem.dtype.itemsize
    words = itemsize // 4
    quads = (kx + 6) // 4
    ahead = 2 if gpu.capability >= 80 and source == problem.dtype and kz >= _LEAST_TO_COPY_AHEAD else 0
    for tx, ty, ry in _BLOCK_SHAPES:
        threads = tx * ty
        height = ty * ry
        rows = height + ky - 1
        pitch = tx + 4 * (quads - 1)
        loads = ceil_div(rows * pitch, threads)
        registers = max(64, (ry * kz + 36) * words + loads * (1 + ceil_div(source.itemsize, 4)))
        shared = (2 + ahead) * rows * pitch * itemsize
        if kind == "separable":
            windows = rows * tx / 4 / threads
            products = 4 * windows * kx + ry * (ky + kz)
            accesses = windows * (quads + 1) + ry + ky - 1 + (kx + ky + kz) / 2
            shared += 2 * rows * tx * itemsize
        else:
            products = ry * kz * ky * kx
            accesses = kx * (ry + ky - 1) + kz * ky * kx / 2
        resident = Kernel(Unit("", ()), "volume", threads, shared).resident(gpu, registers)
        if not resident or loads > _MAX_LOADS or registers > _MAX_REGISTERS or products > MAX_UNROLLED:
            continue
        down = ceil_div(frame.y.size, height)
        across = ceil_div(frame.x.size, tx)
        columns = down * across * frame.sheets
        depth = march_depth(frame.z.size, kz + 2, columns, gpu.multiprocessors * resident)
        counts = ceil_div(frame.z.size, depth), down, across
        blocks = columns * counts[0]
        if blocks > MAX_UNITS:
            continue
        unit = Unit.of(
            f"volume_{kind}.cu", source, problem.dtype,
            KZ=kz, KY=ky, KX=kx, TX=tx, TY=ty, RY=ry, SKIP_ZEROS=int(skip_zeros), RESIDENT=resident, AHEAD=ahead,
        )  # fmt: skip

        issued = products * product_cost(gpu, problem.dtype, skip_zeros) + accesses + 4 * ry + 4 * loads + 60
        warps = resident * threads / 32
        # The separable kernel has fewer multiply-adds to hide its waits behind.
        waiting = (6.5 if kind == "separable" else 3.5) / warps * (0.75 if ahead else 1)
        instructions = issued * threads * (depth + kz + 1) * ((1.15 if kind == "separable" else 1) + waiting)
        traffic = problem.target.size * (source.itemsize * (1 + (kz + 1) / depth) + itemsize)
        seconds = launch_seconds(gpu, traffic * (1 + 1.2 / warps), blocks, instructions)
        seconds += problem.target.size * frame.stride_seconds
        detail = f"columns of {height}x{tx}, {ry} rows a thread, {depth} deep"
        yield Tiles(Kernel(unit, f"volume_{kind}", threads, shared), counts, depth, blocks, seconds, detail)
