"""What the steps share that take a statistic of each voxel's window."""

from __future__ import annotations

import math
from dataclasses import dataclass

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.rank_problem import HoleRule
from haloconv_workers.core.region import Shape
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.steps.base import UnaryStep


@dataclass(frozen=True)
class WindowStep(UnaryStep):
    stencil: Stencil
    """The footprint. The window is where the weights are 1, and all other weights are 0."""
    boundary: Boundary
    hole_rule: HoleRule
    is_one_of_many: bool = False
    """True if each band of rows has a footprint of its own. Nothing is then compiled or kept for this one."""

    takes_complex = False

    def reach(self, ndim: int) -> Shape:
        return self.stencil.reach(ndim)

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(mode == "wrap" and reach > 0 for mode, reach in zip(self.boundary.modes, self.reach(ndim)))

    def is_same_beyond(self, value: float) -> bool:
        """Tell if a volume that has one value everywhere also has it beyond its faces."""
        cval = self.boundary.cval
        return not self.boundary.has_constant or cval == value or (math.isnan(cval) and math.isnan(value))
