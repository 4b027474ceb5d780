"""The statistics that a reduction can take. A new one needs a line here, and one in the float64 reference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from haloconv_workers.core.layout import DType
from haloconv_workers.steps.binning import Bin
from haloconv_workers.steps.reduction.phases import SOURCE, Distance, PhaseList, sum_dtype


def _float_dtype(source: DType, count: int, real: DType) -> DType:
    return real


def _own_dtype(source: DType, count: int, real: DType) -> DType:
    return Bin((count,), statistic="max").result_dtype([source], real)


def _total_dtype(source: DType, count: int, real: DType) -> DType:
    if source.kind != "f" and sum_dtype(source, count).kind == "f":
        return np.dtype(np.float64)
    return Bin((count,), statistic="sum").result_dtype([source], real)


def _add_mad(phases: PhaseList, _: float | None) -> int:
    median = phases.add_percentile(SOURCE, None)
    distances = phases.add(Distance(phases.result), SOURCE, phases.spread(median))
    return phases.add_percentile(distances, None)


class Recipe(NamedTuple):
    """How one statistic is computed, and what kind of number it is."""

    add_phases: Callable[[PhaseList, float | None], int]
    """A function that adds the statistic's phases to a list. It also gets the percentile that the job asks for."""
    measures: Literal["level", "spread", "total"]
    """A level lies between the least and the greatest value. A spread is 0 for equal values. A total adds them up."""
    dtype: Callable[[DType, int, DType], DType] = _float_dtype
    """The result's dtype, from the source's, the number of voxels in each result, and the arithmetic's."""
    sorts: bool = False
    """True if the phases take percentiles."""

    def of_constant(self, value: float, count: int) -> float:
        """The statistic of this many equal values."""
        if self.measures == "total":
            return 0.0 if math.isnan(value) else value * count
        return value if self.measures == "level" else value - value


STATISTICS = {
    "max": Recipe(lambda phases, _: phases.add_extreme("max"), "level", _own_dtype),
    "min": Recipe(lambda phases, _: phases.add_extreme("min"), "level", _own_dtype),
    "sum": Recipe(lambda phases, _: phases.add_moments("sum"), "total", _total_dtype),
    "mean": Recipe(lambda phases, _: phases.add_moments("mean"), "level"),
    "std": Recipe(lambda phases, _: phases.add_moments("std"), "spread"),
    "median": Recipe(lambda phases, _: phases.add_percentile(SOURCE, None), "level", sorts=True),
    "mad": Recipe(_add_mad, "spread", sorts=True),
    "percentile": Recipe(lambda phases, percent: phases.add_percentile(SOURCE, percent), "level", sorts=True),
}
