"""Means over windows whose size is a distance on the Earth: disks, rings and boxes."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.graticule import Meridians, Parallels
from haloconv_workers.core.layout import Array
from haloconv_workers.core.row_weights import Band, Load, RowWeights, Runs

_ON_THE_EDGE = 1e-9
_SURVEYED_ROWS = 65
_NUMBERS_A_RUN = 6


def farthest_column(meridians: Meridians, least: float) -> float:
    """How far weights may reach along a row, if they reach `least` columns in the widest row.

    They go at most half way round the globe. Near a pole they also stop once they cover all of a regional grid.
    """
    return min(meridians.around // 2, max(meridians.length, least))


@dataclass(frozen=True)
class Ring(RowWeights):
    """The mean, by area, of the cells whose centres lie within `outer` metres along a great circle."""

    parallels: Parallels
    meridians: Meridians
    outer: float
    inner: float | None = None
    """The cells within this many metres are left out."""

    def _halves(self, own: Array, near: Array, distance: float) -> Array:
        """How many columns to each side lie within a distance, in the rows `near`. It is -1 where none does."""
        parallels = self.parallels
        diameter = 2 * parallels.ellipsoid.radius
        apart = parallels.northings(near) - parallels.northings(own)
        # This is the haversine formula, multiplied by the square of the diameter.
        allowed = np.sin(min(distance * (1 + _ON_THE_EDGE) / diameter, np.pi / 2)) ** 2
        spare = diameter**2 * (allowed - np.sin(apart / diameter) ** 2)
        share = spare / np.maximum(4 * parallels.radii(own) * parallels.radii(near), 1e-30)
        angle = 2 * np.arcsin(np.sqrt(np.clip(share, 0, 1)))
        return np.where(spare < 0, -1, np.floor(angle / self.meridians.step + _ON_THE_EDGE)).astype(np.int64)

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        radii = self.parallels.radii(self.parallels.sample())
        chord = 2 * self.parallels.ellipsoid.radius * np.sin(min(self.outer / 2 / self.parallels.ellipsoid.radius, 1.5))
        # No row within the disk lies nearer to the axis than the middle row's radius less the disk's.
        nearest = np.sqrt(np.maximum(radii * (radii - self.outer), 1e-30))
        columns = np.ceil(2 * np.arcsin(np.minimum(chord / 2 / nearest, 1)) / self.meridians.step)
        farthest = min(columns.max(), farthest_column(self.meridians, columns.min()))
        return self.parallels.rows_within(self.outer), int(farthest)

    def spans(self, rows: Array) -> tuple[Array, Array, Array]:
        """The window of each row as stretches along the rows: their offsets down, first columns, and lengths."""
        own = rows[:, None]
        down = np.arange(-self.reach[0], self.reach[0] + 1)
        outer = np.minimum(self._halves(own, own + down, self.outer), self.reach[1])
        right = np.minimum(outer, (self.meridians.around - 1) // 2)
        if self.inner is None:
            return down, -outer, outer + right + 1
        inner = self._halves(own, own + down, self.inner)
        left_count = outer - np.maximum(inner, 0)
        return np.tile(down, 2), np.hstack([-outer, inner + 1]), np.hstack([left_count, right - inner])

    @functools.cached_property
    def surveyed_counts(self) -> Array:
        """The number of cells in the window, for some rows from end to end."""
        rows = np.linspace(0, self.parallels.length - 1, _SURVEYED_ROWS).round()
        return np.maximum(self.spans(rows)[2], 0).sum(1)

    @property
    def load(self) -> Load:
        stored = _NUMBERS_A_RUN * (2 * self.reach[0] + 1) * (1 if self.inner is None else 2)
        ones = 2 * self.reach[1] + 1
        return Load(float(np.median(self.surveyed_counts)), stored, stored + ones)

    def table(self, rows: Array) -> Runs:
        down, left, count = self.spans(rows)
        areas = self.parallels.areas(rows[:, None] + down)
        total = (areas * np.maximum(count, 0)).sum(1, keepdims=True)
        # A ring that holds no cell has no mean. One run with a scale of NaN makes its row a hole.
        is_mark = (total == 0) & (np.arange(down.size) == self.reach[0])
        scales = np.where(is_mark, np.nan, areas / np.where(total == 0, 1, total))
        ones = np.ones(2 * self.reach[1] + 1)
        return Runs.of(down, np.where(is_mark, 0, left), np.where(is_mark, 1, count), 0, scales, ones)


def _box_lengths(size: float, spacings: Array, is_centred: bool) -> Array:
    """The nearest whole numbers of voxels, or for a centred box the nearest odd ones."""
    voxels = size / np.maximum(spacings, 1e-15 * size + 1e-300)
    lengths = 2 * np.floor(voxels / 2 + _ON_THE_EDGE) + 1 if is_centred else np.maximum(1, np.round(voxels))
    return lengths.astype(np.int64)


@dataclass(frozen=True)
class MeridionalBox(RowWeights):
    """The mean over `size` metres across the rows, to the nearest row, placed as in `scipy.ndimage`."""

    parallels: Parallels
    size: float
    is_centred: bool

    is_band = True

    def lengths(self, rows: Array) -> Array:
        return _box_lengths(self.size, self.parallels.heights(rows), self.is_centred)

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        return int(self.lengths(self.parallels.sample()).max()) // 2, 0

    @property
    def load(self) -> Load:
        taps = 2 * self.reach[0] + 1
        return Load(taps, taps, taps)

    def table(self, rows: Array) -> Band:
        lengths = self.lengths(rows)[:, None]
        down = np.arange(-self.reach[0], self.reach[0] + 1)
        inside = (down >= -(lengths // 2)) & (down <= (lengths - 1) // 2)
        inside &= self.parallels.areas(rows[:, None] + down) > 0
        return Band(inside / inside.sum(1, keepdims=True))


@dataclass(frozen=True)
class ZonalBox(RowWeights):
    """The mean over `size` metres along each row, to the nearest column, placed as in `scipy.ndimage`."""

    parallels: Parallels
    meridians: Meridians
    size: float
    is_centred: bool

    def _wanted(self, rows: Array) -> Array:
        return _box_lengths(self.size, self.parallels.radii(rows) * self.meridians.step, self.is_centred)

    def lengths(self, rows: Array) -> Array:
        return np.minimum(self._wanted(rows), min(self.meridians.around, 2 * self.reach[1] + 1))

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        halves = self._wanted(self.parallels.sample()) // 2
        return 0, int(min(halves.max(), farthest_column(self.meridians, halves.min())))

    @functools.cached_property
    def load(self) -> Load:
        taps = float(self.lengths(self.parallels.sample()).mean())
        return Load(taps, _NUMBERS_A_RUN + 1, _NUMBERS_A_RUN + 2 * self.reach[1] + 2)

    def table(self, rows: Array) -> Runs:
        lengths = self.lengths(rows)[:, None]
        return Runs.of(0, -(lengths // 2), lengths, 0, 1 / lengths, np.ones(2 * self.reach[1] + 1))
