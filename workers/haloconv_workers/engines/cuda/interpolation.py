"""Launches the kernels that interpolate, and decides which voxels each thread takes. See interpolate.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.interpolation import SNAP, SlantedBlock, Taps
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import ceil_div
from haloconv_workers.cuda.frame import DIVISOR, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.cuda.runtime import CudaRuntime

MOST_VOXELS = 1 << 28
"""The most results of one launch. The numbers of its threads then fit a `Divisor`."""
_THREADS = 256
_REPEATS = 16
"""The number of lines that a thread fills."""

_DIGIT = struct(
    ("source_stride", "i8"),
    ("target_stride", "i8"),
    ("size", DIVISOR),
    ("layer", "i4"),
    ("column", "i4"),
    ("line", "i4"),
)
_STACK_AXIS = struct(("position", "f8", (3,)), ("size", "f8"), ("first", "f8"), ("last", "f8"), ("stride", "i8"))
_SLANT = struct(("axes", _STACK_AXIS, (2,)), ("shear", "f8"), ("target_start", "f8", (2,)))


class _ThreadAxis(NamedTuple):
    """One digit of a thread's number, with what each of its steps adds. Strides count elements."""

    size: int
    source_stride: int = 0
    target_stride: int = 0
    layer: int = 0
    column: int = 0
    line: int = 0


class _PackedWalk(NamedTuple):
    """The struct `Walk`, with the numbers that a launch needs of it."""

    packed: Struct
    digits: int
    blocks: int


def _strides(layout: Layout) -> list[int]:
    return [stride // layout.dtype.itemsize for stride in layout.strides]


def _walk(source: Layout, target: Layout, layer_axis: int | None, column_axis: int) -> _PackedWalk:
    """Number the threads in the target's order. The longest axis that is not interpolated has the lines."""
    digits = dict(enumerate(map(_ThreadAxis, target.shape, _strides(source), _strides(target))))
    others = [axis for axis in digits if axis not in (layer_axis, column_axis)]
    digits[column_axis] = digits[column_axis]._replace(source_stride=0, column=1)
    if layer_axis is not None:
        digits[layer_axis] = digits[layer_axis]._replace(source_stride=0, layer=1)
    lines = step = _ThreadAxis(1, line=1)
    if others:
        line_axis = max(others, key=target.shape.__getitem__)
        lines = digits[line_axis]._replace(line=1)
        apart = ceil_div(lines.size, _REPEATS)
        digits[line_axis] = lines._replace(size=apart)
        step = _ThreadAxis(_REPEATS, apart * lines.source_stride, apart * lines.target_stride, line=apart)
    fastest_first = list(digits.values())[::-1]
    threads = math.prod(digit.size for digit in fastest_first)
    counts = ((name, "i4") for name in ("line_step", "lines", "threads"))
    packed = record(
        struct(("digits", _DIGIT, (len(fastest_first),)), ("source_step", "i8"), ("target_step", "i8"), *counts),
        [(d.source_stride, d.target_stride, divisor(d.size), d.layer, d.column, d.line) for d in fastest_first],
        step.source_stride,
        step.target_stride,
        step.line,
        lines.size,
        threads,
    )
    return _PackedWalk(packed, len(fastest_first), ceil_div(threads, _THREADS))


def interpolation_unit(source: DType, target: DType, digits: int, keeps_planes: bool = True) -> Unit:
    """The compiled form of both kernels for these dtypes."""
    return Unit.of(
        "interpolate.cu", source, target,
        DIGITS=digits, THREADS=_THREADS, REPEATS=_REPEATS, SNAP=SNAP.hex(),
        HAS_FLOATS=int(source.kind == "f"), KEEPS_PLANES=int(keeps_planes),
    )  # fmt: skip


def bind_resample(runtime: CudaRuntime, taps: Taps, source: Layout, target: Layout) -> Operation:
    """An operation that fills the target by interpolating the source along one axis."""
    walk = _walk(source, target, None, taps.axis)
    kernel = Kernel(interpolation_unit(source.dtype, target.dtype, walk.digits), "resample", _THREADS)
    launch = runtime.launcher(kernel, walk.blocks, walk.packed)
    stride = _strides(source)[taps.axis]
    table = np.stack([taps.near * stride, taps.far * stride, taps.share.view(np.int64)], axis=1)

    def run(x: Array, out: Array) -> None:
        launch(x, out, runtime.upload(table))

    return run


def bind_deskew(runtime: CudaRuntime, block: SlantedBlock, source: Layout, target: Layout) -> Operation:
    """An operation that fills the target by interpolating between the skewed planes in the source."""
    slant = block.slant
    walk = _walk(source, target, *slant.axes)
    axes = [
        (position, size, start, start + source.shape[axis] - 1, _strides(source)[axis])
        for position, size, start, axis in zip((slant.plane, slant.column), slant.size, block.source_start, slant.axes)
    ]
    unit = interpolation_unit(source.dtype, target.dtype, walk.digits, slant.keeps_planes)
    geometry = record(_SLANT, axes, slant.shear, block.target_start)
    return runtime.launcher(Kernel(unit, "deskew", _THREADS), walk.blocks, walk.packed, geometry)
