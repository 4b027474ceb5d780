"""Reads small boxes of what a deconvolution reads, and of the masks of its results, in this process on the CPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.evaluating.evaluation import Evaluation, Source, with_kept_values
from haloconv.evaluating.parts import cut_into_parts
from haloconv.steps.deconvolution.auto import is_auto
from haloconv.steps.fitted import FittedResult, FittedSteps
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.program import Value, pruned
from haloconv_workers.runtimes import get_runtime


class Stored(NamedTuple):
    """The values that one output stores, and the mask that its `where` gives them."""

    values: tuple[Value, ...]
    mask: Value | None


class SampledImage(NamedTuple):
    """An image with its steps, as far as choosing a count needs it."""

    steps: FittedSteps
    open_inputs: Callable[[], Sequence[Source]]
    """A function that opens the image, and then each extra input."""
    where: Callable[[str], str]
    outputs: Sequence[Stored] = ()


class _ValueReader:
    """Computes boxes of one value of the steps. Threads may share it."""

    def __init__(self, image: SampledImage, value: Value) -> None:
        self.grid = image.steps.grids[value]
        steps = image.steps.with_results({None: FittedResult((value,), (), self.grid, "unknown")})
        inputs = image.open_inputs()
        dtypes = [source.dtype for source in inputs]
        volume = steps.input_grid.shape
        program = steps.program(dtypes, None, image.where)
        parts = cut_into_parts(program, volume, dtypes, steps.stored, Region.whole(self.grid.shape))
        runtime = get_runtime("cpu")
        sources = with_kept_values(parts, volume, inputs, steps.input_grid.axes, runtime)
        self._evaluation = Evaluation(parts[-1], volume, sources, runtime)

    def prepare(self, box: Region) -> None:
        self._evaluation.prepare(box)

    def read(self, box: Region) -> Array:
        values = np.empty(box.shape, self._evaluation.program.output)
        self._evaluation.compute(box, values)
        return values


def _masks(image: SampledImage, node: int) -> list[Value]:
    """The masks within which a node's result is used. There are none if it may be used anywhere."""

    nodes = image.steps.nodes

    def is_known(mask: Value) -> bool:
        """A mask that is made from a deconvolution's result can't be computed before that has its count."""
        return not any(is_auto(step) for step, _ in pruned(nodes, [mask]).nodes)

    masks = [mask for values, mask in image.outputs if node in pruned(nodes, values).kept]
    known = [mask for mask in masks if mask is not None and is_known(mask)]
    return known if len(known) == len(masks) else []


class SourceReader:
    """Reads boxes of the source of one node. Threads may share it."""

    def __init__(self, image: SampledImage, node: int) -> None:
        self._source = _ValueReader(image, image.steps.nodes[node].sources[0])
        self._masks = [_ValueReader(image, mask) for mask in dict.fromkeys(_masks(image, node))]

    def prepare(self, box: Region) -> None:
        """Compute, on all cores, any statistic of the whole volume that a box needs."""
        self._source.prepare(box)

    def read(self, box: Region) -> Array:
        return self._source.read(box)

    def _inside(self, mask: _ValueReader, box: Region) -> Array:
        """For each voxel of a box, whether the mask's voxel that holds its centre is set."""
        between = self._source.grid.map.relative_to(mask.grid.map)

        def indices(centres: Sequence[Array]) -> list[Array]:
            rows = zip(between.matrix, between.offset, mask.grid.shape)
            return [
                np.clip(sum((a * c for a, c in zip(row, centres) if a), np.array(offset)), 0, length - 1).astype(int)
                for row, offset, length in rows
            ]

        corners = np.array(list(itertools.product(*((start + 0.5, stop - 0.5) for start, stop in box.spans))))
        hull = Region.of([(int(own.min()), int(own.max()) + 1) for own in indices(list(corners.T))])
        is_set = np.nan_to_num(mask.read(hull)) != 0
        if is_set.all() or not is_set.any():
            return is_set.any()
        centres = np.ix_(*(np.arange(*span) + 0.5 for span in box.spans))
        return is_set[tuple(own - start for own, start in zip(indices(centres), hull.start))]

    def inside(self, box: Region) -> Array:
        """Which voxels of a box any output keeps. The result broadcasts to the box's shape."""
        if not self._masks:
            return np.True_
        return functools.reduce(np.logical_or, (self._inside(mask, box) for mask in self._masks))
