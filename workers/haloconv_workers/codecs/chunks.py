"""Moves values between an array and its chunks on the GPU. See chunks.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, DType, Flags, Numbers
from haloconv_workers.core.region import Shape, ceil_div, round_up
from haloconv_workers.cuda.frame import DIVISOR, MAX_UNITS, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.cuda.nvcomp import coarse
from haloconv_workers.cuda.runtime import CudaRuntime

MOST_AXES = 8
MOST_VALUES = MAX_UNITS
"""In a block with its chunks."""

_THREADS = 256
_SPAN = 2048
_PIECE = 32 << 10
_AXIS = struct(("stride", "i8"), ("size", DIVISOR), ("chunk", DIVISOR), ("chunks", DIVISOR), ("first", "u4"))
_BOX = struct(("axes", _AXIS, MOST_AXES), ("fill", "u8"), ("rank", "i4"), ("count", "u4"))
_ENTRY = struct(("address", "u8"), ("block", DIVISOR), ("shuffled", "u4"))


class Decoded(NamedTuple):
    """A chunk in device memory, perhaps still shuffled."""

    address: int
    shuffled: int
    """The size of the blocks within which its bytes are shuffled, or 0."""
    memory: Array


def _kernel(name: str, dtype: DType) -> Kernel:
    return Kernel(Unit.of("chunks.cu", np.dtype(f"u{dtype.itemsize}"), np.dtype("f4")), name, _THREADS)


def _box(array: Array, first: Shape, chunk: Shape, fill: float, count: int) -> Struct:
    """The array begins at `first` within its first chunk."""
    axes = [
        (stride // array.itemsize, divisor(n), divisor(k), divisor(ceil_div(a + n, k)), a)
        for stride, n, k, a in zip(array.strides, array.shape, chunk, first)
    ][::-1]
    bits = np.array(fill, array.dtype).view(f"u{array.itemsize}")
    return record(_BOX, (axes + axes[:1] * MOST_AXES)[:MOST_AXES], bits, array.ndim, count)


def _table(runtime: CudaRuntime, entries: list[tuple[int, int]], itemsize: int) -> Array:
    rows = [(address, divisor(max(1, block // itemsize)), block > 0) for address, block in entries]
    return runtime.upload(np.array(rows, _ENTRY).view(np.uint8))


def assemble(
    runtime: CudaRuntime, chunks: list[Decoded | None], first: Shape, chunk: Shape, fill: float, out: Array
) -> None:
    """Fill `out` from the chunks that it touches, given in C order. None stands for the fill value."""
    table = _table(runtime, [decoded[:2] if decoded else (0, 0) for decoded in chunks], out.itemsize)
    launch = runtime.launcher(_kernel("assemble", out.dtype), ceil_div(out.size, _SPAN))
    launch(table, out, np.uint32(math.prod(chunk)), _box(out, first, chunk, fill, out.size))


def chunk_rows(runtime: CudaRuntime, count: int, nbytes: int) -> tuple[Array, Numbers]:
    """Device memory for this many chunks, and the address of each."""
    pitch = round_up(nbytes, 16)
    memory = runtime.empty((coarse(pitch * count),), np.dtype(np.uint8))
    return memory, runtime.address(memory) + pitch * np.arange(count)


def disassemble(runtime: CudaRuntime, array: Array, chunk: Shape, fill: float, shuffled: int, rows: Numbers) -> Flags:
    """Cut an array into chunks at these addresses, padded with the fill value. Returns which hold any other value."""
    values = math.prod(chunk)
    count = len(rows)
    table = _table(runtime, [(row, shuffled) for row in rows.tolist()], array.itemsize)
    used = runtime.upload(np.zeros(count, np.int32))
    launch = runtime.launcher(_kernel("disassemble", array.dtype), count * ceil_div(values, _SPAN))
    launch(
        array,
        table,
        used,
        record(DIVISOR, *divisor(ceil_div(values, _SPAN))),
        _box(array, (0,) * array.ndim, chunk, fill, values),
    )
    found: Flags = runtime.download(used) > 0
    return found


def copy_runs(runtime: CudaRuntime, sources: Numbers, targets: Numbers, sizes: Numbers) -> None:
    """Copy many runs of bytes between device addresses."""
    if sizes.size:
        pieces = -(-sizes // _PIECE)
        run = np.repeat(np.arange(sizes.size), pieces)
        skip = (np.arange(run.size) - (np.cumsum(pieces) - pieces)[run]) * _PIECE
        table = np.stack([sources[run] + skip, targets[run] + skip, np.minimum(_PIECE, sizes[run] - skip)], axis=1)
        runtime.launcher(_kernel("copy_runs", np.dtype("u2")), run.size)(runtime.upload(table))
