"""The problem of finding the voxels that are the greatest in their window, as both devices see it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape


class PeakProblem(NamedTuple):
    """A source array, of which the target covers a part. A window ends at the source's edges, unless the axis wraps.

    A voxel *beats* another if it is greater, or if it is equal and comes first in C order. A peak is a voxel of at
    least `least` that no voxel in its window beats.
    """

    least: float
    offset: Shape
    """Where the target begins in the source."""
    sides: tuple[Shape, ...]
    """The window's sides: for all voxels, or for each of the target's rows. An even side reaches further back."""
    row_axis: int | None
    periods: Shape
    """For each axis, the number of voxels after which it wraps, or 0. The source holds an axis that wraps whole."""


def least_above(threshold: float, dtype: DType) -> float | None:
    """The least value of a dtype that NumPy takes to be greater than a threshold. None if there is no such value."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(np.nextafter(dtype.type(threshold), dtype.type(math.inf)))
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if threshold >= highest:
        return None
    return lowest if threshold < lowest else math.floor(threshold) + 1
