"""Where the rows and columns of a grid of latitude and longitude, or of a Mercator map, lie on the Earth."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array

POLE = math.pi / 2
_SAMPLED_ROWS = 2049
_PERIOD_TOLERANCE = 0.05
"""The share of a column by which a whole number of columns may miss 360 degrees."""
_MERCATOR_ITERATIONS = 6


class Ellipsoid(NamedTuple):
    """The shape of the Earth, or of another body. Latitudes are geodetic and in radians, and lengths are in metres."""

    radius: float
    """The radius of the equator."""
    flattening: float = 0.0

    @property
    def eccentricity(self) -> float:
        return math.sqrt(self.flattening * (2 - self.flattening))

    def northing(self, latitude: Array) -> Array:
        """The distance from the equator along a meridian, by the series in Snyder (1987), equation 3-21."""
        e2 = self.eccentricity**2
        mean = (1 - e2 / 4 - 3 * e2**2 / 64) * latitude
        ripple = 15 * e2**2 / 256 * np.sin(4 * latitude) - (3 * e2 / 8 + 3 * e2**2 / 32) * np.sin(2 * latitude)
        return self.radius * (mean + ripple)

    def parallel_radius(self, latitude: Array) -> Array:
        """The distance from the axis. It is 0 at a pole and beyond."""
        latitude = np.clip(latitude, -POLE, POLE)
        return self.radius * np.cos(latitude) / np.sqrt(1 - (self.eccentricity * np.sin(latitude)) ** 2)


WGS84 = Ellipsoid(6378137.0, 1 / 298.257223563)


class Parallels(NamedTuple):
    """The latitudes of a grid's rows. The methods take any row numbers: the grid is continued beyond its ends."""

    ellipsoid: Ellipsoid
    first: float = 0.0
    """The latitude of row 0, in radians. In Mercator it is the isometric latitude."""
    step: float = 0.0
    mercator: float | None = None
    """The eccentricity that a Mercator projection uses. Web Mercator uses 0, whatever the ellipsoid is."""
    listed: bytes = b""
    """Uneven latitudes as float64, in place of `first` and `step`."""
    length: int = 0
    """The number of rows. It is set once a step is fitted to the volume."""

    @classmethod
    def of(cls, ellipsoid: Ellipsoid, latitudes: Array) -> Parallels:
        if latitudes.size == 1:
            return cls(ellipsoid, float(latitudes[0]), length=1)
        return cls(ellipsoid, listed=latitudes.astype("<f8").tobytes(), length=latitudes.size)

    def latitudes(self, rows: Array) -> Array:
        if self.listed:
            known = np.frombuffer(self.listed, "<f8")
            before = np.clip(np.floor(rows), 0, known.size - 2).astype(np.int64)
            return known[before] + (rows - before) * (known[before + 1] - known[before])
        even = self.first + self.step * rows
        if self.mercator is None:
            return even
        sine = np.tanh(even)
        for _ in range(_MERCATOR_ITERATIONS if self.mercator else 0):
            sine = np.tanh(even + self.mercator * np.arctanh(self.mercator * sine))
        return np.arcsin(sine)

    def northings(self, rows: Array) -> Array:
        return self.ellipsoid.northing(self.latitudes(rows))

    def radii(self, rows: Array) -> Array:
        return self.ellipsoid.parallel_radius(self.latitudes(rows))

    def heights(self, rows: Array) -> Array:
        """The extent of each row from south to north, in metres."""
        return np.abs(self.northings(rows + 0.5) - self.northings(rows - 0.5))

    def areas(self, rows: Array) -> Array:
        """Numbers in proportion to the area of each row's cells. A row beyond a pole has none."""
        start, stop = (np.sin(np.clip(self.latitudes(rows + side), -POLE, POLE)) for side in (-0.5, 0.5))
        is_beyond = ((rows < 0) | (rows >= self.length)) & (np.abs(self.latitudes(rows)) > POLE)
        return np.where(is_beyond, 0.0, np.abs(stop - start))

    def sample(self) -> Array:
        """Row numbers among which the extremes of height and radius lie."""
        count = self.length if self.listed else min(self.length, _SAMPLED_ROWS)
        return np.linspace(0, self.length - 1, count).round()

    def rows_within(self, distance: float) -> int:
        """The most rows, to the nearest one, that lie within a distance to one side of a row."""
        return int(min(distance / self.heights(self.sample()).min(), 2.0**62) + 0.5)


class Meridians(NamedTuple):
    """The longitudes of a grid's columns."""

    step: float
    """The angle from one column to the next, in radians and above 0."""
    length: int = 0
    """The number of columns. It is set once a step is fitted to the volume."""

    @property
    def around(self) -> int:
        """The number of columns, to the nearest one, that would go once round the globe."""
        return max(1, round(math.tau / self.step))

    @property
    def period(self) -> int | None:
        """The number of columns after which the grid repeats, if it spans the globe. It may have more than these."""
        closes = abs(math.tau / self.step - self.around) < _PERIOD_TOLERANCE
        return self.around if closes and 1 < self.around <= self.length else None
