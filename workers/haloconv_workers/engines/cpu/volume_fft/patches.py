"""The lengths that the CPU's 3-D FFT can transform, their passes, and the cheapest patch for a problem."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, DType, Numbers
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Shape, ceil_div, even_share
from haloconv_workers.engines.cpu import patch_fft

LANES = 8
"""The columns that are transformed side by side, and the radix of the last pass."""
RADICES = (2, 3, 4, 5, 6, 7, 8)
"""The radices of the other passes."""
ROW = 2 * LANES
"""The floats of one complex number in each lane."""
GROUP = LANES * ROW
"""The floats of one butterfly of the last pass."""
_FOLDS = (1, 2, 1)
"""Along each axis, the real values that make one complex value."""
_LONGEST_USUAL = 512
"""The strips of a longer axis leave the first cache, so only long weights get one."""
_LEAST_USED = 1 / 3
"""A patch that gives outputs for less than this share of its length is not tried, unless it is the only one."""
_CACHED_PLANE_BYTES = 256 << 10
"""A larger plane and its transposed copy leave the second cache."""
_PLANE_SECONDS = (0.38e-9, 0.025e-9)
"""For each byte of a plane that is transformed one way: the seconds that copies take, and those of each pass."""
_COLUMN_SECONDS = (0.25e-9, 0.07e-9)
"""The same for the sweep across the planes, which has three transforms."""
_SECONDS_PER_PATCH = 300e-6


@functools.cache
def _radices(count: int) -> tuple[int, ...] | None:
    """The fewest and most even radices whose product is `count`, or None if there are none."""
    if count == 1:
        return ()
    rests = ((radix, _radices(count // radix)) for radix in RADICES if count % radix == 0)
    options = [(radix, *rest) for radix, rest in rests if rest is not None]
    return min(options, key=lambda radices: (len(radices), sum(radices)), default=None)


def passes_of(length: int, dtype: DType) -> tuple[Numbers, Array]:
    """All passes but the last of a complex transform, and their twiddles as pairs of floats.

    The table starts with the number of passes. Each is then its radix, its number of blocks, the distance between a
    butterfly's rows, and where its twiddles start.
    """
    passes = []
    twiddles = np.zeros(0, complex)
    span = length
    for radix in _radices(length // LANES) or ():
        turns = np.outer(np.arange(span // radix), np.arange(1, radix)) / span
        passes.append((radix, length // span, span // radix, 2 * len(twiddles)))
        twiddles = np.append(twiddles, np.exp(-2j * np.pi * turns))
        span //= radix
    return np.array([len(passes), *itertools.chain(*passes)], np.int64), twiddles.view(np.float64).astype(dtype)


class _Cut(NamedTuple):
    """One way to cover an axis with patches."""

    length: int
    outputs: int
    patches: int
    passes: int


def _cut(needed: int, fold: int, outputs: int, patches: int) -> _Cut:
    """The cut with the shortest length that is at least `needed`."""
    unit = fold * LANES
    groups = next(groups for groups in itertools.count(ceil_div(needed, unit)) if _radices(groups) is not None)
    return _Cut(groups * unit, outputs, patches, 1 + len(_radices(groups) or ()))


@functools.lru_cache(maxsize=1024)
def _cuts(extent: int, taps: int, shared_zeros: int, fold: int) -> list[_Cut]:
    """The cuts worth trying. One patch is shorter by `shared_zeros`, since it may wrap round into them."""
    longest = max(_LONGEST_USUAL * fold, 4 * taps)
    least = math.ceil((taps - 1) * _LEAST_USED / (1 - _LEAST_USED))
    cuts = []
    if extent + taps - 1 - shared_zeros <= longest:
        cuts.append(_cut(max(extent + taps - 1 - shared_zeros, taps, extent), fold, extent, 1))
    wanted = range(min(longest - taps + 1, extent - 1), least, -max(fold * LANES, taps // 8))
    for outputs in dict.fromkeys(even_share(extent, most) for most in wanted):
        cuts.append(_cut(outputs + taps - 1, fold, outputs, ceil_div(extent, outputs)))
    return cuts


def has_zeros_beyond(problem: Problem, axis: int) -> bool:
    return problem.boundary.modes[axis] == "constant" and problem.boundary.cval == 0


def _shared_zeros(problem: Problem, axis: int) -> int:
    """How many zeros of the boundary lie under the weights at both ends of an axis."""
    start = problem.shift[axis]
    stop = start + problem.target.shape[axis] + problem.taps[axis] - 1
    return max(0, min(-start, stop - problem.source.shape[axis])) if has_zeros_beyond(problem, axis) else 0


class Patches(NamedTuple):
    """How a problem is cut, along the three axes of its weights."""

    shape: Shape
    outputs: Shape
    seconds: float
    """For the whole problem."""


def cheapest_patches(problem: Problem) -> Patches:
    stencil = problem.stencil
    extents = [problem.target.shape[axis] for axis in stencil.axes]
    zeros = [_shared_zeros(problem, axis) for axis in stencil.axes]
    options = list(map(_cuts, extents, stencil.shape, zeros, _FOLDS))
    # Each field of these cuts is an array, whose axes are the options along z, y and x.
    tables: list[Any] = [np.array(cuts).T for cuts in options]
    z, y, x = _Cut(*tables[0][:, :, None, None]), _Cut(*tables[1][:, :, None]), _Cut(*tables[2])
    plane_bytes = y.length * x.length * float(problem.dtype.itemsize)
    spill = 1 + 0.08 * np.log2(np.maximum(plane_bytes / _CACHED_PLANE_BYTES, 1))
    plane = (_PLANE_SECONDS[0] + _PLANE_SECONDS[1] * (y.passes + x.passes)) * spill
    column = _COLUMN_SECONDS[0] + _COLUMN_SECONDS[1] * z.passes
    planes = np.minimum(z.length, z.outputs + stencil.shape[0] - 1) + z.outputs
    each = plane_bytes * (plane * planes + column * z.length) + _SECONDS_PER_PATCH
    seconds = each * z.patches * y.patches * x.patches
    crowding = np.maximum(plane_bytes * (z.length + stencil.shape[0]) / patch_fft.PATCH_BYTES, 1)
    best = np.unravel_index(np.argmin(seconds * crowding), seconds.shape)
    cuts = [own[index] for own, index in zip(options, best)]
    sheets = problem.target.size // math.prod(extents)
    return Patches(tuple(cut.length for cut in cuts), tuple(cut.outputs for cut in cuts), float(seconds[best]) * sheets)
