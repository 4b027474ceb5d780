"""The pointwise step that gives each hole the height of the plane through the values near it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from haloconv_workers.core.formula import call
from haloconv_workers.steps.pointwise import PointwiseStep, Scalar


@dataclass(frozen=True)
class PlaneFill(PointwiseStep):
    """A hole becomes the mean of the values near it, carried along their mean slope from their centroid to the hole.

    The first source has the holes. The others are weighted sums over the voxels that are no holes: of their values and
    of their count, and then for each axis, of their offsets, of their differences and of the count of those.
    """

    takes_complex = False

    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        value, total, count, *by_axis = (source.real for source in sources)
        for offsets, differences, pairs in zip(by_axis[0::3], by_axis[1::3], by_axis[2::3]):
            total = total - offsets * call("where", pairs, differences / pairs, 0)
        return [Scalar(call("where", call("isnan", value), total / count, value))]
