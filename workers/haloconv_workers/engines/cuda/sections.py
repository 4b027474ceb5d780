"""The shapes of FFT that a thread block can do, and the order in which they leave frequencies. See section.cuh."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import ceil_div, even_share, round_up
from haloconv_workers.core.stencil import Weights
from haloconv_workers.cuda.frame import DIVISOR, Frame, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.engines.cuda.guard import LEVELS_BYTES

REGISTERS = 128
_PATCHES = struct(("count", DIVISOR), ("across", DIVISOR), ("pitch", DIVISOR), ("step_y", "i4"), ("step_x", "i4"))
_ALIGNMENT = 8
"""Values in a sector of the GPU's memory."""
_LONGEST_STRIP = 1 << 30
_LEAST_SAVING = 0.98
_WIDEST_END_TO_END = 1024
"""A patch on two bands carries rounding errors from one side of the array to the other."""
_CACHED_VALUES = 1 << 15
"""The host transforms this many along z at a time, which stay in a core's cache."""
_FLOAT = np.dtype(np.float32)


class Section(NamedTuple):
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def patch(self) -> tuple[int, int]:
        """The real values that it holds."""
        return (1, 2 * self.columns) if self.rows == 1 else (2 * self.rows, self.columns)

    def holds(self, frame: Frame) -> bool:
        rows, columns = self.patch
        return frame.y.taps <= rows and frame.x.taps <= columns

    def kernel(self, name: str, source: DType) -> Kernel:
        unit = Unit.of(f"{name}.cu", source, _FLOAT, NY=self.rows, NX=self.columns)
        threads = self.size // 32
        return Kernel(unit, name, threads, 8 * (threads * 33 + self.columns + self.rows) + threads // 32 * LEVELS_BYTES)

    def order(self) -> NDArray[np.intp]:
        """For each value that a section's FFT leaves in device memory, its flat index in natural order."""
        ry = max(1, self.rows // 32)
        r1 = 32 // ry
        r2 = self.columns // r1
        register, thread = np.indices((32, self.size // 32))
        line = thread // r2
        position = thread % r2 * 32 + register
        ky = line + 32 * (position // self.columns)
        kx = position // r2 % r1 + r1 * (position % r2)
        index: NDArray[np.intp] = (ky * self.columns + kx).reshape(16, 2, -1).swapaxes(1, 2).ravel()
        return index

    def spectrum(self, weights: Weights, planes: int = 1) -> NDArray[np.complex64]:
        """The multiplier for z, y, x weights, scaled, as [plane][section] in the kernels' order."""
        long, short = (2, 1) if self.rows == 1 else (1, 2)
        length = self[long - 1]
        # Frequency k - 1/4 of the section is frequency 4 k - 1 of a transform four times as long.
        twisted = np.fft.fft(weights, 4 * length, long).take(4 * np.arange(length) - 1, long)
        sections = np.fft.fft(twisted, self[short - 1], short).reshape(len(weights), -1)[:, self.order()]
        position = np.arange(planes)
        share = max(1, planes // 32)
        along_z = position // share + 32 * (position % share)
        values = np.empty((planes, self.size), np.complex64)
        width = _CACHED_VALUES // planes
        for first in range(0, self.size, width):
            part = slice(first, first + width)
            values[:, part] = np.fft.ifft(np.conj(sections[:, part]) / self.size, planes, axis=0)[along_z]
        return values


ROW = Section(1, 1024)
PLANES = tuple(
    Section(*shape) for shape in ((128, 128), (64, 128), (64, 64), (64, 256), (256, 64), (32, 128), (32, 256))
)


class Patches(NamedTuple):
    """How patches tile the y and x of one sheet. See the struct of this name in section.cuh."""

    strips: int
    across: int
    pitch: int
    step_y: int
    step_x: int

    @classmethod
    def of(cls, frame: Frame, section: Section) -> Patches:
        rows, columns = section.patch
        step_y = _step(frame.y.size, rows - frame.y.taps + 1, 1)
        bands = ceil_div(frame.y.size, step_y)

        def covering(strips: int, length: int, pitch: int) -> Patches:
            step_x = _step(length, columns - frame.x.taps + 1, _ALIGNMENT)
            return cls(strips, ceil_div(length, step_x), pitch, step_y, step_x)

        apart = covering(bands, frame.x.size, _LONGEST_STRIP)
        if frame.x.size > _WIDEST_END_TO_END:
            return apart
        pitch = round_up(frame.x.size + frame.x.taps - 1, _ALIGNMENT)
        end_to_end = covering(1, (bands - 1) * pitch + frame.x.size, pitch)
        is_worthwhile = end_to_end.total < _LEAST_SAVING * apart.total and bands * pitch < _LONGEST_STRIP
        return end_to_end if is_worthwhile else apart

    @property
    def total(self) -> int:
        return self.strips * self.across

    def pack(self) -> Struct:
        return record(_PATCHES, *map(divisor, (self.total, self.across, self.pitch)), self.step_y, self.step_x)


def _step(length: int, most: int, multiple: int) -> int:
    """Outputs taken from each patch: a multiple that keeps stores aligned, where that adds no patch."""
    return min(most, round_up(even_share(length, most), multiple))
