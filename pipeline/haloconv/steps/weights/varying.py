"""Finds the positions of weights that vary over a volume, and holds their float64 reference."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from haloconv.axes import per_axis
from haloconv.axes.axis import label
from haloconv.steps.context import Context
from haloconv.steps.reference import Exact, Sampler, exact_result, exact_results
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.varying import SetGrid, Varying


def set_grid(context: Context, spec: WeightsSettings) -> SetGrid:
    with context.at("positions"):
        axes = per_axis.listed_axes(context.axes, list(spec.positions))
        positions = []
        for axis, given in zip(axes, spec.positions.values()):
            pixels = tuple(float(per_axis.in_pixels(context.axes, axis, one, context.volume)) for one in given)
            if any(a >= b for a, b in itertools.pairwise(pixels)):
                raise JobError(f"those along {label(context.axes, axis)} don't ascend.", "Sort them, with their sets.")
            positions.append(pixels)
    context.notes.position_axes.update(axes)
    return SetGrid(tuple(axes), tuple(positions))


def shares_of(grid: SetGrid, indices: Sequence[Array]) -> Iterator[Array]:
    """Each set's share at these indices along each axis of the volume."""
    along = []
    for axis, positions in zip(grid.axes, grid.positions):
        shape = [-1 if other == axis else 1 for other in range(len(indices))]
        along.append([np.interp(indices[axis], positions, hat).reshape(shape) for hat in np.eye(len(positions))])
    return (functools.reduce(np.multiply, factors) for factors in itertools.product(*along))


def _weighed(x: Exact, share: Array) -> Exact:
    return Exact(*(np.where(share > 0, share * part, 0) for part in x))


@exact_results.register
def _varying(step: Varying, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    def shares(part: Region) -> Iterator[Array]:
        return shares_of(step.grid, [np.arange(*span) % length for span, length in zip(part.spans, volume)])

    def weighed_source(number: int, part: Region) -> Exact:
        return _weighed(sources[0](part), next(itertools.islice(shares(part), number, None)))

    terms = []
    for number, share in enumerate(shares(step.needs(region, volume) if step.spreads else region)):
        if share.any() and step.spreads:
            terms.append(exact_result(step.sets[number], functools.partial(weighed_source, number), volume, region))
        elif share.any():
            terms.append(_weighed(exact_result(step.sets[number], sources[0], volume, region), share))
    return [Exact(*(functools.reduce(np.add, parts) for parts in zip(*terms)))]
