"""Finds a few small boxes of one channel that hold structure. The same data always gives the same boxes."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from haloconv.steps.deconvolution.auto import AutoChannel, AutoDeconvolution
from haloconv.steps.value_grid import ValueGrid
from haloconv.tuning.sampled_image import SourceReader
from haloconv.tuning.signal import structure
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

SAMPLES = 4
SAMPLE_VOXELS = 1 << 16
"""The size of a sample, unless the PSF needs a larger one. There are then fewer."""
_LEAST_MARGINS = 3
"""A sample is at least this many times as long as the margin, in which the estimate is free to explain it."""
_BATCH = 16
"""The number of boxes that are read at a time."""
_ENOUGH = 2 * SAMPLES
"""The reading ends once this many boxes have structure."""
_MOST_READ = 512
_MOST_VISITED = 4096
"""The most boxes that are considered. One that a mask excludes is not read."""
_LEAST_SATURATED = 10
"""If this many voxels of a sample have its highest value, the camera is taken to have been saturated there."""
_GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


class Sample(NamedTuple):
    step: AutoDeconvolution
    start: Shape
    values: Array
    """The values without the camera's offset. Holes and saturated voxels are NaN."""
    is_scored: Array
    """True for the voxels that have a value and that an output keeps."""
    structure: float


def _sample_shape(extent: Shape, margin: Shape) -> Shape:
    """A box of about `SAMPLE_VOXELS` with the PSF's proportions. It has one voxel along an axis that isn't filtered."""
    margins = float(_LEAST_MARGINS)
    while True:
        shape = tuple(min(length, max(1, round(margins * width))) for length, width in zip(extent, margin))
        is_whole = all(side == length or not width for side, length, width in zip(shape, extent, margin))
        if is_whole or math.prod(shape) >= SAMPLE_VOXELS:
            return shape
        margins *= 1.02


class Tiling:
    """Boxes of one shape that cover the selected part of one image's channel."""

    def __init__(self, channel: AutoChannel, grid: ValueGrid, open_reader: Callable[[], SourceReader]) -> None:
        self.step = channel.step
        self.open_reader = open_reader
        # A thin selection is deconvolved with its true neighbours, and so a sample has some too.
        around = grid.window.grown(channel.step.margin).intersection(Region.whole(grid.shape))
        spans = list(around.spans)
        if channel.axis is not None and channel.position is not None:
            spans[channel.axis] = channel.position, channel.position + 1
        self._region = Region.of(spans)
        self._shape = _sample_shape(self._region.shape, channel.step.margin)
        self._counts = tuple(map(ceil_div, self._region.shape, self._shape))

    def __len__(self) -> int:
        return math.prod(self._counts)

    def box(self, number: int) -> Region:
        """The boxes are evenly spaced from face to face, so neighbours may overlap."""
        axes = zip(np.unravel_index(number, self._counts), self._counts, self._region.shape, self._shape)
        corner = [int(index) * (length - side) // max(1, count - 1) for index, count, length, side in axes]
        return Region.whole(self._shape).moved(corner).moved(self._region.start)


def _scattered(tilings: Sequence[Tiling]) -> Iterator[tuple[Tiling, Region]]:
    """Each box of all the images once, in an order of which any beginning is spread evenly."""
    firsts = [0, *itertools.accumulate(map(len, tilings))]
    total = firsts[-1]
    stride = next(n for n in itertools.count(round(total * _GOLDEN_SECTION)) if math.gcd(n, total) == 1)
    for count in range(total):
        number = (total // 2 + count * stride) % total
        index = bisect.bisect_right(firsts, number) - 1
        yield tilings[index], tilings[index].box(number - firsts[index])


class _Candidate(NamedTuple):
    step: AutoDeconvolution
    reader: SourceReader
    box: Region
    is_inside: Array

    def read(self) -> Sample:
        values = self.reader.read(self.box)
        is_highest = values == np.fmax.reduce(values, None)
        if np.count_nonzero(is_highest) >= _LEAST_SATURATED:
            values[is_highest] = np.nan
        is_scored = self.is_inside & ~np.isnan(values)
        return Sample(self.step, self.box.start, values, is_scored, structure(np.where(is_scored, values, np.nan)))


def _candidates(tilings: Sequence[Tiling]) -> Iterator[_Candidate]:
    for tiling, box in itertools.islice(_scattered(tilings), _MOST_VISITED):
        reader = tiling.open_reader()
        if (is_inside := reader.inside(box)).any():
            reader.prepare(box)
            yield _Candidate(tiling.step, reader, box, is_inside)


def find_samples(tilings: Sequence[Tiling], pool: Executor) -> list[Sample]:
    """The boxes with the most structure among those that are read. There may be none."""
    candidates = itertools.islice(_candidates(tilings), _MOST_READ)
    found: list[Sample] = []
    while len(found) < _ENOUGH and (batch := list(itertools.islice(candidates, _BATCH))):
        found += [sample for sample in pool.map(_Candidate.read, batch) if sample.structure]
    found.sort(key=lambda sample: -sample.structure)
    count = min(SAMPLES, ceil_div(SAMPLES * SAMPLE_VOXELS, found[0].values.size)) if found else 0
    return found[:count]
