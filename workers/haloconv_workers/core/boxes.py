"""The problem of taking one statistic of each box of voxels, as both devices see it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape

BoxStatistic = Literal["mean", "sum", "min", "max", "median"]


class Boxes(NamedTuple):
    """A statistic of each box of `factors` voxels. NaN is left out, and a box without a valid voxel gives NaN."""

    factors: Shape
    statistic: BoxStatistic = "mean"
    hole: float | None = None
    """For a mean only: a further value that is left out."""
    percent: float | None = None
    """For a median only: the percentile to take in its place, as NumPy interpolates it."""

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


class EqualBoxes(NamedTuple):
    """The part of an array whose boxes have one shape."""

    source: tuple[slice, ...]
    target: tuple[slice, ...]
    """Where the results of these boxes lie."""
    box: Shape


def equal_boxes(shape: Shape, factors: Shape) -> Iterator[EqualBoxes]:
    """An array's whole boxes, and then each kind of box that is cut short."""
    kinds = []
    for length, factor in zip(shape, factors):
        whole, rest = divmod(length, factor)
        parts = (slice(whole * factor), slice(whole), factor), (slice(whole * factor, None), slice(whole, None), rest)
        kinds.append([part for part, is_present in zip(parts, (whole, rest)) if is_present])
    return (EqualBoxes(*zip(*choice)) for choice in itertools.product(*kinds))


def percentile_position(count: Array, percent: float | None) -> tuple[Array, Array]:
    """The rank that a percentile lies at or just above, and its share of the way to the next. None is the median."""
    position = (count - 1) * (0.5 if percent is None else percent / 100)
    rank = np.floor(position)
    return rank.astype(np.int64), position - rank


def between(low: Array, high: Array, share: Array, percent: float | None) -> Array:
    """A percentile from the values at two neighbouring ranks, in float64 and with NumPy's rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        if percent is None:
            inner = low / 2 + high / 2
        else:
            step = high - low
            inner = np.where(share < 0.5, low + step * share, high - step * (1 - share))
            inner = np.where(np.abs(step) < math.inf, inner, low * (1 - share) + high * share)
    return np.where((share == 0) | (low == high), low, inner)
