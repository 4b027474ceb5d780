"""Fits arrays of any rank and strides to a kernel's three axes. The dtypes mirror the structs in frame.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.boundary import Mode
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType, Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import Shape
from haloconv_workers.core.row_weights import RowProblem
from haloconv_workers.core.stencil import Weights

Struct = NDArray[np.void]
"""One record, which a launch passes by value."""

MAX_UNITS = 2**31 - 1
"""Thread blocks in a launch, and whatever else a `Divisor` divides."""
_MAX_BATCH_AXES = 12


def struct(*fields: Any) -> DType:
    return np.dtype(list(fields), align=True)


def record(dtype: DType, *values: Any) -> Struct:
    """Plain bytes: a launch describes its arguments' fields anew each time, which takes 30 us for a frame."""
    return np.array([values], dtype).view(f"V{dtype.itemsize}")


DIVISOR = struct(("value", "u4"), ("magic", "u4"), ("shift", "u4"))
_AXIS = struct(
    *((name, "i8") for name in ("source_size", "target_size", "source_stride", "target_stride", "shift")),
    *(("below", "i8"), ("above", "i8"), ("slope", "i4"), ("constant", "i4")),
)
_BATCH_AXIS = struct(("source_stride", "i8"), ("target_stride", "i8"), ("size", DIVISOR), ("unused", "i4"))
_FRAME = struct(
    ("axes", _AXIS, 3), ("cval", "S8"), ("batch", _BATCH_AXIS, _MAX_BATCH_AXES), ("rank", "i4"), ("interleave", DIVISOR)
)


def divisor(value: int) -> tuple[int, int, int]:
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


class Dim(NamedTuple):
    """One axis of the arrays, or several batch axes merged. Strides count elements."""

    source_size: int = 1
    size: int = 1
    source_stride: int = 0
    target_stride: int = 0
    shift: int = 0
    taps: int = 1
    axis: int | None = None
    """Which of the stencil's axes this is."""
    mode: Mode = "nearest"

    def folds(self) -> tuple[int, int, int, bool]:
        """`below`, `above`, `slope` and `constant` of an Axis in frame.cuh."""
        n = self.source_size
        mode = self.mode
        if n == 1 or mode in ("nearest", "constant"):
            return 0, n - 1, 0, mode == "constant"
        return *{"reflect": (-1, 2 * n - 1, -1), "mirror": (0, 2 * n - 2, -1), "wrap": (n, -n, 1)}[mode], False


def _dims(source: Layout, target: Layout) -> list[Dim]:
    return [
        Dim(m, n, s // source.dtype.itemsize, t // target.dtype.itemsize)
        for m, n, s, t in zip(source.shape, target.shape, source.strides, target.strides)
    ]


def _merged(dims: Iterable[Dim]) -> list[Dim]:
    """Batch axes, fastest first, with those that continue each other in both arrays joined."""
    merged: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim.size > 1), key=lambda dim: abs(dim.target_stride)):
        last = merged[-1] if merged else None
        if last and dim[2:4] == (last.source_stride * last.size, last.target_stride * last.size):
            merged[-1] = last._replace(source_size=last.size * dim.size, size=last.size * dim.size)
        else:
            merged.append(dim)
    if len(merged) > _MAX_BATCH_AXES:
        raise JobError(
            f"The array has over {_MAX_BATCH_AXES} batch axes with gaps between them.", "Make it contiguous."
        )
    return merged


class Frame(NamedTuple):
    z: Dim
    y: Dim
    x: Dim
    batch: tuple[Dim, ...]
    cval: float

    @classmethod
    def of(cls, problem: Problem | RankProblem) -> Frame:
        """The filtered axes take x, y and z in the order of their strides."""
        dims = _dims(problem.source, problem.target)
        stencil = problem.stencil
        filtered = [
            dims[axis]._replace(shift=problem.shift[axis], taps=taps, axis=i, mode=problem.boundary.modes[axis])
            for i, (axis, taps) in enumerate(zip(stencil.axes, stencil.shape))
        ]
        filtered.sort(key=lambda dim: -abs(dim.target_stride))
        z, y, x = [Dim(), Dim(), *filtered][-3:]
        batch = _merged(dim for axis, dim in enumerate(dims) if axis not in stencil.axes)
        return cls(z, y, x, tuple(batch), problem.boundary.cval)

    @classmethod
    def of_rows(cls, problem: RowProblem) -> Frame:
        """The axis across the rows takes y, and the one along them x. The shifts are those of the weights' centre."""
        dims = [
            dim._replace(shift=shift, mode=mode)
            for dim, shift, mode in zip(_dims(problem.source, problem.target), problem.offset, problem.boundary.modes)
        ]
        x = Dim() if problem.column_axis is None else dims[problem.column_axis]
        batch = _merged(dim for axis, dim in enumerate(dims) if axis not in (problem.row_axis, problem.column_axis))
        return cls(Dim(), dims[problem.row_axis], x, tuple(batch), problem.boundary.cval)

    @classmethod
    def elementwise(cls, source: Layout, target: Layout) -> Frame:
        x, *batch = _merged(_dims(source, target)) or [Dim()]
        return cls(Dim(), Dim(), x, tuple(batch), 0.0)

    def filled(self) -> Frame:
        """Give free slots to batch axes, so that tiles are wide and their rows contiguous."""
        frame = self
        if frame.z.axis is None and frame.batch:
            fastest, *rest = frame.batch
            if fastest.size >= 32 and abs(fastest.target_stride) < abs(frame.x.target_stride):
                frame = Frame(frame.y, frame.x, fastest, tuple(rest), frame.cval)
        if frame.y == Dim() and frame.batch:
            longest = max(range(len(frame.batch)), key=lambda i: frame.batch[i].size)
            frame = frame._replace(y=frame.batch[longest], batch=frame.batch[:longest] + frame.batch[longest + 1 :])
        return frame

    @property
    def dims(self) -> tuple[Dim, Dim, Dim]:
        return self.z, self.y, self.x

    @property
    def taps(self) -> Shape:
        return self.z.taps, self.y.taps, self.x.taps

    @property
    def sheets(self) -> int:
        return math.prod(dim.size for dim in self.batch)

    @property
    def stride_seconds(self) -> float:
        """A rough cost, for each output, of warps that don't read and write neighbouring values."""
        return sum(0.9e-12 * (min(abs(stride), 32) - 1) for stride in self.x[2:4] if stride)

    def arrange(self, weights: Weights) -> Weights:
        """A stencil's dense weights as z, y, x."""
        return weights.transpose([dim.axis for dim in self.dims if dim.axis is not None]).reshape(self.taps)

    def pack(self, dtype: DType) -> Struct:
        """`dtype` is the kernel's Real."""
        with np.errstate(over="ignore"):
            cval = np.array(self.cval, dtype).tobytes()
        axes = [(*dim[:5], *dim.folds()) for dim in self.dims]
        padded = [*self.batch, *[Dim()] * _MAX_BATCH_AXES][:_MAX_BATCH_AXES]
        batch = [(dim.source_stride, dim.target_stride, divisor(dim.size), 0) for dim in padded]
        interleave = padded[0].size if abs(padded[0].target_stride) < abs(self.x.target_stride) else 1
        return record(_FRAME, axes, cval, batch, len(self.batch), divisor(interleave))
