"""Breaks a statistic along whole axes into phases, each of which reads a bounded box for each of its results.

The boxes follow from the volume's shape alone, so a result doesn't depend on the blocks::

    max, min            voxels -> extremes of cells -> extremes of those -> ...
    sum, mean, std      voxels -> moments of cells -> merged -> ... -> result
    median, percentile  voxels -> result, if one box holds them all. Otherwise, once for each digit:
                        voxels -> histograms of cells -> merged -> ... -> the digit
    mad                 the median of the voxels' distances from their median
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.summaries import SPREAD_FIELDS, SUM_FIELDS, Digit
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.binning import Bin
from haloconv_workers.steps.broadcast import Broadcast
from haloconv_workers.steps.pointwise import PointwiseStep, Scalar
from haloconv_workers.steps.reduction.histograms import FromHistogram, MergeHistograms, TakeHistograms
from haloconv_workers.steps.reduction.moments import FromMoments, MergeMoments, TakeMoments

Statistic = Literal["max", "min", "sum", "mean", "std", "median", "mad", "percentile"]

SOURCE = -1
"""The number by which a phase names the voxels that are reduced."""

CELL_SIDE = 64
"""The longest side of a cell of extremes or moments. A block holds whole cells, and a job stores each one's summary."""
CELL_WIDTH = 256
"""The same along the array's last axis, where longer runs are read faster."""
CELL_VOXELS = 1 << 16
"""The most voxels in such a cell. A GPU needs many cells in a block."""
MERGED_SIDE = 256
"""The most summaries along one axis that are merged at once."""
BOX_VALUES = 1 << 22
"""The most values that are sorted at once, counted into one histogram, or merged into one summary."""
_UNSTORED_VALUES = 16
"""A result that is made from more values than this is stored, so that an output's large chunks need no huge blocks."""


class Phase(NamedTuple):
    step: Step
    sources: tuple[int, ...]
    """The numbers of earlier phases, or `SOURCE`."""
    grid: GridMap
    """How the phase's result lies on the reduced voxels."""
    is_stored: bool = False
    """True if a job must store the result before any later step reads it."""


@dataclass(frozen=True)
class Distance(PointwiseStep):
    """The absolute difference of two sources."""

    dtype: DType

    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        return [Scalar(abs(sources[0].real - sources[1].real))]

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return self.dtype


def even_box(lengths: Shape, longest: Sequence[int], most: int) -> Shape:
    """A box of at most so many values. Each side is a power of two or a whole length, and the shortest is doubled."""
    sides = [1] * len(lengths)
    while short := [axis for axis, side in enumerate(sides) if side < min(lengths[axis], longest[axis])]:
        axis = min(reversed(short), key=sides.__getitem__)
        doubled = min(lengths[axis], 2 * sides[axis])
        if math.prod(sides) // sides[axis] * doubled > most:
            break
        sides[axis] = doubled
    return tuple(sides)


class PhaseList:
    """Collects the phases of one reduction. The last phase gives the result."""

    def __init__(self, volume: Shape, axes: Sequence[int], result: DType) -> None:
        self.phases: list[Phase] = []
        self._volume = volume
        self._lengths = tuple(length if axis in axes else 1 for axis, length in enumerate(volume))
        self._axis = max(axes)
        self._result = result
        self._ones = (1,) * len(volume)

    def _grid(self, number: int) -> GridMap:
        return GridMap.identity(self._volume) if number == SOURCE else self.phases[number].grid

    def _add(self, step: Step, *sources: int) -> int:
        grid = self._grid(sources[0])
        self.phases.append(Phase(step, sources, grid.then(step.grid_map(grid.shape))))
        return len(self.phases) - 1

    def store(self, number: int) -> int:
        self.phases[number] = self.phases[number]._replace(is_stored=True)
        return number

    def _spread(self, number: int) -> int:
        """A result, repeated for each voxel that it was made from."""
        return self._add(Broadcast(self._grid(SOURCE).relative_to(self._grid(number))), number)

    def _merged(
        self, cells: int, cell: Shape, merge: Callable[[Shape], Step], fields: int = 1, read: Step | None = None
    ) -> int:
        """Merge the summaries of cells until one is left, and `read` the result from that."""
        number = cells
        counts = tuple(map(ceil_div, self._lengths, cell))
        values = math.prod(cell)
        while max(counts) > 1:
            factors = even_box(counts, [MERGED_SIDE] * len(counts), max(2, BOX_VALUES // fields))
            number = self._add(merge(factors), self.store(number))
            counts = tuple(map(ceil_div, counts, factors))
            values = math.prod(factors) * fields
        number = number if read is None else self._add(read, number)
        return self.store(number) if values > _UNSTORED_VALUES else number

    @property
    def _small_cell(self) -> Shape:
        return even_box(self._lengths, [CELL_SIDE] * (len(self._volume) - 1) + [CELL_WIDTH], CELL_VOXELS)

    def _extreme(self, statistic: Literal["min", "max"]) -> int:
        def step(factors: Shape) -> Step:
            return Bin(factors, statistic=statistic)

        return self._merged(self._add(step(self._small_cell), SOURCE), self._small_cell, step)

    def _from_moments(self, statistic: Literal["sum", "mean", "std"], sum_dtype: DType) -> int:
        fields, dtype = (SPREAD_FIELDS, np.dtype(np.float64)) if statistic == "std" else (SUM_FIELDS, sum_dtype)
        cells = self._add(TakeMoments(self._small_cell, self._axis, fields, dtype), SOURCE)
        read = FromMoments(self._ones, self._axis, statistic, self._result)
        return self._merged(
            cells, self._small_cell, lambda factors: MergeMoments(factors, self._axis, fields), fields, read
        )

    def _digit(self, sources: Sequence[int], digit: Digit, percent: float | None) -> int:
        cell = even_box(self._lengths, self._lengths, BOX_VALUES)
        cells = self._add(TakeHistograms(cell, self._axis, digit), *sources)
        read = FromHistogram(self._ones, self._axis, digit, percent, self._result)
        return self._merged(
            cells, cell, lambda factors: MergeHistograms(factors, self._axis, digit), digit.fields, read
        )

    def _percentile(self, source: int, dtype: DType, percent: float | None) -> int:
        if (count := math.prod(self._lengths)) <= BOX_VALUES:
            number = self._add(Bin(self._lengths, statistic="median", percent=percent), source)
            return self.store(number) if count > _UNSTORED_VALUES else number
        first, *later = Digit.all_of(dtype)
        number = self._digit([source], first, percent)
        for digit in later:
            number = self._digit([source, self._spread(number)], digit, percent)
        return number

    def add_statistic(self, statistic: Statistic, percent: float | None, source: DType) -> int:
        """Add the phases of a statistic of voxels of this dtype. Returns the number of the last."""
        match statistic:
            case "min" | "max":
                return self._extreme(statistic)
            case "sum" | "mean" | "std":
                return self._from_moments(statistic, sum_dtype(source, math.prod(self._lengths)))
            case "mad":
                median = self._percentile(SOURCE, source, None)
                distances = self._add(Distance(self._result), SOURCE, self._spread(median))
                return self._percentile(distances, self._result, None)
        return self._percentile(SOURCE, source, percent)


def sum_dtype(source: DType, count: int) -> DType:
    """The dtype in which so many values are added: int64 if it holds any such sum, and else float64."""
    is_exact = source.kind in "biu" and count << 8 * source.itemsize <= np.iinfo(np.int64).max
    return np.dtype(np.int64 if is_exact else np.float64)
