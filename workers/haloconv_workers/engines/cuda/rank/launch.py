"""What the launches of all rank kernels share. The dtypes mirror the structs in rank_keys.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import RankMethod, Scheme
from haloconv_workers.core.rank_problem import MAXIMUM, RankProblem
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.cuda.frame import DIVISOR, Frame, Struct, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit, launch_seconds
from haloconv_workers.cuda.runtime import CudaRuntime, on_cuda

_KEYS = struct(("flip", "u8"), ("nodata", "u8"), ("holes_first", "u8"), ("cval", "u8"))
_BOXES = struct(("across", DIVISOR), ("down", DIVISOR), ("per_sheet", DIVISOR))
_UNUSED_REAL = np.dtype(np.float32)
"""frame.cuh asks for a type of arithmetic, although the rank kernels do none."""

_INTEGER_LANES = 64
"""The integer instructions that a multiprocessor starts in a cycle."""
_FIRST_PACKING_CAPABILITY = 90
"""From this compute capability on, one instruction takes the minima of two pairs of 16-bit keys."""

_PRESERVE_BOX = (1, 8, 128)


def rank_unit(file: str, problem: RankProblem, **macros: int | str) -> Unit:
    """A kernel's unit. Signed and unsigned integers share it, and so do all modes but the constant one."""
    holes = "NAN_HOLES" if problem.dtype.kind == "f" else "NO_HOLES" if problem.nodata is None else "NODATA_HOLES"
    size = problem.dtype.itemsize
    has_constant = int(problem.boundary.has_constant)
    return Unit.of(
        file, np.dtype(f"u{size}"), _UNUSED_REAL, KEY_BYTES=size, HOLES=holes, CONSTANT=has_constant, **macros
    )


def keys_a_word(gpu: Gpu, problem: RankProblem) -> int:
    """The macro PACKED of rank_tile.cuh."""
    return 2 if problem.dtype.itemsize <= 2 and gpu.capability >= _FIRST_PACKING_CAPABILITY else 1


def word_bytes(problem: RankProblem) -> int:
    """The size of a word in a tile."""
    return max(4, problem.dtype.itemsize)


def pack_keys(problem: RankProblem, *, as_minimum: bool = False) -> Struct:
    """The order of the keys. With `as_minimum`, the least key of a window stands for the problem's extreme."""
    dtype = problem.dtype
    width = 8 * dtype.itemsize

    def bits(value: float) -> int:
        return int(np.array(value, dtype).view(f"u{dtype.itemsize}"))

    flip = 1 << width - 1 if dtype.kind == "i" else 0
    if as_minimum and problem.percent == MAXIMUM:
        flip ^= (1 << width) - 1
    nodata = 0 if problem.nodata is None else bits(problem.nodata) ^ flip
    holes_first = as_minimum and problem.hole_rule == "propagate"
    return record(_KEYS, flip, nodata, holes_first, bits(problem.boundary.cval) if problem.boundary.has_constant else 0)


def rank_table(problem: RankProblem) -> NDArray[np.int32]:
    """The rank for each number of valid values in a window, or -1 if the result is a hole."""
    ranks = problem.ranks()
    if problem.hole_rule == "propagate":
        ranks[:-1] = -1
    return ranks


class OutputBoxes(NamedTuple):
    """Divides the target among thread blocks, each of which owns a box of outputs."""

    frame: Frame
    shape: Shape
    """The box's length along z, y and x."""

    @property
    def counts(self) -> Shape:
        return tuple(ceil_div(dim.size, length) for dim, length in zip(self.frame.dims, self.shape))

    @property
    def blocks(self) -> int:
        return math.prod(self.counts) * self.frame.sheets

    def seconds(self, gpu: Gpu, problem: RankProblem, instructions: float) -> float:
        """The time of a launch whose thread blocks each take as long as this many integer instructions."""
        traffic = 2 * problem.target.nbytes
        seconds = launch_seconds(gpu, traffic, self.blocks, instructions * gpu.lanes / _INTEGER_LANES)
        return seconds + problem.target.size * self.frame.stride_seconds

    def launcher(self, runtime: CudaRuntime, kernel: Kernel, keys: Struct, *more: Any) -> Operation:
        """The launch of a kernel, whose parameters after the keys are `more`."""
        _, down, across = self.counts
        boxes = record(_BOXES, divisor(across), divisor(down), divisor(math.prod(self.counts)))
        return runtime.launcher(kernel, self.blocks, self.frame.pack(_UNUSED_REAL), boxes, keys, *more)


def _bind_preserving(
    problem: RankProblem, boxes: OutputBoxes, bind: Callable[[CudaRuntime], Operation], runtime: CudaRuntime
) -> Operation:
    interpolate = bind(runtime)
    kernel = Kernel(rank_unit("rank_preserve.cu", problem), "rank_preserve", _PRESERVE_BOX[2])
    copy_holes = boxes.launcher(runtime, kernel, pack_keys(problem))

    def run(source: Array, target: Array) -> None:
        interpolate(source, target)
        copy_holes(source, target)

    return run


class Launches(NamedTuple):
    """Launches that solve a problem, except that they take `preserve` for `interpolate`."""

    detail: str
    seconds: float
    bind: Callable[[CudaRuntime], Operation]
    scratch: int = 0

    def scheme(self, method: RankMethod, gpu: Gpu, problem: RankProblem) -> Scheme:
        """The scheme of these launches. For `preserve`, one more launch copies the source's holes."""
        if problem.hole_rule != "preserve" or not problem.may_have_holes:
            return Scheme(method, self.detail, self.seconds, self.scratch, on_cuda(self.bind))
        axes = problem.stencil.axes
        centre = Stencil(axes, (0,) * len(axes), [np.ones(1)] * len(axes))
        boxes = OutputBoxes(Frame.of(problem._replace(stencil=centre)).filled(), _PRESERVE_BOX)
        seconds = self.seconds + boxes.seconds(gpu, problem, 0)
        return Scheme(method, self.detail, seconds, self.scratch, on_cuda(_bind_preserving, problem, boxes, self.bind))
