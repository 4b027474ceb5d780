"""The factors, one for each row of a map, that turn derivatives per pixel into derivatives per metre."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from haloconv_workers.core.graticule import Parallels
from haloconv_workers.core.layout import Array
from haloconv_workers.core.row_weights import Band, Load, RowWeights

_NARROWEST_SIGMA = 0.3
_WIDEST_SIGMA = 8.0
_MEAN_OFFSET = 0.8
"""The mean distance from a Gaussian's centre, in sigmas."""


@dataclass(frozen=True)
class PerMetre(RowWeights):
    """`factor * bend / (height ** north * radius ** east)`, where a row's height is negative if the latitudes fall."""

    parallels: Parallels
    sigma: float
    """The derivative's sigma across the rows, in pixels. Uneven rows are measured over the same distance."""
    north: int
    east: int
    factor: float
    bend: Literal["sine", "stretch"] | None = None
    """The sine of the latitude, or the rate at which the rows' height changes. Second derivatives need these."""

    averages = False
    is_band = True

    @property
    def reach(self) -> tuple[int, int]:
        return 0, 0

    @property
    def load(self) -> Load:
        return Load(1, 1, 1)

    def _height_and_stretch(self, rows: Array) -> tuple[Array, Array]:
        """The first and second derivatives of the northing by the row number."""
        sigma = min(max(self.sigma, _NARROWEST_SIGMA), _WIDEST_SIGMA)
        steps = np.arange(1, int(4 * sigma + 0.5) + 1)
        bell = np.exp(-0.5 * (steps / sigma) ** 2)
        curve = (steps**2 - 2 * bell @ steps**2 / (1 + 2 * bell.sum())) * bell
        own = self.parallels.northings(rows)
        height = stretch = np.zeros(rows.size)
        for step, weight, bent in zip(steps, bell, curve):
            before, after = self.parallels.northings(rows - step), self.parallels.northings(rows + step)
            height = height + step * weight * (after - before) / 2
            stretch = stretch + bent * (after - 2 * own + before)
        return height / (bell @ steps**2), stretch / (curve @ steps**2)

    def table(self, rows: Array) -> Band:
        height, stretch = self._height_and_stretch(rows)
        # A row at a pole has no width. It stands for the cap around the pole, which reaches half a row.
        # A slope there is also taken between values that the Gaussian has brought from farther out.
        is_slope = self.east == 1 and self.bend is None
        least = max(0.5, _MEAN_OFFSET * self.sigma) if is_slope else 0.5
        radius = np.maximum(self.parallels.radii(rows), least * np.abs(height))
        bend = {None: 1, "sine": np.sin(self.parallels.latitudes(rows)), "stretch": stretch}[self.bend]
        scale = self.factor * bend / (height**self.north * radius**self.east)
        # A band leaves out a weight of zero, and a hole would be lost with it.
        return Band(np.where(scale == 0, np.finfo(np.float64).tiny, scale)[:, None])
