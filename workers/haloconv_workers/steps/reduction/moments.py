"""The phases of a sum, a mean and a standard deviation: take each cell's moments, merge them, and read the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.summaries import SPREAD_FIELDS, SUM_FIELDS
from haloconv_workers.cpu.boxes import SLAB_VALUES
from haloconv_workers.cpu.summaries import merge_moments, take_moments
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.cuda.summaries import bind_moments
from haloconv_workers.steps.base import Call
from haloconv_workers.steps.reduction.cells import CellStep

_BYTES_A_VALUE = 28
"""The CPU's temporaries for each value of a slab: masks, a copy without holes, the differences and their sums."""
_MERGING_COPIES = 1.5
"""The temporaries of a merge, as a multiple of the summaries that it reads."""


@dataclass(frozen=True)
class TakeMoments(CellStep):
    """The moments of each cell's valid voxels."""

    count: int
    """The number of fields."""
    dtype: DType

    @property
    def fields(self) -> tuple[int, int]:
        return 1, self.count

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return self.dtype

    def bind_cells(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        if not isinstance(runtime, CudaRuntime):
            return lambda x, out: take_moments(x[0], out, self.factors)
        launch = bind_moments(runtime.launcher, self.factors, source, target, self.axis, self.count)
        return lambda x, out: launch(x[0], out[0])

    def scratch_bytes(self, device: Device, source: Layout, target: Layout) -> int:
        return 0 if device.kind == "cuda" else _BYTES_A_VALUE * min(source.size, SLAB_VALUES)

    def of_constants(self, values: Sequence[float]) -> float | None:
        return 0.0 if math.isnan(values[0]) else None


@dataclass(frozen=True)
class MergeMoments(CellStep):
    """The moments of each box of cells."""

    count: int
    """The number of fields."""

    @property
    def fields(self) -> tuple[int, int]:
        return self.count, self.count

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return sources[0].newbyteorder("=")

    def bind_cells(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        return functools.partial(merge_moments, runtime.xp, factors=self.factors)

    def scratch_bytes(self, device: Device, source: Layout, target: Layout) -> int:
        return int(_MERGING_COPIES * source.nbytes)


@dataclass(frozen=True)
class FromMoments(CellStep):
    """The statistic that each summary stands for. Without a valid voxel, a sum is 0 and the others are NaN."""

    statistic: Literal["sum", "mean", "std"]
    dtype: DType

    @property
    def fields(self) -> tuple[int, int]:
        return SPREAD_FIELDS if self.statistic == "std" else SUM_FIELDS, 1

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return self.dtype

    def bind_cells(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        xp = runtime.xp

        @np.errstate(invalid="ignore", over="ignore", divide="ignore")
        def run(moments: Array, out: Array) -> None:
            if self.statistic == "std":
                count, _, differences, squares = moments
                out[0] = xp.sqrt(xp.maximum(squares - differences * (differences / count), 0) / count)
            else:
                count, total = moments
                out[0] = total if self.statistic == "sum" else total / count

        return run

    def scratch_bytes(self, device: Device, source: Layout, target: Layout) -> int:
        return source.nbytes
