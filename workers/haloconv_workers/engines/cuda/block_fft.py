"""The block FFT engine, in float32: our own FFTs in registers and shared memory.

1-D and 2-D weights that fit a section take one kernel. Larger and 3-D weights take three passes: sections, columns
along z, and sections back. There, 2-D weights use rows as sections, and their y becomes z.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Finish, Problem, Scheme
from haloconv_workers.core.region import ceil_div, even_share
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.cuda.frame import DIVISOR, MAX_UNITS, Dim, Frame, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import LAUNCH_SECONDS, Kernel, Unit, launch_seconds
from haloconv_workers.cuda.runtime import CudaRuntime, on_cuda
from haloconv_workers.engines.cuda import guard
from haloconv_workers.engines.cuda.finish import FinishedStore
from haloconv_workers.engines.cuda.sections import PLANES, REGISTERS, ROW, Patches, Section
from haloconv_workers.engines.rounding import least_level

_BATCH = struct(("patches", DIVISOR), ("first", "u4"), ("planes", "u4"))
_COLUMNS = struct(
    ("segments", DIVISOR), ("patches", DIVISOR), ("step", "i4"), ("planes_in", "i4"), ("planes_out", "i4"),
    ("shift", "i4"), ("folds", "i4", 3),
)  # fmt: skip
_FLOAT = np.dtype(np.float32)
_COMPLEX = np.dtype(np.complex64)

_MAX_LENGTH = 2**28 - 1
"""The kernels hold lengths, and strides in bytes, in 32 bits."""
_COLUMN_SHAPES = ((32, 128), (64, 64), (128, 32), (256, 32), (256, 16), (512, 16), (1024, 16))
"""Planes and neighbouring frequencies that one thread block of the middle pass takes."""
_MAX_SPECTRUM_BYTES = 128 << 20
_Binder = Callable[[CudaRuntime, FinishedStore], Operation]


class _Geometry(NamedTuple):
    problem: Problem
    frame: Frame
    section: Section

    @property
    def patches(self) -> Patches:
        return Patches.of(self.frame, self.section)

    @property
    def total(self) -> int:
        """Patches in all sheets."""
        return self.patches.total * self.frame.sheets

    def kernel(self, name: str) -> Kernel:
        return self.section.kernel(name, self.problem.source.dtype)

    def spectrum(self, runtime: CudaRuntime, stencil: Stencil, planes: int) -> functools.partial[Array]:
        """Looks the spectrum up on each call, so that the cache alone decides how long it lives."""
        frame = self.frame
        return functools.partial(
            runtime.spectra.get,
            (stencil.digest, "block", planes, *self.section, *(dim.axis for dim in frame.dims)),
            lambda: runtime.constant(self.section.spectrum(frame.arrange(stencil.dense), planes)),
        )


class _Planes(NamedTuple):
    """The planes that the first of three passes transforms, and how the second finds them. See columns.cu."""

    first: int
    length: int
    folds: tuple[int, int, int] = (-1, -1, 0)

    @classmethod
    def of(cls, frame: Frame) -> _Planes:
        """Those beyond a face are left out where they are zero, or repeat others that are transformed anyway."""
        z = frame.z
        start = z.shift
        stop = z.shift + z.size + z.taps - 1
        if z.mode == "constant":
            inside = range(max(start, 0), min(stop, z.source_size))
            return cls(inside.start, len(inside)) if frame.cval == 0 and inside else cls(start, stop - start)
        folds_once = -z.source_size < start and stop < 2 * z.source_size
        if folds_once and stop - start > z.source_size:
            return cls(0, z.source_size, z.folds()[:3])
        return cls(start, stop - start)


def _prefetch_distance(gpu: Gpu, kernel: Kernel) -> np.uint32:
    """Half of the thread blocks that run at once. On an H100, twice as far ahead is up to 9% slower."""
    return np.uint32(ceil_div(gpu.multiprocessors * kernel.resident(gpu, REGISTERS), 2))


def _finishing(geometry: _Geometry, bind: _Binder) -> Callable[[Runtime, Finish], Callable[..., None]] | None:
    """A scheme's `bind_finished`. The kernels know only one sheet of the formula's arrays."""
    problem, frame, section = geometry
    if frame.sheets > 1 or problem.others:
        return None

    def bind_finished(runtime: Runtime, finish: Finish) -> Callable[..., None]:
        assert isinstance(runtime, CudaRuntime)
        store = FinishedStore(finish, problem, frame, section == ROW)
        correlate = bind(runtime, store)
        return lambda source, *arrays: correlate(source, store.argument(runtime, arrays))

    return bind_finished


def _bind_fused(geometry: _Geometry, runtime: CudaRuntime, store: FinishedStore | None = None) -> Operation:
    kernel = geometry.kernel("block_fft")
    kernel = store.kernel(kernel) if store else kernel
    spectrum = geometry.spectrum(runtime, geometry.problem.stencil, 1)
    rule = guard.Rule.of(runtime, geometry.problem, geometry.frame, geometry.problem.stencil)
    placement = geometry.frame.pack(_FLOAT), geometry.patches.pack()
    launch = runtime.launcher(
        kernel, geometry.total, rule.packed, _prefetch_distance(runtime.device, kernel), *placement
    )

    # The kernel has only the addresses of the rule's arrays, so the function must hold the rule.
    def correlate(source: Array, target: Array, _rule: guard.Rule = rule) -> None:
        launch(source, target, spectrum(), least_level())

    return correlate


def _fused(gpu: Gpu, geometry: _Geometry) -> Iterator[Scheme]:
    problem, frame, section = geometry
    resident = geometry.kernel("block_fft").resident(gpu, REGISTERS)
    if resident and not problem.others and geometry.total <= MAX_UNITS // 2:
        traffic = problem.target.size * (problem.source.dtype.itemsize + 4)
        each = 245 if section == ROW else 145 + 50 / resident
        instructions = section.size * (each + (8 if section.columns < 128 else 0))
        seconds = launch_seconds(gpu, traffic, geometry.total, instructions)
        seconds += geometry.total * 2 * section.size * frame.stride_seconds
        detail = f"one kernel, patches of {section.patch[0]}x{section.patch[1]}"
        bind = functools.partial(_bind_fused, geometry)
        scratch = 8 * section.size + guard.rule_bytes(problem)
        yield Scheme("block_fft", detail, seconds, scratch, on_cuda(bind), _finishing(geometry, bind))


def _bind_passes(
    geometry: _Geometry,
    columns: Kernel,
    length: int,
    batch: int,
    runtime: CudaRuntime,
    store: FinishedStore | None = None,
) -> Operation:
    problem, frame, section = geometry
    planes_out = frame.z.size
    transformed = _Planes.of(frame)
    planes_in = transformed.length
    step = even_share(planes_out, length - frame.z.taps + 1)
    segments = ceil_div(planes_out, step)
    loaded = frame._replace(z=frame.z._replace(shift=transformed.first))
    rules = [guard.Rule.of(runtime, problem, frame, stencil) for stencil in problem.stencils]
    spectra = [geometry.spectrum(runtime, stencil, length) for stencil in problem.stencils]

    there = geometry.kernel("forward_sections")
    back = geometry.kernel("inverse_sections")
    back = store.kernel(back) if store else back

    def placement(frame: Frame, first: int, patches: int, planes: int) -> tuple[Struct, ...]:
        return frame.pack(_FLOAT), geometry.patches.pack(), record(_BATCH, divisor(patches), first, planes)

    batches = []
    for first in range(0, geometry.total, batch):
        patches = min(batch, geometry.total - first)
        shape = record(
            _COLUMNS,
            divisor(segments),
            divisor(patches),
            step,
            planes_in,
            planes_out,
            frame.z.shift - transformed.first,
            transformed.folds,
        )
        along_z = runtime.launcher(columns, segments * patches * section.size * length // (32 * columns.threads), shape)
        ahead = _prefetch_distance(runtime.device, there)
        forward = runtime.launcher(there, patches * planes_in, *placement(loaded, first, patches, planes_in), ahead)
        stored = placement(frame, first, patches, planes_out)
        inverses = [runtime.launcher(back, patches * planes_out, rule.packed, *stored) for rule in rules]
        batches.append((forward, along_z, inverses))

    # The kernels have only the addresses of the rules' arrays, so the function must hold the rules.
    def correlate(source: Array, target: Array, dirty: Array, levels: Array, _rules: list[guard.Rule] = rules) -> None:
        before = runtime.empty((batch, planes_in, section.size), _COMPLEX)
        for forward, along_z, inverses in batches:
            forward(source, before, dirty, levels)
            for spectrum, inverse, out in zip(spectra, inverses, problem.each(target)):
                after = runtime.empty((batch, planes_out, section.size), _COMPLEX)
                along_z(before, after, spectrum())
                inverse(after, out, source, levels, least_level())
                del after

    if store:
        return lambda source, target: correlate(source, target, *guard.zeroed_marks(runtime, geometry.total))
    return guard.guarded(runtime, problem, geometry.total, correlate)


def _three_passes(gpu: Gpu, geometry: _Geometry) -> Iterator[Scheme]:
    problem, frame, section = geometry
    if not geometry.kernel("forward_sections").resident(gpu, REGISTERS):
        return
    patches = geometry.total
    planes_out = frame.z.size
    planes_in = _Planes.of(frame).length
    section_bytes = 8 * section.size
    patch_bytes = (planes_in + planes_out) * section_bytes
    batch = even_share(patches, max(1, gpu.scratch // patch_bytes))
    if patches > MAX_UNITS // 2:
        return
    half_fft = section.size * (30 + 3.5 * np.log2(section.size))
    there, back = (
        launch_seconds(
            gpu, problem.target.size * itemsize + patches * planes * section_bytes, patches * planes, half_fft
        )
        + patches * planes * section.size * frame.stride_seconds
        for itemsize, planes in ((problem.source.dtype.itemsize, planes_in), (4, planes_out))
    )
    count = len(problem.stencils)
    for length, width in _COLUMN_SHAPES:
        unit = Unit.of("columns.cu", problem.dtype, problem.dtype, NZ=length, WIDTH=width, FREQUENCIES=section.size)
        columns = Kernel(unit, "columns", length // 32 * width, 8 * length * (width + 1) if length > 32 else 0)
        spectrum_bytes = length * section_bytes
        if length < frame.z.taps or spectrum_bytes > _MAX_SPECTRUM_BYTES or not columns.resident(gpu, REGISTERS):
            continue
        blocks = ceil_div(planes_out, length - frame.z.taps + 1) * patches * section.size // width
        instructions = length * width * (50 + 7 * np.log2(length))
        batches = ceil_div(patches, batch)
        middle = launch_seconds(gpu, patches * patch_bytes + batches * spectrum_bytes, blocks, instructions)
        middle *= 1.05 + length / 2500
        seconds = (there + count * (middle + back) + 6 * batches * LAUNCH_SECONDS) * max(1, patch_bytes / gpu.scratch)
        scratch = batch * patch_bytes + count * spectrum_bytes + guard.mask_bytes(frame) + guard.rule_bytes(problem)
        shape = "x".join(str(n) for n in (length, *section.patch) if n > 1)
        bind = functools.partial(_bind_passes, geometry, columns, length, batch)
        detail = f"three passes, patches of {shape}"
        yield Scheme("block_fft", detail, seconds, scratch, on_cuda(bind), _finishing(geometry, bind))


def schemes(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    frame = Frame.of(problem)
    rank = len(problem.stencil.axes)
    lengths = (*frame.y[:4], *frame.x[:4])
    if problem.dtype != np.float32 or max(map(abs, lengths)) > _MAX_LENGTH or frame.z.size > _MAX_LENGTH:
        return
    for section in PLANES if rank > 1 else (ROW,):
        if section.holds(frame):
            yield from (_three_passes if rank == 3 else _fused)(gpu, _Geometry(problem, frame, section))
    if rank == 2 and ROW.holds(by_rows := frame._replace(z=frame.y, y=Dim())):
        yield from _three_passes(gpu, _Geometry(problem, by_rows, ROW))
