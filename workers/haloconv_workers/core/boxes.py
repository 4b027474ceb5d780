"""The problem of taking one statistic of each box of voxels, as both devices see it."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape

BoxStatistic = Literal["mean", "sum", "min", "max", "median"]


class Boxes(NamedTuple):
    """A statistic of each box of `factors` voxels. NaN is left out, and a box without a valid voxel gives NaN."""

    factors: Shape
    statistic: BoxStatistic = "mean"
    hole: float | None = None
    """For a mean only: a further value that is left out."""

    @property
    def size(self) -> int:
        """The number of voxels in a whole box."""
        return math.prod(self.factors)

    @property
    def halves(self) -> bool:
        """True for a mean of pairs. It is taken along one axis after another, in the result's own precision.

        That order fixes the last bit of each level of a pyramid, on both devices.
        """
        return self.statistic == "mean" and max(self.factors) <= 2

    def sum_dtype(self, source: DType, result: DType) -> DType:
        """The dtype in which a box is added up. Integers of up to 32 bits are added exactly."""
        if self.halves:
            return result
        is_exact = source.kind in "biu" and source.itemsize < 8
        return np.dtype(np.int64) if is_exact else np.result_type(source, np.float64)
