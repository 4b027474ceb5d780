"""Finds the count of iterations from samples: the count after which more noise than detail is gained.

Each sample is deconvolved twice, each time without another tenth of its voxels. The two estimates differ only by what
those voxels say, so their difference measures the noise in the estimate, as a jackknife does. It needs no camera gain.

The truth is unknown, and a later estimate stands in for it. The squared distance to that estimate would be the error,
if the two had no noise in common. Adding twice the covariance of their noise corrects for that, as in Stein's estimate
of risk. The search ends when the corrected distance no longer falls.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from haloconv.steps.deconvolution.auto import Basis
from haloconv.tuning.samples import SAMPLE_VOXELS, SAMPLES, Sample
from haloconv.tuning.signal import has_white_noise
from haloconv_workers.core.layout import Array
from haloconv_workers.cpu.helpers import using_cores
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.deconvolution.algorithm import Algorithm
from haloconv_workers.steps.deconvolution.trial import Trial

_HELD_OUT_SHARE = 0.1
_LEAST_SCORED = 2000
"""Samples with fewer voxels in all can't tell one count from another."""
_COUNT_RATIO = 1.2
"""The ratio of each count that is scored to the one before."""
_LOOK_AHEAD = 3
"""The estimate that stands in for the truth is this many scored counts later."""
_NOISE_WEIGHT = 7.3
"""The factor that turns the product of two counts' `difference` into twice the covariance of their noise.

A jackknife with tenths would give 8.5. But the stand-in lacks some of the truth's detail, so the gain in detail looks
smaller than it is. This weight is fitted to the specimens of scripts/stacks.py.
"""
_DIVERGED = 10
"""An estimate has diverged if it is this many times as large as an earlier one. `wiener_butterworth` can diverge."""


class _Pace(NamedTuple):
    """How an algorithm's counts are searched."""

    power: int
    """The power to which ratios of counts are raised.

    With momentum, n iterations go as far as a number in proportion to n squared does without.
    """
    limit: int
    """The highest count that is taken."""


_WITH_MOMENTUM = _Pace(1, 200)
_WITHOUT_MOMENTUM = _Pace(2, 2000)


class Curve(NamedTuple):
    """The squared error after each count that was scored, less the least of them, as a share of the squared values."""

    counts: tuple[int, ...] = ()
    errors: tuple[float, ...] = ()


class Found(NamedTuple):
    iterations: int
    basis: Basis
    curve: Curve = Curve()


class _Estimates(NamedTuple):
    """The two estimates after one count, at the scored voxels of all samples."""

    mean: Array
    difference: Array


def _product(first: Array, second: Array) -> float:
    """The inner product. NumPy's own sum doesn't depend on the number of cores, as that of BLAS may."""
    return float(np.sum(first * second))


def _distance(own: _Estimates, later: _Estimates) -> float:
    """The squared error of an estimate, but for a constant that depends only on the later one."""
    apart = own.mean - later.mean
    return _product(apart, apart) + _NOISE_WEIGHT * _product(own.difference, later.difference)


def _pair_of_trials(sample: Sample, last_count: int, seed: int) -> list[Trial]:
    # This generator's numbers are the same in every version of NumPy.
    drawn = np.random.RandomState(seed).random_sample(sample.values.shape)
    step = dataclasses.replace(sample.step, algorithm=sample.step.algorithm._replace(iterations=last_count + 1))
    return [
        Trial(get_runtime("cpu"), step, np.where(is_held_out & sample.is_scored, np.nan, sample.values), sample.start)
        for is_held_out in (drawn < _HELD_OUT_SHARE, drawn > 1 - _HELD_OUT_SHARE)
    ]


def _run_trials(samples: Sequence[Sample], counts: Sequence[int], pool: Executor, cores: int) -> Iterator[_Estimates]:
    """Iterate each sample's two trials side by side, and yield their estimates after each of the counts."""
    # A small image is tried several times, each time without other voxels.
    repeats = max(1, min(SAMPLES // len(samples), SAMPLES * SAMPLE_VOXELS // sum(own.values.size for own in samples)))
    trials = [
        (trial, sample.is_scored)
        for seed, sample in enumerate([*samples] * repeats)
        for trial in _pair_of_trials(sample, counts[-1], seed)
    ]

    def advance(own: tuple[Trial, Array], count: int) -> Array:
        trial, is_scored = own
        with using_cores(lambda: max(1, cores // len(trials))):
            return trial.advance(count)[is_scored]

    for count in counts:
        estimates = list(pool.map(advance, trials, itertools.repeat(count)))
        first, second = (np.concatenate(estimates[side::2], dtype=np.float64) for side in (0, 1))
        yield _Estimates((first + second) / 2, first - second)


def _scored_counts(pace: _Pace) -> list[int]:
    """The counts up to the first beyond the limit, and those that stand in for its truth."""
    counts = [1]
    while len(counts) <= _LOOK_AHEAD or counts[-1 - _LOOK_AHEAD] <= pace.limit:
        counts.append(max(counts[-1] + 1, round(counts[-1] * _COUNT_RATIO**pace.power)))
    return counts


def _curve(counts: Sequence[int], estimates: Iterator[_Estimates]) -> Curve:
    """The errors up to the first count that is worse than the one before, or until the estimates diverge."""
    recent = collections.deque(itertools.islice(estimates, _LOOK_AHEAD + 1), _LOOK_AHEAD + 2)
    errors = [0.0]
    for later in estimates:
        recent.append(later)
        # A NaN fails this comparison too.
        if not np.abs(later.mean).sum() < _DIVERGED * np.abs(recent[0].mean).sum():
            break
        errors.append(errors[-1] + _distance(recent[1], later) - _distance(recent[0], later))
        if errors[-1] > errors[-2]:
            break
    squares = _product(recent[0].mean, recent[0].mean) or 1.0
    return Curve(tuple(counts[: len(errors)]), tuple((error - min(errors)) / squares for error in errors))


def _lowest(curve: Curve) -> float:
    """The count at the foot of the parabola through the best point and its neighbours, on a logarithmic axis."""
    best = int(np.argmin(curve.errors))
    if not 0 < best < len(curve.counts) - 1:
        return curve.counts[best]
    positions = np.log(curve.counts[best - 1 : best + 2])
    bend, slope, _ = np.polyfit(positions, curve.errors[best - 1 : best + 2], 2)
    return math.exp(-slope / (2 * bend))


def search(samples: Sequence[Sample], algorithm: Algorithm, pool: Executor, cores: int) -> Found:
    """The count for these samples, found on this many cores. Where they can't tell, `algorithm` keeps its own."""
    scored = sum(int(sample.is_scored.sum()) for sample in samples)
    if scored < _LEAST_SCORED:
        return Found(algorithm.iterations, "no signal")
    if 2 * sum(map(has_white_noise, (sample.values for sample in samples))) <= len(samples):
        return Found(algorithm.iterations, "no noise")
    pace = _WITH_MOMENTUM if algorithm.has_momentum else _WITHOUT_MOMENTUM
    counts = _scored_counts(pace)
    curve = _curve(counts, _run_trials(samples, counts, pool, cores))
    # A trial's iterations are all unmatched ones, and a deconvolution ends with a plain one besides.
    last_plain = int(bool(algorithm.unmatched))
    iterations = round(_lowest(curve)) + last_plain
    curve = curve._replace(counts=tuple(count + last_plain for count in curve.counts))
    return Found(pace.limit, "limit", curve) if iterations > pace.limit else Found(iterations, "samples", curve)
