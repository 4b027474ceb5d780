"""Finds the count of iterations from samples, by cross-validation.

Each sample is deconvolved without a tenth of its voxels, and the blurred estimate predicts those. The prediction
improves while the iterations restore the specimen, and worsens once they fit the noise.

The blur hides fine detail from the prediction. Points and filaments still sharpen after it has stopped improving, and
a smooth specimen is already gaining only noise. So the count is scaled by how sparse the restored detail is,
and by whether it stays so. Around bright points in a widefield stack, for example, noise soon makes it less sparse.
"""

from __future__ import annotations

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
from haloconv_workers.cpu.helpers import using_cores
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.deconvolution.algorithm import Algorithm
from haloconv_workers.steps.deconvolution.trial import Trial

_HELD_OUT_SHARE = 0.1
_LEAST_SCORED = 2000
"""Samples with fewer voxels in all can't tell one count from another."""
_LEAST_GAIN = 2e-4
"""A count predicts better than an earlier one if it lowers the deviance by this share."""
_COUNT_RATIO = 1.2
"""The ratio of each count that is scored to the one before."""
_PATIENCE = 2
"""The search ends after this many counts in a row that predict no better."""
_SCALE_PER_SPARSITY = 0.62
"""The count that predicts best is scaled by this times the sparsity, which is 1.25 for Gaussian noise.

This constant and the next three are fitted to the specimens of scripts/stacks.py.
"""
_MOST_SCALE = 1.4
"""Hot pixels are sparse too, so the scale has a limit."""
_FALL_POWER = 3
"""If the sparsity falls after that count, the scale falls with this power of it."""
_LEAST_SCALE = 0.75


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
    """The mean deviance of the voxels that were held out, after each count that was scored."""

    counts: tuple[int, ...] = ()
    deviances: tuple[float, ...] = ()


class Found(NamedTuple):
    iterations: int
    basis: Basis
    curve: Curve = Curve()


class _Score(NamedTuple):
    """The means of one trial after one count. The detail is the estimate less the blurred estimate."""

    deviance: float
    """The Poisson deviance of the voxels that are held out. A camera's gain scales it, but doesn't move its minimum."""
    absolute_detail: float
    squared_detail: float

    @property
    def sparsity(self) -> float:
        """The detail's root mean square over its mean size. That is large if a few voxels hold most of the detail."""
        return math.sqrt(self.squared_detail) / self.absolute_detail if self.absolute_detail else 1.0


class _ScoredTrial:
    def __init__(self, sample: Sample, limit: int, seed: int, cores: int) -> None:
        self._cores = cores
        self._is_scored = sample.is_scored
        # This generator's numbers are the same in every version of NumPy.
        is_drawn = np.random.RandomState(seed).random_sample(sample.values.shape) < _HELD_OUT_SHARE
        self._is_held_out = is_held_out = is_drawn & sample.is_scored
        step = dataclasses.replace(sample.step, algorithm=sample.step.algorithm._replace(iterations=limit + 1))
        self._trial = Trial(get_runtime("cpu"), step, sample.values, sample.start, is_held_out)
        # Adding a level to both sides allows for a camera's read noise, which would rule the deviance of dark voxels.
        self._level = float(sample.values[sample.is_scored].mean(dtype=np.float64))
        self._observed = sample.values[is_held_out].astype(np.float64) + self._level
        self.size = self._observed.size

    def score(self, count: int) -> _Score:
        with using_cores(lambda: self._cores):
            estimate, blurred = self._trial.advance(count)
        predicted = np.maximum(blurred[self._is_held_out], 0).astype(np.float64) + self._level
        deviances = 2 * (self._observed * np.log(self._observed / predicted) - self._observed + predicted)
        detail = np.abs(estimate - blurred)[self._is_scored].astype(np.float64)
        return _Score(float(deviances.sum()) / max(1, self.size), float(detail.mean()), float((detail**2).mean()))


def _pace(algorithm: Algorithm) -> _Pace:
    return _WITH_MOMENTUM if algorithm.has_momentum else _WITHOUT_MOMENTUM


def _scored_counts(pace: _Pace) -> Iterator[int]:
    count = 1
    while count <= pace.limit:
        yield count
        count = max(count + 1, round(count * _COUNT_RATIO**pace.power))


def _lowest(curve: Curve, best: int) -> float:
    """The count at the foot of the parabola through the best point and its neighbours, on a logarithmic axis."""
    if not 0 < best < len(curve.counts) - 1:
        return curve.counts[best]
    positions = np.log(curve.counts[best - 1 : best + 2])
    bend, slope, _ = np.polyfit(positions, curve.deviances[best - 1 : best + 2], 2)
    return math.exp(np.clip(-slope / (2 * bend), positions[0], positions[-1])) if bend > 0 else curve.counts[best]


def _scale(sparsity: float, later_sparsity: float) -> float:
    """The factor for the count that predicts best, from the sparsity at that count and at the end of the search."""
    fall = min(1.0, later_sparsity / sparsity)
    return max(_LEAST_SCALE, min(_SCALE_PER_SPARSITY * sparsity, _MOST_SCALE) * fall**_FALL_POWER)


def search(samples: Sequence[Sample], algorithm: Algorithm, pool: Executor, cores: int) -> Found:
    """The count for these samples, found on this many cores. Where they can't tell, `algorithm` keeps its own."""
    scored = sum(int(sample.is_scored.sum()) for sample in samples)
    if scored < _LEAST_SCORED:
        return Found(algorithm.iterations, "no signal")
    if 2 * sum(map(has_white_noise, (sample.values for sample in samples))) <= len(samples):
        return Found(algorithm.iterations, "no noise")
    pace = _pace(algorithm)
    # A small image is tried several times, each time without other voxels.
    repeats = max(1, min(SAMPLES // len(samples), SAMPLES * SAMPLE_VOXELS // sum(own.values.size for own in samples)))
    tried = [*samples] * repeats
    trials = [_ScoredTrial(sample, pace.limit, seed, max(1, cores // len(tried))) for seed, sample in enumerate(tried)]
    sizes = [trial.size for trial in trials]
    curve = Curve()
    best, sparsity = 0, 1.0
    for index, count in enumerate(_scored_counts(pace)):
        scores = list(pool.map(_ScoredTrial.score, trials, itertools.repeat(count)))
        score = _Score(*np.average(scores, 0, sizes).tolist())
        curve = Curve((*curve.counts, count), (*curve.deviances, score.deviance))
        if not index or score.deviance < (1 - _LEAST_GAIN) * curve.deviances[best]:
            best, sparsity = index, score.sparsity
        if index - best >= _PATIENCE:
            break
    scale = _scale(sparsity, score.sparsity) ** pace.power
    # A trial's iterations are all unmatched ones, and a deconvolution ends with a plain one besides.
    iterations = max(1, round(_lowest(curve, best) * scale)) + bool(algorithm.unmatched)
    if best == len(curve.counts) - 1 or iterations > pace.limit:
        return Found(pace.limit, "limit", curve)
    return Found(iterations, "samples", curve)
