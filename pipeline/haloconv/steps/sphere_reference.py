"""The float64 reference for weights that differ by row, and for a seam that is stored twice."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from haloconv.steps.reference import Exact, Sampler, correlated, exact_results, padded
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.row_weights import Band
from haloconv_workers.steps.by_row import ByRow
from haloconv_workers.steps.seam import RepeatedSeam


def _dense_weights(step: ByRow, rows: Array) -> Iterator[Array]:
    """The weights of each row as a matrix with its centre in the middle."""
    table = step.weights.table(rows)
    if isinstance(table, Band):
        yield from table.weights[:, :, None]
        return
    reach = step.weights.reach[0]
    for start, stop in zip(table.starts, table.starts[1:]):
        runs = table.spans[start:stop]
        half = max(-runs[:, 1].min(), (runs[:, 1] + (runs[:, 2] - 1) * runs[:, 4]).max())
        dense = np.zeros((2 * reach + 1, 2 * half + 1))
        for (down, left, count, at, stride), scale in zip(runs, table.scales[start:stop]):
            dense[reach + down, half + left + stride * np.arange(count)] += scale * table.weights[at : at + count]
        yield dense


@exact_results.register
def _by_row(step: ByRow, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    row_axis, column_axis = step.row_axis, step.column_axis
    held = region.grown(step.reach(len(volume)))
    x = padded(sources[0], held, volume, step.boundary)
    results = []
    rows = np.arange(*region.spans[row_axis])
    for row, dense in zip(rows.tolist(), _dense_weights(step, rows % volume[row_axis])):
        lengths = dict(zip((row_axis, column_axis), dense.shape))
        taps = [lengths.get(axis, 1) for axis in range(len(volume))]
        line = Region.of([(row, row + 1) if axis == row_axis else span for axis, span in enumerate(region.spans)])
        under = line.grown([length // 2 for length in taps]).slices(held)
        weights = (dense if column_axis is None or row_axis < column_axis else dense.T).reshape(taps)
        results.append(correlated(Exact(x.values[under], x.size[under]), [weights]))
    return [Exact(*(np.concatenate(parts, row_axis) for parts in zip(*results)))]


@exact_results.register
def _repeated_seam(step: RepeatedSeam, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    once = step.inner_volume(volume)
    inner = functools.cache(lambda part: exact_results(step.step, sources, once, part))

    def result(position: int, part: Region) -> Exact:
        return inner(part)[position]

    around = Boundary.everywhere("wrap", len(volume))
    return [padded(functools.partial(result, position), region, once, around) for position in range(step.results)]
