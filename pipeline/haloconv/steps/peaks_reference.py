"""The float64 counterpart of `peaks`. It compares the whole region with one shifted copy after another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from haloconv.steps.reference import NUDGE, Exact, Sampler, ValueSampler, exact_results, with_fft_rounding
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.peaks import Peaks


def _nearest_first(sides: Array) -> list[Shape]:
    """Each step from a voxel to another of the largest window."""
    steps = itertools.product(*(range(-(side // 2), (side + 1) // 2) for side in sides.max(0).tolist()))
    return sorted(steps, key=lambda step: sum(map(abs, step)))


@exact_results.register
def _peaks(step: Peaks, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    """Where rounding could decide if a voxel is a peak, either answer is right. An infinite size says so."""
    (source,) = sources
    held = region.grown(step.reach(len(volume))).intersection(Region.whole(volume))
    values, sizes = with_fft_rounding(source, held)
    is_stored = isinstance(source, ValueSampler) and source.is_stored
    doubts = np.zeros(held.shape) if is_stored else NUDGE * np.nan_to_num(sizes, posinf=np.inf)
    above = step.above
    if isinstance(source, ValueSampler) and source.dtype.kind == "f":
        with np.errstate(over="ignore"):
            above = min(float(source.dtype.type(above)), float(np.finfo(source.dtype).max))

    with np.errstate(invalid="ignore"):
        may_pass = (values + doubts > above) | np.isinf(doubts)
        positions = np.argwhere(may_pass[region.slices(held)]) + np.subtract(region.start, held.start)
        is_sure = (values - doubts > above)[tuple(positions.T)]
        table = np.array(step.sides)
        for move in _nearest_first(table):
            sides = (
                table[0] if step.row_axis is None else table[positions[:, step.row_axis] + held.start[step.row_axis]]
            )
            others = positions + move
            for axis, period in enumerate(step.periods):
                others[:, axis] = others[:, axis] % period if period else others[:, axis]
            counts = ((others >= 0) & (others < held.shape) & (move >= -(sides // 2)) & (move < (sides + 1) // 2)).all(
                1
            )
            own, other = (np.ravel_multi_index(tuple(at.T), held.shape, "clip") for at in (positions, others))
            counts &= own != other
            mine, theirs = values.take(own), values.take(other)
            doubt = doubts.take(own) + doubts.take(other)
            beats, may_beat = (
                counts & np.where(other < own, theirs >= bar, theirs > bar) for bar in (mine + doubt, mine - doubt)
            )
            is_sure &= ~may_beat & ~(counts & np.isinf(doubt))
            is_kept = ~beats | np.isinf(doubt)
            positions, is_sure = positions[is_kept], is_sure[is_kept]

    result = Exact(np.full(held.shape, np.nan), np.zeros(held.shape))
    at = tuple(positions.T)
    result.values[at] = values[at]
    result.size[at] = np.where(is_sure, sizes[at], np.inf)
    return [Exact(*(array[region.slices(held)] for array in result))]
