"""The shapes of FFT that a thread block can do, and the order in which they leave frequencies. See section.cuh."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import ceil_div, even_share, round_up
from haloconv_workers.core.stencil import Weights
from haloconv_workers.cuda.frame import DIVISOR, Dim, Frame, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit

REGISTERS = 128
_PATCHES = struct(("across", DIVISOR), ("pairs", DIVISOR), ("count", "u4"), ("step_y", "i4"), ("step_x", "i4"))
_FLOAT = np.dtype(np.float32)


class Section(NamedTuple):
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def holds(self, frame: Frame) -> bool:
        return frame.y.taps <= self.rows and frame.x.taps <= self.columns

    def kernel(self, file: str, name: str, source: DType) -> Kernel:
        unit = Unit.of(file, source, _FLOAT, NY=self.rows, NX=self.columns)
        return Kernel(unit, name, self.size // 32, 8 * (self.size // 32 * 33 + self.columns + self.rows))

    def order(self) -> NDArray[np.intp]:
        """For each value that a section's FFT leaves, as [register][thread], its flat index in natural order."""
        ry = max(1, self.rows // 32)
        r1 = 32 // ry
        r2 = self.columns // r1
        register, thread = np.indices((32, self.size // 32))
        line = thread // r2
        position = thread % r2 * 32 + register
        ky = line + 32 * (position // self.columns)
        kx = position // r2 % r1 + r1 * (position % r2)
        index: NDArray[np.intp] = (ky * self.columns + kx).ravel()
        return index

    def spectrum(self, weights: Weights, planes: int = 1) -> NDArray[np.complex64]:
        """The multiplier for z, y, x weights, scaled, as [plane][register][thread] in the kernels' order."""
        sections = np.fft.fft2(weights, self).reshape(len(weights), -1)[:, self.order()]
        values = np.conj(np.fft.fft(sections, planes, axis=0)) / (planes * self.size)
        if planes > 1:
            position = np.arange(planes)
            share = planes // 32
            values = values[position // share + 32 * (position % share)]
        return values.astype(np.complex64)


ROW = Section(1, 1024)
PLANES = tuple(
    Section(*shape) for shape in ((128, 128), (64, 128), (128, 64), (64, 64), (64, 256), (256, 64), (32, 128))
)


class Patches(NamedTuple):
    """How sections tile the y and x of one sheet."""

    step_y: int
    step_x: int
    down: int
    across: int

    @classmethod
    def of(cls, frame: Frame, section: Section) -> Patches:
        step_y = _step(frame.y, section.rows, 1)
        step_x = _step(frame.x, section.columns, 8)
        return cls(step_y, step_x, ceil_div(frame.y.size, step_y), ceil_div(frame.x.size, step_x))

    @property
    def pairs(self) -> int:
        return ceil_div(self.down * self.across, 2)

    def pack(self) -> Struct:
        return record(
            _PATCHES, divisor(self.across), divisor(self.pairs), self.down * self.across, self.step_y, self.step_x
        )


def _step(dim: Dim, length: int, multiple: int) -> int:
    """Outputs taken from each patch: a multiple that keeps stores aligned, where that adds no patch."""
    valid = length - dim.taps + 1
    return min(valid, round_up(even_share(dim.size, valid), multiple))
