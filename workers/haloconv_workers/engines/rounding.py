"""How large an FFT's rounding can be, and which of its outputs can be trusted. All FFT engines follow these rules.

An FFT spreads the rounding of a patch's largest values over the whole patch. So each engine measures its patches in
cells of four neighbouring values, and derives a bound on that rounding, the noise.

- An output under the noise becomes zero. Zeros then stay zeros, and rounding changes no output's sign.
- A patch is troubled if the noise matters to its faintest cell that isn't zero, or if its sums could overflow.
- In a troubled patch, every output that doesn't stand far above the noise is computed again in another way.

`cpu/mending.py` does that on the CPU, and rounding.cuh on the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil

CELL = 4
"""The values in a cell. A cell's size is the sum of their absolute values."""
TRUSTED = 1250
"""An output is right to a thousandth if it is this many times the noise. rounding.cuh has this number too."""
_ROUNDINGS = 2
"""The noise in units of epsilon, for the largest cell under the sum of the absolute weights."""
_MOST_SAMPLES = 2.0**31
"""A patch sums fewer values than this."""
_CAMERA_RANGE = 2.0**16
_SAMPLED_VALUES = 512

_least_level: ContextVar[Array | None] = ContextVar("least_level", default=None)


class Levels(NamedTuple):
    """The sizes of a patch's cells."""

    largest: float = 0.0
    total: float = 0.0
    faintest: float = math.inf
    """The least that isn't zero."""

    def joined(self, other: Levels) -> Levels:
        return Levels(max(self.largest, other.largest), self.total + other.total, min(self.faintest, other.faintest))


class Noise(NamedTuple):
    """The verdict on one patch."""

    size: float
    is_troubled: bool


class Sensitivity(NamedTuple):
    """How a patch's levels become its noise, for one set of weights. rounding.cuh has the same struct."""

    per_largest: float
    per_total: float
    """A few bright points make less noise than a bright region does. The patch's total shows the difference."""
    faint_per_noise: float
    """A cell is too faint if it is under the noise times this."""
    overflowing: float
    """With a larger cell than this, the transform may overflow."""

    def noise(self, levels: Levels) -> Noise:
        least = least_level()
        floor = 0.0 if least is None else CELL * float(least[0])
        size = min(self.per_largest * levels.largest, self.per_total * levels.total)
        is_faint = max(levels.faintest, floor) < size * self.faint_per_noise
        return Noise(size, is_faint or levels.largest > self.overflowing)


@functools.lru_cache(maxsize=64)
def _sum_and_peak(stencil: Stencil) -> tuple[float, float]:
    sizes = [np.abs(part) for part in stencil.parts]
    with np.errstate(over="ignore"):
        return math.prod(float(part.sum()) for part in sizes), math.prod(float(part.max()) for part in sizes)


def sensitivity(stencil: Stencil, dtype: DType, magnification: float) -> Sensitivity:
    """The sensitivity of an FFT in `dtype`. See `Problem.magnification`."""
    total, peak = _sum_and_peak(stencil)
    limits = np.finfo(dtype)
    rounding = _ROUNDINGS * float(limits.eps)
    return Sensitivity(
        rounding * total,
        2 * rounding * peak,
        TRUSTED * CELL * magnification / total if total else 0.0,
        float(limits.max) / _MOST_SAMPLES / max(1.0, total),
    )


def least_level() -> Array | None:
    """The level that `iterating_on` has set, as one value on the device. Infinity turns the rules off."""
    return _least_level.get()


def are_rules_off() -> bool:
    """Tell if `iterating_on` has turned the rules off. Only the CPU asks, since a GPU's host would have to wait."""
    least = least_level()
    return least is not None and bool(least[0] == math.inf)


def _typical_size(runtime: Runtime, values: Array) -> float:
    """The median size of a sample of the values that are finite and not zero, or infinity if it has none."""
    each = _SAMPLED_VALUES ** (1 / max(1, sum(n > 1 for n in values.shape)))
    sample = values[tuple(slice(None, None, math.ceil(n / each)) for n in values.shape)]
    sizes = np.abs(runtime.download(sample.copy()))
    usable = np.sort(sizes[(sizes > 0) & np.isfinite(sizes)])
    return float(usable[usable.size // 2]) if usable.size else math.inf


@contextlib.contextmanager
def iterating_on(runtime: Runtime, observed: Array) -> Iterator[None]:
    """Within this context, FFTs are judged by the range of `observed`, and not by that of their own sources.

    A deconvolution's estimate falls toward zero in the background, so its own range soon exceeds any bound. Values
    under the median of the observed ones that aren't zero need no more accuracy than that median does. Observed values
    within the range of a 16-bit camera need no second computation at all.

    `observed` has the arithmetic's dtype. It may have holes.
    """
    median = _typical_size(runtime, observed)
    level = median if runtime.largest(observed) > median * _CAMERA_RANGE else math.inf
    token = _least_level.set(runtime.upload(np.array([level], observed.dtype)))
    try:
        yield
    finally:
        _least_level.reset(token)
