"""Replaces the values that lie outside a mask, as an output's `where` asks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.formula import call
from haloconv_workers.core.layout import DType
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.base import common_constant
from haloconv_workers.steps.pointwise import PointwiseStep, Scalar


def is_outside(mask: float | None) -> bool:
    """True if a mask's value is known, and is 0 or a hole."""
    return mask is not None and (mask == 0 or math.isnan(mask))


@dataclass(frozen=True, eq=False)
class Where(PointwiseStep):
    """The first source, but `outside` wherever the second source, a real mask, is 0 or a hole."""

    outside: float

    def __eq__(self, other: object) -> bool:
        # Steps must stay equal if `outside` is NaN.
        return isinstance(other, Where) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        value, mask = sources
        # NaN compares as false, so a hole in the mask is outside too.
        inside = call("less", 0.0, abs(mask.real))
        imaginary = value.imaginary and call("where", inside, value.imaginary, 0.0)
        return [Scalar(call("where", inside, value.real, self.outside), imaginary)]

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return super().result_dtype(sources, np.result_type(real, arithmetic_dtype(sources[0], None)))

    def constant_in(self, wanted: Region, volume: Shape, sources: Sequence[float | None]) -> float | None:
        value, mask = sources
        if is_outside(mask):
            return self.outside
        return common_constant([value, float(self.outside)]) if mask is None else value
