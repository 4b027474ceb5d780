"""Runs a program on a whole array in host or device memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from haloconv.api.cores import free_cores
from haloconv_workers import executor
from haloconv_workers.core.boundary import Boundary, extend
from haloconv_workers.core.device import DeviceRequest, Gpu
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.program import Program
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.base import Slab

_CARD_SHARE = 8
"""A host array goes through the GPU in blocks of at most this fraction of its memory."""
_SURELY_FITS = 1 << 20
_LEAST_BLOCK = 1 << 19
"""Values that are worth a thread."""
_MOST_WORK = 2
"""A block with its halo, over the block, beyond which more cores aren't worth their memory."""
_MOST_WORK_TO_BALANCE = 1.1
"""The same once every core has a block, when more blocks only even out the load."""

BoundCall = Callable[..., Array]
"""It takes the input, the output or None, and any extra inputs."""


def _check_out(program: Program, x: Array, out: Array, kind: Any) -> None:
    if not isinstance(out, kind) or out.shape != program.result_shape(x.shape) or out.dtype != program.output:
        got = f"{type(out).__module__} {getattr(out, 'dtype', '')} {getattr(out, 'shape', '')}"
        raise JobError(
            f"expected {kind.__module__} {program.output} {program.result_shape(x.shape)}, got {got}.",
            "Give such an array, or prepare the steps with another dtype.",
            where="out",
        )


def _halo(program: Program, shape: Shape) -> Shape:
    return tuple(reach.halo for reach in program.reaches(shape))


def _halve(block: list[int], halo: Shape) -> None:
    """Along the axis where that adds the least halo."""
    axis = max(range(len(block)), key=lambda axis: (block[axis] - 1) / (halo[axis] + 1))
    block[axis] = ceil_div(block[axis], 2)


def _block(program: Program, inputs: Sequence[Array], gpu: Gpu) -> Shape:
    shape = inputs[0].shape
    block = list(shape)

    def is_too_large(wanted: Region) -> bool:
        if wanted.size * program.arithmetic.itemsize * (1 + len(program.names)) * _CARD_SHARE > gpu.memory:
            return True
        if len(program.nodes) < 2 or wanted.size < _SURELY_FITS:
            return False
        slabs = [Slab.contiguous(program.needs(wanted, shape), x.dtype.newbyteorder("=")) for x in inputs]
        return 2 * executor.estimate(program, gpu, shape, slabs, wanted).peak > gpu.memory

    while max(block, default=1) > 1 and is_too_large(Region.whole(block)):
        _halve(block, _halo(program, shape))
    return tuple(block)


def _block_for_cores(program: Program, shape: Shape, cores: int) -> Shape:
    """Blocks that the cores can share evenly, unless they would be small or mostly halo."""
    block = list(shape)
    while cores > 1 and math.prod(block) >= 2 * _LEAST_BLOCK:
        halo = _halo(program, shape)
        count = math.prod(map(ceil_div, shape, block))
        held = math.prod(min(n, size + 2 * reach) for n, size, reach in zip(shape, block, halo))
        is_even = count % cores == 0 or count >= 4 * cores
        most_work = _MOST_WORK if count < cores else _MOST_WORK_TO_BALANCE
        if is_even or held > most_work * math.prod(block):
            break
        _halve(block, halo)
    return tuple(block)


def _piece(x: Array, held: Region) -> Array:
    """A view, or a copy where it wraps round a face. An axis of length 1 stays so, to be broadcast."""
    region = Region.of([(0, 1) if length == 1 else span for length, span in zip(x.shape, held.spans)])
    if region.intersection(Region.whole(x.shape)) == region:
        return x[region.slices()]
    extend(x, region, Boundary.everywhere("wrap", x.ndim), piece := np.empty(region.shape, x.dtype))
    return piece


def _on_cores(program: Program, runtime: Runtime, inputs: Sequence[Array], result: Array) -> None:
    shape = inputs[0].shape
    whole = Region.whole(shape)

    def compute(part: Region) -> None:
        held = program.needs(part, shape)
        pieces = [_piece(array, held) for array in inputs]
        executor.run_block(program, runtime, shape, pieces, held, part, result[..., *part.slices()])

    with free_cores() as cores, ThreadPoolExecutor(cores, "haloconv") as pool:
        parts = list(whole.split(_block_for_cores(program, shape, cores)))
        if len(parts) == 1:
            compute(whole)
        else:
            list(pool.map(compute, parts))


def _through_gpu(program: Program, runtime: Runtime, inputs: Sequence[Array], result: Array) -> None:
    assert isinstance(runtime.device, Gpu)
    shape = inputs[0].shape
    whole = Region.whole(shape)
    block = _block(program, inputs, runtime.device)
    with free_cores() as cores:
        for part in whole.split(block):
            held = whole if part == whole else program.needs(part, shape)
            pieces = [_piece(array, held) for array in inputs]
            executor.run_block(program, runtime, shape, pieces, held, part, result[..., *part.slices()], cores)


def on_host(program: Program, device: DeviceRequest, inputs: Sequence[Array], out: Array | None) -> Array:
    """`inputs` has the input, and then any extra ones, which broadcast to it."""
    x = inputs[0]
    runtime = get_runtime(device)
    whole = Region.whole(x.shape)
    if out is not None:
        _check_out(program, x, out, np.ndarray)
    direct = out is not None and out.flags.c_contiguous and not any(np.may_share_memory(array, out) for array in inputs)
    result: Array = out if direct else np.empty(program.result_shape(x.shape), program.output)
    if runtime.device.kind == "cuda" and x.size:
        _through_gpu(program, runtime, inputs, result)
    elif x.size >= 2 * _LEAST_BLOCK and program.hides_blocks:
        _on_cores(program, runtime, inputs, result)
    elif x.size:
        executor.run_block(program, runtime, x.shape, inputs, whole, whole, result)
    if out is None or direct:
        return result
    out[...] = result
    return out


def _extent(layout: Layout) -> tuple[int, int]:
    """The bytes that an array covers, relative to its first element."""
    spans = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides)]
    return sum(min(0, span) for span in spans), sum(max(0, span) for span in spans) + layout.dtype.itemsize


def bind_on_gpu(program: Program, x: Array, out: Array | None, *extras: Array) -> BoundCall:
    """A function for CuPy arrays laid out as these are. It works on the current stream, and doesn't wait.

    The extra inputs have the shape of `x`.
    """
    import cupy

    shape = program.result_shape(x.shape)
    dtype = program.output
    whole = Region.whole(x.shape)
    index = x.data.device_id
    if out is not None:
        _check_out(program, x, out, cupy.ndarray)
    if not x.size:
        return lambda _, out, *extras: cupy.empty(shape, dtype) if out is None else out
    sources = [Slab(whole, Layout.of(array)) for array in (x, *extras)]
    target = Layout.contiguous(shape, dtype) if out is None else Layout.of(out)
    with x.device:
        operation = executor.bind(program, get_runtime("cuda"), x.shape, sources, Slab(whole, target))
    source_low, source_high = _extent(sources[0].layout)
    target_low, target_high = _extent(target)
    current = cupy.cuda.runtime.getDevice
    empty = cupy.ndarray

    def run(x: Array, out: Array | None, *extras: Array) -> Array:
        if current() != index:
            with x.device:
                return run(x, out, *extras)
        if out is None:
            out = empty(shape, dtype)
        elif out.data.device_id != index:
            raise JobError(
                f"it is on GPU {out.data.device_id}, and x is on GPU {index}.", "Put both on one.", where="out"
            )
        elif source_low - target_high < out.data.ptr - x.data.ptr < source_high - target_low or (
            extras and any(cupy.may_share_memory(extra, out) for extra in extras)
        ):
            out[...] = bind_on_gpu(program, x, None, *extras)(x, None, *extras)
            return out
        operation(x, *extras, out)
        return out

    return run
