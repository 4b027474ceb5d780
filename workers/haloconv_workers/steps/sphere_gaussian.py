"""The passes of a Gaussian whose width is a distance on the Earth.

A pass across the rows gives each row the share that the great-circle Gaussian gives it in all. A pass along the rows
then spreads that share over the longitudes.

The true width in longitude depends on the latitudes of both the value and the result, and equally on each. A pass
after the one across the rows knows only the result's. Where that would be too coarse, an earlier pass along the rows
takes on the half of the change in width that belongs to the value's own latitude.

A Gaussian of many columns is quicker in two passes: a fine one, and then a comb that reads only every few columns.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from haloconv_workers.core.graticule import POLE, Meridians, Parallels
from haloconv_workers.core.layout import Array
from haloconv_workers.core.row_weights import WIDE_STRIDES, Band, Load, RowWeights, Runs
from haloconv_workers.steps.sphere_windows import farthest_column

_ACCURATE_UP_TO = math.radians(75)
_EARLY_PASS_ENDS = 1.5
"""In sigmas from a pole. Nearer to it, the early pass widens no more."""
_WIDEST_ROUND = 0.42
"""The largest sigma for one round of the passes, as a share of the distance to the pole."""
_MOST_ROUNDS = 32
_SHEAR_FOR_EARLY_PASS = 0.065
"""Shear is the share by which the rows narrow over one sigma. Without an early pass, the error is about 0.4 of it."""
_SHEAR_LEFT = 0.03
_THREE_TAPS_BELOW = 0.5
"""Under this variance, in square pixels, a sampled Gaussian has less variance than it should."""
_FAR_FROM_POLE = 30.0
"""In sigmas."""
_UNIFORM_SIGMA = 5.0
"""In radians. A Gaussian this wide is uniform once it is wrapped round a circle."""
_TURNS = 4
_NUMBERS_A_ROW = 7
_FINE_SIGMA = 0.85
"""In strides of the comb. It leaves under a millionth of a wave that the comb can't tell from a constant."""
_SQUARED_STRIDE_A_SIGMA = 2.3
"""The stride at which the two passes together read about the fewest values."""


class Width(NamedTuple):
    """A Gaussian's width in one direction."""

    sigma: float
    """In metres."""
    truncate: float
    taken: float = 0.0
    """The variance, in square pixels, that another step contributes and these passes leave out."""

    def share(self, rounds: int) -> Width:
        """The width of each of this many Gaussians that together have this one."""
        return Width(self.sigma / math.sqrt(rounds), self.truncate, self.taken / rounds)


def _bell(offsets: Array, variance: Array, is_remainder: bool) -> Array:
    """A Gaussian at offsets in pixels. If it is only a part of the smoothing, it keeps its variance however narrow."""
    bell = np.exp(-0.5 * offsets**2 / np.maximum(variance, 1e-30))
    if not is_remainder:
        return bell
    distance = np.abs(offsets).round()
    three = np.where(distance == 0, 1 - variance, np.where(distance == 1, variance / 2, 0))
    return np.where(variance < _THREE_TAPS_BELOW, three, bell)


def _half_length(variance: Array, truncate: float, is_remainder: bool) -> Array:
    half = np.floor(truncate * np.sqrt(variance) + 0.5)
    return np.where(variance < _THREE_TAPS_BELOW, variance > 0, half) if is_remainder else half


@dataclass(frozen=True)
class Meridional(RowWeights):
    """The pass across the rows."""

    parallels: Parallels
    width: Width
    zonal_sigma: float
    """The Gaussian's sigma along the rows, in metres, or 0."""

    is_band = True

    def _variance(self, rows: Array) -> Array:
        return np.maximum((self.width.sigma / self.parallels.heights(rows)) ** 2 - self.width.taken, 0)

    @functools.cached_property
    def reach(self) -> tuple[int, int]:
        variance = self._variance(self.parallels.sample())
        return int(_half_length(variance, self.width.truncate, self.width.taken > 0).max()), 0

    @property
    def load(self) -> Load:
        taps = 2 * self.reach[0] + 1
        return Load(taps, taps, taps)

    def table(self, rows: Array) -> Band:
        from scipy.special import i0e

        parallels = self.parallels
        own = rows[:, None]
        steps = np.arange(-self.reach[0], self.reach[0] + 1)
        near = own + steps
        offsets = (parallels.northings(near) - parallels.northings(own)) / parallels.heights(own)
        variance = self._variance(own)
        is_remainder = self.width.taken > 0
        is_narrow = is_remainder & (variance < _THREE_TAPS_BELOW)
        offsets = np.where(is_narrow, steps, offsets)
        is_within = np.abs(offsets) < _half_length(variance, self.width.truncate, is_remainder) + 0.5
        weights = _bell(offsets, variance, is_remainder) * is_within
        areas = parallels.areas(near)
        if self.zonal_sigma:
            # This is the mean of the Gaussian round a parallel.
            weights *= areas * i0e(parallels.radii(near) * parallels.radii(own) / self.zonal_sigma**2)
        else:
            weights *= parallels.heights(near) * (areas > 0)
        return Band(weights / weights.sum(1, keepdims=True))


def _angular_variance(radii: Array, sigma: float) -> Array:
    """The variance in longitude, in square radians, under which a tilted plane stays as it is, even at a pole.

    The pass across the rows takes values from a mean distance to the axis that is greater than the row's own: the
    mean of a Rice distribution. This variance damps a wave of one period round the axis by just that ratio.
    """
    from scipy.special import i0e, i1e

    t = np.maximum(radii / sigma, 1e-9)
    mean = math.sqrt(math.pi / 2) * ((1 + t**2 / 2) * i0e(t**2 / 4) + t**2 / 2 * i1e(t**2 / 4))
    return np.where(t > _FAR_FROM_POLE, t**-2, 2 * np.log(mean / t))


def _highest_accurate_latitude(parallels: Parallels) -> float:
    return min(float(np.abs(parallels.latitudes(parallels.sample())).max()), _ACCURATE_UP_TO)


def rounds_of(parallels: Parallels, meridional_sigma: float) -> int:
    """The number of equal Gaussians, one after another, that make up one which is too wide for the passes."""
    to_pole = parallels.ellipsoid.radius * (POLE - _highest_accurate_latitude(parallels))
    needed = math.ceil((meridional_sigma / (_WIDEST_ROUND * to_pole)) ** 2)
    resolved = int((meridional_sigma / parallels.heights(parallels.sample()).max()) ** 2)
    return max(1, min(needed, resolved, _MOST_ROUNDS))


def early_radii(parallels: Parallels, meridional_sigma: float) -> tuple[float, float] | None:
    """The radii of the parallels between which an early pass widens, if the Gaussian needs that pass."""
    ellipsoid = parallels.ellipsoid
    angle = meridional_sigma / ellipsoid.radius
    if angle * math.tan(_highest_accurate_latitude(parallels)) <= _SHEAR_FOR_EARLY_PASS:
        return None
    widest = float(ellipsoid.parallel_radius(math.atan(_SHEAR_LEFT / angle)))
    narrowest = max(float(ellipsoid.parallel_radius(_ACCURATE_UP_TO + 3 * angle)), _EARLY_PASS_ENDS * meridional_sigma)
    return min(narrowest, widest), widest


@dataclass(frozen=True)
class Zonal(RowWeights):
    """A pass along the rows."""

    parallels: Parallels
    meridians: Meridians
    width: Width
    is_alone: bool = False
    """Whether the Gaussian has no pass across the rows."""
    early: tuple[float, float] | None = None
    """What `early_radii` gives."""
    role: Literal["early", "fine", "main"] = "main"
    has_comb: bool = False
    """Whether a fine pass lets the main one be a comb."""

    def _early_and_late(self, rows: Array) -> tuple[Array, Array]:
        """The variances, in square pixels, before and after the pass across the rows."""
        radii = self.parallels.radii(rows)
        sigma = self.width.sigma
        whole = (sigma / np.maximum(radii, 1e-9 * sigma)) ** 2 if self.is_alone else _angular_variance(radii, sigma)
        whole = np.maximum(np.minimum(whole, _UNIFORM_SIGMA**2) / self.meridians.step**2 - self.width.taken, 0)
        if self.early is None:
            return np.zeros_like(whole), whole
        growth = _angular_variance(np.clip(radii, *self.early), sigma) - _angular_variance(self.early[1], sigma)
        early = np.clip(growth / 2 / self.meridians.step**2, 0, whole)
        return early, whole - early

    def _variance_and_stride(self, rows: Array) -> tuple[Array, Array]:
        early, late = self._early_and_late(rows)
        dense = np.ones(rows.shape, np.int64)
        if self.role == "early" or not self.has_comb:
            return early if self.role == "early" else late, dense
        # A comb that goes all round a parallel must meet itself.
        around = self.meridians.around
        may_close = 2 * self.meridians.length + 1 >= around
        allowed = np.array([1, *(stride for stride in WIDE_STRIDES if not (may_close and around % stride))])
        best = np.sqrt(_SQUARED_STRIDE_A_SIGMA * np.sqrt(late))
        stride = allowed[np.maximum(np.searchsorted(allowed, best, "right") - 1, 0)]
        fine = np.where(stride > 1, (_FINE_SIGMA * stride) ** 2, 0)
        return (fine, dense) if self.role == "fine" else (late - fine, stride)

    @property
    def _is_remainder(self) -> bool:
        return self.role == "early" or self.width.taken > 0

    @functools.cached_property
    def _sampled_halves(self) -> tuple[Array, Array]:
        """For a sample of the rows: how many columns the weights reach to each side, and how many weights lie there."""
        variance, stride = self._variance_and_stride(self.parallels.sample())
        halves = _half_length(variance, self.width.truncate, self._is_remainder)
        halves = np.minimum(halves, farthest_column(self.meridians, halves.min()))
        return halves, halves // stride

    @property
    def reach(self) -> tuple[int, int]:
        return 0, int(self._sampled_halves[0].max())

    @functools.cached_property
    def load(self) -> Load:
        taps = 2 * self._sampled_halves[1] + 1
        return Load(float(taps.mean()), float(taps.mean()) + _NUMBERS_A_ROW, int(taps.max()) + _NUMBERS_A_ROW)

    def table(self, rows: Array) -> Runs:
        variance, stride = self._variance_and_stride(rows)
        wanted = _half_length(variance, self.width.truncate, self._is_remainder)
        around = self.meridians.around
        half = np.minimum(wanted, self.reach[1]).astype(np.int64) // stride
        count = np.minimum(2 * half + 1, around // stride)
        at = np.cumsum(count) - count
        offsets = (np.arange(count.sum()) - np.repeat(at + half, count)) * np.repeat(stride, count)
        variances = np.repeat(variance, count)
        weights = _bell(offsets, variances, self._is_remainder)
        # A Gaussian that is longer than its parallel is wrapped round it.
        laps = np.repeat((count * stride >= around) & (wanted > around // 2), count)
        turns = range(-_TURNS, _TURNS + 1)
        weights[laps] = sum(_bell(offsets[laps] + turn * around, variances[laps], False) for turn in turns)
        weights /= np.repeat(np.add.reduceat(weights, at), count)
        left = -half * stride
        return Runs.of(0, left[:, None], count[:, None], at[:, None], 1.0, weights, stride[:, None])
