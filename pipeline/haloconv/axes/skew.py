"""The geometry of a stack whose stage moved at an angle to its planes, as in a lattice light-sheet microscope."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array


class Skew(NamedTuple):
    """How the planes along an axis lie in the sample. The axis's voxel size is the stage's step.

    Each plane lies `step * cosine` further along the axis `along` than the one before, and `step * sine` higher::

        plane 2            --------
        plane 1        --------
        plane 0    --------
    """

    angle: float
    """The angle from the axis `along` to the scan, in 0 to 180 degrees. Over 90, the scan runs backward."""
    along: int

    @property
    def sine(self) -> float:
        return math.sin(math.radians(self.angle))

    @property
    def cosine(self) -> float:
        return math.sin(math.radians(90 - self.angle))

    def to_sample(self, step: float) -> Array:
        """The matrix from a plane and a column to a height and a distance along the planes. All count in columns."""
        return np.array([[step * self.sine, 0], [step * self.cosine, 1]])

    def to_coverslip(self, step: float) -> Array:
        """`to_sample`, followed by the smallest rotation that makes the scan level."""
        return np.array([[0, -self.sine], [step, self.cosine]]) * (1 if self.angle <= 90 else -1)
