"""Runs a program on a whole array in host or device memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from haloconv.axes.axis import Axes
from haloconv.evaluating import blocking
from haloconv.evaluating.cores import free_cores
from haloconv.evaluating.evaluation import Evaluation, InMemory, with_kept_values, wrapped_part
from haloconv.evaluating.parts import cut_into_parts, uncut
from haloconv_workers import executor
from haloconv_workers.core.device import DeviceRequest, Gpu
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.program import Program, Value
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.base import Call, Slab

BoundCall = Callable[..., Array]
"""A function that takes the input, the output or None, and any extra inputs."""
_LEAST_SHARED = 1 << 17
"""A smaller array is computed on one core."""


def _check_out(program: Program, shape: Shape, out: Array, kind: Any) -> None:
    if not isinstance(out, kind) or out.shape != shape or out.dtype != program.output:
        got = f"{type(out).__module__} {getattr(out, 'dtype', '')} {getattr(out, 'shape', '')}"
        raise JobError(
            f"expected {kind.__module__} {program.output} {shape}, got {got}.",
            "Give such an array, or prepare the steps with another dtype.",
            where="out",
        )


def _is_one_block(evaluation: Evaluation, runtime: Runtime, whole: Region) -> bool:
    """Tell if the whole result is computed at once, so that no value needs to be kept between blocks."""
    sizes = evaluation.blocking
    if isinstance(runtime.device, Gpu):
        # The least block of a reduction is the whole of its axes, however large they are.
        return sizes.for_gpu(runtime.device, whole) == whole.shape and whole.size > 1
    return math.prod(sizes.finest) < 2 * blocking.LEAST_BLOCK or not evaluation.program.is_independent_of_blocks


def on_host(
    program: Program,
    marked: Collection[Value],
    axes: Axes,
    device: DeviceRequest,
    inputs: Sequence[Array],
    out: Array | None,
) -> Array:
    """The result for NumPy arrays: the input, and then any extra ones. `marked` has the values that a job stores."""
    volume = inputs[0].shape
    runtime = get_runtime(device)
    whole = Region.whole(program.output_grid(volume).shape)
    shape = program.result_shape(whole.shape)
    if out is not None:
        _check_out(program, shape, out, np.ndarray)
    direct = out is not None and out.flags.c_contiguous and not any(np.may_share_memory(array, out) for array in inputs)
    result: Array = out if direct else np.empty(shape, program.output)
    if inputs[0].size and result.size:
        sources = list(map(InMemory, inputs))
        evaluation = Evaluation(uncut(program, whole)[0], volume, sources, runtime)
        if _is_one_block(evaluation, runtime, whole):
            is_small = not isinstance(runtime.device, Gpu) and inputs[0].size < _LEAST_SHARED
            with contextlib.nullcontext(1) if is_small else free_cores() as threads:
                evaluation.compute_block(whole, result, threads)
        else:
            parts = cut_into_parts(program, volume, [own.dtype for own in inputs], marked, whole)
            evaluation = Evaluation(parts[-1], volume, with_kept_values(parts, volume, sources, axes, runtime), runtime)
            evaluation.compute(whole, result)
    if out is None or direct:
        return result
    out[...] = result
    return out


def _bound_to_whole_arrays(program: Program, inputs: Sequence[Array], target: Slab) -> Call:
    """The program, bound to CuPy arrays like these."""
    volume = inputs[0].shape
    runtime = get_runtime("cuda")
    wholes = [Region.whole(own.shape) for own in inputs]
    regions = program.input_regions(target.region, volume)
    if all(region.intersection(whole) == region for region, whole in zip(regions, wholes)):
        return executor.bind(program, runtime, volume, list(map(Slab, wholes, map(Layout.of, inputs))), target)

    def run(*arrays: Array) -> None:
        pieces = list(map(wrapped_part, arrays[:-1], regions))
        executor.launch(program, runtime, volume, pieces, regions, target.region, arrays[-1])

    return run


def _extent(layout: Layout) -> tuple[int, int]:
    """The bytes that an array covers, relative to its first element."""
    spans = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides)]
    return sum(min(0, span) for span in spans), sum(max(0, span) for span in spans) + layout.dtype.itemsize


def bind_on_gpu(program: Program, x: Array, out: Array | None, *extras: Array) -> BoundCall:
    """A function for CuPy arrays laid out as these are. It works on the current stream, and doesn't wait.

    Each extra input has the shape of its grid.
    """
    import cupy

    whole = Region.whole(program.output_grid(x.shape).shape)
    shape = program.result_shape(whole.shape)
    dtype = program.output
    index = x.data.device_id
    if out is not None:
        _check_out(program, shape, out, cupy.ndarray)
    if not x.size:
        return lambda _, out, *extras: cupy.empty(shape, dtype) if out is None else out
    target = Layout.contiguous(shape, dtype) if out is None else Layout.of(out)
    with x.device:
        operation = _bound_to_whole_arrays(program, (x, *extras), Slab(whole, target))
    source_low, source_high = _extent(Layout.of(x))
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
