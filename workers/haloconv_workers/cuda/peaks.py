"""Finds peaks with one kernel. See peaks.cu."""

from __future__ import annotations

import numpy as np

from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.peaks import PeakProblem
from haloconv_workers.core.region import Region, ceil_div, slab_shape
from haloconv_workers.cuda.frame import DIVISOR, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit
from haloconv_workers.cuda.runtime import CudaRuntime

_THREADS = 256
_VOXELS_A_THREAD = 4
_MOST_VOXELS = 1 << 30
"""The most voxels in one launch, so that their numbers fit a `Divisor`."""


def peaks_unit(source: DType, target: DType, ndim: int, row_axis: int | None = None) -> Unit:
    """The compiled form of the kernel for these dtypes."""
    macros = {"HAS_FLOATS": int(source.kind == "f"), "RANK": ndim, "ROW_AXIS": -1 if row_axis is None else row_axis}
    return Unit.of("peaks.cu", source, target, EACH=_VOXELS_A_THREAD, **macros)


def bind_peaks(runtime: CudaRuntime, problem: PeakProblem, source: Layout, target: Layout) -> Operation:
    """An operation that fills the target with the value of each peak, and with NaN elsewhere."""
    ndim = len(source.shape)
    kernel = Kernel(peaks_unit(source.dtype, target.dtype, ndim, problem.row_axis), "peaks", _THREADS)
    sides = runtime.spectra.get(
        (PeakProblem, problem.sides), lambda: runtime.constant(np.array(problem.sides, np.int32))
    )
    lists = ((name, "i8", (ndim,)) for name in ("sizes", "strides", "target_strides", "periods", "offset"))
    fields = struct(*lists, ("first_row", "i8"), ("least", "S8"), ("target_sizes", DIVISOR, (ndim,)), ("count", "u4"))
    row_axis = problem.row_axis
    launches = []
    for part in Region.whole(target.shape).split(slab_shape(target.shape, _MOST_VOXELS)):
        geometry = record(
            fields,
            source.shape,
            [stride // source.dtype.itemsize for stride in source.strides],
            [stride // target.dtype.itemsize for stride in target.strides],
            problem.periods,
            part.moved(problem.offset).start,
            0 if row_axis is None else problem.offset[row_axis],
            np.array(problem.least, target.dtype if source.dtype.kind == "f" else source.dtype).tobytes(),
            list(map(divisor, part.shape)),
            part.size,
        )
        blocks = ceil_div(part.size, _THREADS * _VOXELS_A_THREAD)
        launches.append((runtime.launcher(kernel, blocks, geometry), part.slices()))

    def run(x: Array, out: Array) -> None:
        for launch, written in launches:
            launch(x, out[written], sides)

    return run
