"""The batched cuFFT engine: overlap-save for weights of any size, in float32 or float64. See patches.cu."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import Shape, ceil_div, even_share
from haloconv_workers.cuda.frame import DIVISOR, Frame, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.cuda.runtime import STREAMS, CudaRuntime, Workspace, on_cuda
from haloconv_workers.engines.cuda import guard
from haloconv_workers.engines.patches import Costs, cheapest_patch, half_spectrum
from haloconv_workers.engines.rounding import least_level

_GRID = struct(("across", DIVISOR), ("down", DIVISOR), ("per_sheet", DIVISOR), ("step", "i4", 3))
_THREADS = 256
_SPAN = 2048
_COPIES = 4
"""A workspace holds the patches, their spectra, and at most as much again for each of its two plans."""
_BATCH_BYTES = 64 << 20
"""Larger batches are no faster."""
_BATCH_SECONDS = 12e-6
_HOST_SECONDS = 60e-6


def _bind(problem: Problem, patch: Shape, batch: int, runtime: CudaRuntime) -> Operation:
    frame = Frame.of(problem)
    stencil = problem.stencil
    pz, py, px = lengths = (1, 1, *patch)[-3:]
    steps = [n - dim.taps + 1 for n, dim in zip(lengths, frame.dims)]
    counts = [ceil_div(dim.size, step) for dim, step in zip(frame.dims, steps)]
    total = math.prod(counts) * frame.sheets
    geometry = (
        frame.pack(problem.dtype),
        record(_GRID, divisor(counts[2]), divisor(counts[1]), divisor(math.prod(counts)), steps),
    )
    unit = Unit.of("patches.cu", problem.source.dtype, problem.dtype, PZ=pz, PY=py, PX=px)
    spans = {"gather": pz * py * px, "multiply": pz * py * (px // 2 + 1), "scatter": pz * py * px}
    launchers = {
        patches: [
            runtime.launcher(
                Kernel(unit, name, _THREADS, _THREADS // 32 * guard.LEVELS_BYTES), patches * ceil_div(n, _SPAN)
            )
            for name, n in spans.items()
        ]
        for patches in {batch, total % batch or batch}
    }
    rule = guard.Rule.of(runtime, problem, frame, stencil, ceil_div(frame.y.taps * px, _SPAN) + 1)
    key = stencil.digest, "patch", patch, problem.dtype, *(dim.axis for dim in frame.dims)

    def make_spectrum() -> Array:
        values = half_spectrum(frame.arrange(stencil.dense), lengths) / math.prod(lengths)
        return runtime.constant(values.astype(np.result_type(problem.dtype, np.complex64)))

    def correlate(source: Array, target: Array, dirty: Array, levels: Array) -> None:
        spectrum = runtime.spectra.get(key, make_spectrum)

        def one_batch(index: int, space: Workspace) -> None:
            gather, multiply, scatter = launchers[min(batch, total - index * batch)]
            first = np.uint32(index * batch)
            gather(source, space.samples, dirty, levels, first, *geometry)
            space.forward()
            multiply(space.spectra, spectrum)
            space.inverse()
            scatter(space.samples, target, source, levels, least_level(), first, rule.packed, *geometry)

        runtime.transform_batches(patch, batch, problem.dtype, ceil_div(total, batch), one_batch)

    return guard.guarded(runtime, problem, total, correlate)


def schemes(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    frame = Frame.of(problem)
    itemsize = problem.dtype.itemsize
    dims = [dim for dim in frame.dims if dim.axis is not None]
    room = gpu.scratch // (STREAMS * _COPIES)
    # One read and write of a sample, unless float64 arithmetic is slower than that.
    crossing = 2 * itemsize / (0.87 * gpu.bandwidth)
    if itemsize == 8:
        crossing = max(crossing, 12 * gpu.double_ratio / (gpu.multiprocessors * gpu.lanes * gpu.clock))

    def crossings(n: int) -> float:
        """cuFFT's passes over the data for one axis, forward and back."""
        return 2.2 * (1 if n & (n - 1) == 0 else 1.3) * (1 if 32 <= n <= 1024 else 1.3 if n <= 4096 else 2.2)

    def patch_cost(samples: Costs, axes: Costs) -> Costs:
        cost: Costs = (
            samples * (crossing * (3.3 + axes) + frame.stride_seconds) * np.maximum(1, samples * itemsize / room)
        )
        return np.where(samples < 2**31, cost, np.inf)

    patch, seconds = cheapest_patch(tuple(d.size for d in dims), tuple(d.taps for d in dims), crossings, patch_cost)
    if math.isfinite(seconds):
        total = frame.sheets * math.prod(ceil_div(dim.size, n - dim.taps + 1) for dim, n in zip(dims, patch))
        patch_bytes = math.prod(patch) * itemsize
        batch = even_share(total, max(1, min(min(room, _BATCH_BYTES) // patch_bytes, ceil_div(total, STREAMS))))
        batches = ceil_div(total, batch)
        yield Scheme(
            "patch_fft",
            f"cuFFT, patches of {'x'.join(map(str, patch))}, {batch} a batch",
            seconds * frame.sheets + batches * _BATCH_SECONDS + _HOST_SECONDS,
            (min(STREAMS, batches) * _COPIES * batch + 1) * patch_bytes
            + guard.mask_bytes(frame)
            + guard.rule_bytes(problem),
            on_cuda(_bind, problem, patch, batch),
        )
