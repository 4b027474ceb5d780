"""The tensor engine: separable weights as banded matrices on tensor cores. See tensor.cuh and tensor_sweep.cu."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import ceil_div
from haloconv_workers.cuda.frame import MAX_UNITS, Frame
from haloconv_workers.cuda.kernel import Kernel, Unit, launch_seconds
from haloconv_workers.cuda.runtime import on_cuda
from haloconv_workers.engines.cuda.separable import bind_pass, in_passes
from haloconv_workers.engines.cuda.tiles import Tiles, march_depth

_PRODUCT_CYCLES = {80: 8, 90: 6, 100: 6}
"""The cycles of one matrix product, by compute capability. Other cards lack tf32, or are too slow in it to gain."""
MOST_TAPS = 129
"""The weights along one axis that a pass can keep in registers."""
_MAX_REGISTERS = 255
_CONVERTING_REGISTERS = 16
_MAX_INDEX = 2**30
"""The kernel holds positions, and offsets within a row, in 32 bits."""

_COLUMNS = 128
"""The columns of a thread block, which has as many threads."""
_STEP_ROWS = 8
_STEPS = 2
_STAGE_ROWS = _STEPS * _STEP_ROWS
_STAGES_AHEAD = 3
_MOST_RESIDENT = 4

_SETUP_ROWS = 24
"""A thread block takes as long to split its weights as to filter this many rows."""
_OVERLAP = 5
"""The order of the norm in `launch_seconds`. Copies that start stages ahead hide most of the memory's time."""
_LEAST_GAIN = 1.1
"""The estimates are raised by this factor. Plain kernels that are as quick round less, and are quicker on holes."""


class _Bands(NamedTuple):
    """The sizes of the banded matrices for one pass. An axis with one tap has no weights."""

    taps_y: int
    taps_x: int

    @property
    def x_groups(self) -> int:
        """The groups of 16 source columns under 16 outputs."""
        return ceil_div(self.taps_x + 15, 16)

    @property
    def y_groups(self) -> int:
        """The groups of 8 source rows under 8 outputs."""
        return ceil_div(self.taps_y + 7, 8)

    @property
    def registers(self) -> int:
        """The registers that a thread needs for the weights, the running sums and the rest."""
        return 50 + (16 * self.x_groups + 16) * (self.taps_x > 1) + (12 * self.y_groups - 8) * (self.taps_y > 1)

    @property
    def pitch(self) -> int:
        """The values from one row of a stage to the next."""
        columns = _COLUMNS + 16 * (self.x_groups - 1)
        return columns // 32 * 32 + 16 if self.taps_x > 1 else columns + 4

    def step_cycles(self, gpu: Gpu) -> float:
        """The cycles that a multiprocessor spends on one step of one thread block."""
        product = _PRODUCT_CYCLES[gpu.capability]
        along_x = 8 * self.x_groups * product + 50 * (self.x_groups + 1)
        along_y = 4 * self.y_groups * product
        return 200 + along_x * (self.taps_x > 1) + along_y * (self.taps_y > 1)


def _fits(frame: Frame, bands: _Bands) -> bool:
    """Whether the kernel can make this pass."""
    is_flat = frame.z.axis is None and frame.x.target_stride == 1
    has_bands = all(1 < dim.taps <= MOST_TAPS for dim in frame.dims if dim.axis is not None)
    indices = frame.y.source_size, frame.y.size, frame.y.source_stride, frame.x.source_size * frame.x.source_stride
    return is_flat and has_bands and bands.registers <= _MAX_REGISTERS and max(map(abs, indices)) < _MAX_INDEX


def _one_pass(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    frame = Frame.of(problem).filled()
    bands = _Bands(frame.y.taps, frame.x.taps)
    if not _fits(frame, bands):
        return
    source = problem.source.dtype
    converts = source != problem.dtype
    ahead = 1 if converts else _STAGES_AHEAD
    shared = (ahead + 1) * _STAGE_ROWS * bands.pitch * problem.dtype.itemsize
    registers = min(_MAX_REGISTERS, bands.registers + converts * _CONVERTING_REGISTERS)
    resident = min(_MOST_RESIDENT, Kernel(Unit("", ()), "", _COLUMNS, shared).resident(gpu, registers))
    across = ceil_div(frame.x.size, _COLUMNS)
    depth = march_depth(frame.y.size, bands.taps_y + _SETUP_ROWS, across * frame.sheets, gpu.multiprocessors * resident)
    counts = 1, ceil_div(frame.y.size, depth), across
    blocks = counts[1] * across * frame.sheets
    if blocks > MAX_UNITS:
        return
    # The second line of macros is for sweep.cuh, which takes over where a sum isn't finite.
    unit = Unit.of(
        "tensor_sweep.cu", source, problem.dtype,
        TAPS=bands.taps_y, KX=bands.taps_x, STEPS=_STEPS, AHEAD=ahead, CONVERTS=int(converts), RESIDENT=resident,
        KY=1, TX=32, TY=4, RY=_STAGE_ROWS // 4, BANDS=1, SKIP_ZEROS=int(problem.stencil.nonzero < problem.stencil.size),
    )  # fmt: skip

    rows = depth + bands.taps_y - 1
    cycles = (ceil_div(rows, _STAGE_ROWS) * _STAGE_ROWS + _SETUP_ROWS) / _STEP_ROWS * bands.step_cycles(gpu)
    if blocks <= gpu.multiprocessors:
        # A thread block that is alone has no other to fill its waits.
        cycles *= 1.5
    traffic = problem.target.size * (source.itemsize * rows / depth + problem.dtype.itemsize)
    seconds = launch_seconds(gpu, traffic, blocks, cycles * gpu.lanes, _OVERLAP)
    seconds += problem.target.size * frame.stride_seconds
    detail = f"strips of {depth}x{_COLUMNS}"
    tiles = Tiles(Kernel(unit, "tensor_sweep", _COLUMNS, shared), counts, depth, blocks, _LEAST_GAIN * seconds, detail)
    yield Scheme("tensor", detail, tiles.seconds, 0, on_cuda(bind_pass, problem, frame, tiles))


def schemes(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    if gpu.capability in _PRODUCT_CYCLES and problem.dtype == np.float32:
        yield from in_passes(gpu, problem, "tensor", _one_pass)
