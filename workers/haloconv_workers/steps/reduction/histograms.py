"""The phases of an exact percentile of many voxels. Each round finds one more digit of the percentile's key.

A round counts each cell's keys by that digit, merges those histograms, and looks the percentile's rank up there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.boxes import between, percentile_position
from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.summaries import Digit
from haloconv_workers.cpu.summaries import COUNTED_AT_ONCE, count_digits, merge_histograms
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.cuda.summaries import bind_histograms
from haloconv_workers.steps.base import Call
from haloconv_workers.steps.reduction.cells import CellStep

_COUNT = np.dtype(np.uint64)
_BYTES_A_VALUE = 56
"""The CPU's temporaries for each value that it counts at once: copies, keys, masks and indices."""


@dataclass(frozen=True)
class _DigitStep(CellStep):
    digit: Digit

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return _COUNT


@dataclass(frozen=True)
class TakeHistograms(_DigitStep):
    """Each cell's histogram of a digit. For any digit but the first, a second source has the histograms' start."""

    @property
    def fields(self) -> tuple[int, int]:
        return 1, self.digit.fields

    def _converts(self, source: Layout) -> bool:
        """Tell if the kernel needs a copy of the source in the digit's dtype."""
        return Digit.all_of(source.dtype)[0].dtype != self.digit.dtype

    def _bind_counting(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        if not isinstance(runtime, CudaRuntime):
            return functools.partial(count_digits, factors=self.factors, digit=self.digit)
        converts = self._converts(source)
        read = Layout.contiguous(source.shape, self.digit.dtype) if converts else source
        launch = bind_histograms(runtime.launcher, self.factors, read, target, self.axis, self.digit)
        return lambda x, out: launch(x.astype(read.dtype, order="C") if converts else x, out[0])

    def bind_cells(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        count = self._bind_counting(runtime, source, target)
        corners = 0, *(slice(None, None, factor) for factor in self.factors)

        def run(x: Array, *arrays: Array) -> None:
            *starts, out = arrays
            out[...] = 0
            if starts:
                out[-1] = starts[0][corners]
            count(x[0], out)

        return run

    def scratch_bytes(self, device: Device, source: Layout, target: Layout) -> int:
        if device.kind == "cuda":
            return source.size * self.digit.dtype.itemsize if self._converts(source) else 0
        return _BYTES_A_VALUE * COUNTED_AT_ONCE


@dataclass(frozen=True)
class MergeHistograms(_DigitStep):
    """The histogram of each box of cells."""

    @property
    def fields(self) -> tuple[int, int]:
        return self.digit.fields, self.digit.fields

    def bind_cells(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        return functools.partial(merge_histograms, runtime.xp, factors=self.factors, digit=self.digit)

    def scratch_bytes(self, device: Device, source: Layout, target: Layout) -> int:
        return source.nbytes


@dataclass(frozen=True)
class FromHistogram(_DigitStep):
    """The start of the next digit's histograms, or after the last digit the percentile itself."""

    percent: float | None
    """None stands for the median."""
    dtype: DType
    """The percentile's dtype."""

    @property
    def fields(self) -> tuple[int, int]:
        return self.digit.fields, 1

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return _COUNT if self.digit.shift else self.dtype

    def _looked_up(self, histogram: Array) -> float:
        digit = self.digit
        start = int(histogram[-1])
        ends = np.cumsum(histogram[: digit.counts].astype(np.int64))
        if not ends[-1]:
            return start if digit.shift else math.nan
        rank, share = percentile_position(ends[-1], self.percent)
        low_bin, high_bin = (np.searchsorted(ends, [rank, rank + 1], "right") - 1).tolist()

        def key(bin_number: int) -> int:
            # An FFT may round a value differently in two rounds, and so move the rank just beyond the bins.
            return start + (min(max(bin_number, 0), digit.bins - 1) << digit.shift)

        if digit.shift:
            return key(low_bin)
        low = key(low_bin)
        high = int(~histogram[-2]) if high_bin == digit.bins else key(high_bin)
        values = np.array([digit.value(low), digit.value(high if share else low)])
        return float(between(values[0], values[1], share, self.percent))

    def bind_cells(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        def run(histograms: Array, out: Array) -> None:
            results = np.empty(target.shape, target.dtype)
            for position in np.ndindex(target.shape):
                histogram = runtime.xp.ascontiguousarray(histograms[(slice(None), *position)])
                results[position] = self._looked_up(runtime.download(histogram))
            out[0] = runtime.upload(results)

        return run

    def scratch_bytes(self, device: Device, source: Layout, target: Layout) -> int:
        return 3 * self.digit.fields * _COUNT.itemsize + target.nbytes
