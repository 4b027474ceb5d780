"""Finds the count of iterations from samples, by cross-validation.

Each sample is deconvolved without a tenth of its voxels, and the blurred estimate predicts those. The prediction
improves while the iterations restore the specimen, and worsens once they fit the noise.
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
_PATIENCE = 2
"""The search ends after this many counts in a row that predict no better."""


class _Pace(NamedTuple):
    """How an algorithm's counts are searched."""

    ratio: float
    """The ratio of each count that is scored to the one before."""
    beyond: float
    """The ratio of the count that is taken to the one that predicts best.

    The blur hides fine detail from the prediction, so the estimate still improves after the prediction has stopped.
    The ratio is fitted to the simulated stacks of scripts/bench_iterations.py.
    """
    limit: int
    """The highest count that is taken."""


_WITH_MOMENTUM = _Pace(1.2, 1.25, 200)
_WITHOUT_MOMENTUM = _Pace(1.2**2, 1.25**2, 2000)
"""With momentum, n iterations go as far as a number in proportion to n squared does without."""


class Curve(NamedTuple):
    """The mean deviance of the voxels that were held out, after each count that was scored."""

    counts: tuple[int, ...] = ()
    deviances: tuple[float, ...] = ()


class Found(NamedTuple):
    iterations: int
    basis: Basis
    curve: Curve = Curve()


class _ScoredTrial:
    def __init__(self, sample: Sample, limit: int, seed: int, cores: int) -> None:
        self._cores = cores
        # This generator's numbers are the same in every version of NumPy.
        is_drawn = np.random.RandomState(seed).random_sample(sample.values.shape) < _HELD_OUT_SHARE
        is_held_out = is_drawn & sample.is_scored
        step = dataclasses.replace(sample.step, algorithm=sample.step.algorithm._replace(iterations=limit + 1))
        self._trial = Trial(get_runtime("cpu"), step, sample.values, sample.start, is_held_out)
        # Adding a level to both sides allows for a camera's read noise, which would rule the deviance of dark voxels.
        self._level = float(sample.values[sample.is_scored].mean(dtype=np.float64))
        self._observed = sample.values[is_held_out].astype(np.float64) + self._level
        self.size = self._observed.size

    def deviance(self, count: int) -> float:
        """The sum of the Poisson deviances. A camera's gain only scales it, and so doesn't move its minimum."""
        with using_cores(lambda: self._cores):
            predicted = np.maximum(self._trial.predict(count), 0).astype(np.float64) + self._level
        return 2 * float((self._observed * np.log(self._observed / predicted) - self._observed + predicted).sum())


def _pace(algorithm: Algorithm) -> _Pace:
    return _WITH_MOMENTUM if algorithm.has_momentum else _WITHOUT_MOMENTUM


def _scored_counts(pace: _Pace) -> Iterator[int]:
    count = 1
    while count <= pace.limit:
        yield count
        count = max(count + 1, round(count * pace.ratio))


def _lowest(curve: Curve, best: int) -> float:
    """The count at the foot of the parabola through the best point and its neighbours, on a logarithmic axis."""
    if not 0 < best < len(curve.counts) - 1:
        return curve.counts[best]
    positions = np.log(curve.counts[best - 1 : best + 2])
    bend, slope, _ = np.polyfit(positions, curve.deviances[best - 1 : best + 2], 2)
    return math.exp(np.clip(-slope / (2 * bend), positions[0], positions[-1])) if bend > 0 else curve.counts[best]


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
    held_out = sum(trial.size for trial in trials)
    curve = Curve()
    best = 0
    for index, count in enumerate(_scored_counts(pace)):
        deviance = sum(pool.map(_ScoredTrial.deviance, trials, itertools.repeat(count))) / held_out
        curve = Curve((*curve.counts, count), (*curve.deviances, deviance))
        if deviance < (1 - _LEAST_GAIN) * curve.deviances[best]:
            best = index
        if index - best >= _PATIENCE or curve.counts[best] * pace.beyond > pace.limit * pace.ratio:
            break
    # A trial's iterations are all unmatched ones, and a deconvolution ends with a plain one besides.
    iterations = round(_lowest(curve, best) * pace.beyond) + bool(algorithm.unmatched)
    return Found(min(iterations, pace.limit), "samples" if iterations <= pace.limit else "limit", curve)
