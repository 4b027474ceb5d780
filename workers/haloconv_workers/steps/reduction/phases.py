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
    """A box of at most this many values. Each side is a power of two or a whole length, and the shortest is doubled."""
    sides = [1] * len(lengths)
    while short := [axis for axis, side in enumerate(sides) if side < min(lengths[axis], longest[axis])]:
        axis = min(reversed(short), key=sides.__getitem__)
        doubled = min(lengths[axis], 2 * sides[axis])
        if math.prod(sides) // sides[axis] * doubled > most:
            break
        sides[axis] = doubled
    return tuple(sides)


class PhaseList:
    """Collects the phases of one reduction. The last phase gives the result, and each method returns its number."""

    def __init__(self, volume: Shape, axes: Sequence[int], source: DType, result: DType) -> None:
        """`source` is the dtype of the voxels, and `result` that of their statistic."""
        self.phases: list[Phase] = []
        self._source = source
        self._volume = volume
        self._lengths = tuple(length if axis in axes else 1 for axis, length in enumerate(volume))
        self._axis = max(axes)
        self.result = result
        self._ones = (1,) * len(volume)

    def _grid(self, number: int) -> GridMap:
        return GridMap.identity(self._volume) if number == SOURCE else self.phases[number].grid

    def add(self, step: Step, *sources: int) -> int:
        """Add one phase that reads these earlier ones."""
        grid = self._grid(sources[0])
        self.phases.append(Phase(step, sources, grid.then(step.grid_map(grid.shape))))
        return len(self.phases) - 1

    def _dtype(self, number: int) -> DType:
        if number == SOURCE:
            return self._source
        step, sources, *_ = self.phases[number]
        return step.result_dtype(list(map(self._dtype, sources)), self.result)

    def _store(self, number: int) -> int:
        self.phases[number] = self.phases[number]._replace(is_stored=True)
        return number

    def spread(self, number: int) -> int:
        """A result, repeated for each voxel that it was made from."""
        return self.add(Broadcast(self._grid(SOURCE).relative_to(self._grid(number))), number)

    def _merged(
        self, cells: int, cell: Shape, merge: Callable[[Shape], Step], fields: int = 1, read: Step | None = None
    ) -> int:
        """Merge the summaries of cells until one is left, and `read` the result from that."""
        number = cells
        counts = tuple(map(ceil_div, self._lengths, cell))
        values = math.prod(cell)
        while max(counts) > 1:
            factors = even_box(counts, [MERGED_SIDE] * len(counts), max(2, BOX_VALUES // fields))
            number = self.add(merge(factors), self._store(number))
            counts = tuple(map(ceil_div, counts, factors))
            values = math.prod(factors) * fields
        number = number if read is None else self.add(read, number)
        return self._store(number) if values > _UNSTORED_VALUES else number

    @property
    def _small_cell(self) -> Shape:
        return even_box(self._lengths, [CELL_SIDE] * (len(self._volume) - 1) + [CELL_WIDTH], CELL_VOXELS)

    def add_extreme(self, statistic: Literal["min", "max"]) -> int:
        """Add the phases of the voxels' least or greatest value."""

        def step(factors: Shape) -> Step:
            return Bin(factors, statistic=statistic)

        return self._merged(self.add(step(self._small_cell), SOURCE), self._small_cell, step)

    def add_moments(self, statistic: Literal["sum", "mean", "std"]) -> int:
        """Add the phases of a statistic that follows from the voxels' moments."""
        of_sums = sum_dtype(self._source, math.prod(self._lengths))
        fields, dtype = (SPREAD_FIELDS, np.dtype(np.float64)) if statistic == "std" else (SUM_FIELDS, of_sums)
        cells = self.add(TakeMoments(self._small_cell, self._axis, fields, dtype), SOURCE)
        read = FromMoments(self._ones, self._axis, statistic, self.result)
        return self._merged(
            cells, self._small_cell, lambda factors: MergeMoments(factors, self._axis, fields), fields, read
        )

    def _digit(self, sources: Sequence[int], digit: Digit, percent: float | None) -> int:
        cell = even_box(self._lengths, self._lengths, BOX_VALUES)
        cells = self.add(TakeHistograms(cell, self._axis, digit), *sources)
        read = FromHistogram(self._ones, self._axis, digit, percent, self.result)
        return self._merged(
            cells, cell, lambda factors: MergeHistograms(factors, self._axis, digit), digit.fields, read
        )

    def add_percentile(self, source: int, percent: float | None) -> int:
        """Add the phases of a percentile of the voxels, or of a phase on their grid. None stands for the median."""
        if (count := math.prod(self._lengths)) <= BOX_VALUES:
            number = self.add(Bin(self._lengths, statistic="median", percent=percent), source)
            return self._store(number) if count > _UNSTORED_VALUES else number
        first, *later = Digit.all_of(self._dtype(source))
        number = self._digit([source], first, percent)
        for digit in later:
            number = self._digit([source, self.spread(number)], digit, percent)
        return number


def sum_dtype(source: DType, count: int) -> DType:
    """The dtype in which this many values are added: int64 if it holds any such sum, and else float64."""
    is_exact = source.kind in "biu" and count << 8 * source.itemsize <= np.iinfo(np.int64).max
    return np.dtype(np.int64 if is_exact else np.float64)
