"""Computes parts of a job's result in this process, straight from the job's inputs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from haloconv.axes.axis import Axes
from haloconv.design.passes import Computation
from haloconv.evaluating.evaluation import Evaluation, with_kept_values
from haloconv.evaluating.parts import ProgramPart, cut_into_parts
from haloconv.evaluating.stored import stored_sources
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, slab_shape
from haloconv_workers.program import Value, pruned
from haloconv_workers.runtimes import get_runtime

_SPANNED_GAP = 256
"""Along the last two axes, a gap of up to this many voxels between wanted ones is computed, and then dropped."""
_SPANNED_VALUES = 1 << 25
"""The most voxels that are computed at once, if only some of them are wanted."""
_KEPT_CHOICES = 16


def _with_members(part: ProgramPart, members: Sequence[int]) -> ProgramPart:
    """The part that computes only some of several results."""
    program = part.program
    chosen = [program.outputs[member] for member in members]
    nodes, values, _ = pruned(program.nodes, chosen)
    outputs = tuple(values[output] for output in chosen)
    names = tuple(program.names[member] for member in members)
    return part._replace(program=dataclasses.replace(program, nodes=nodes, outputs=outputs, names=names))


def _spans(indices: Array, gap: int) -> list[tuple[int, int]]:
    """The spans that cover sorted indices, and that hold no gap longer than this."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > gap + 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


class JobResult:
    """A computation on a job's inputs. It keeps what a job would store between passes, and threads may share it."""

    def __init__(self, computation: Computation, marked: Collection[Value], axes: Axes, device: DeviceRequest) -> None:
        """`marked` has the values that the steps ask to have stored. Raises DeviceError."""
        self._computation = computation
        self._runtime = get_runtime(device)
        volume = computation.source.shape
        parts = cut_into_parts(computation.program, volume, computation.input_dtypes, marked, computation.window)
        inputs = stored_sources(computation.source, computation.strict, computation.extras)
        self._last = parts[-1]
        self._sources = with_kept_values(parts, volume, inputs, axes, self._runtime)
        self._evaluations: Cache[Evaluation] = Cache(_KEPT_CHOICES)

    def _evaluation(self, members: Sequence[int] | None) -> Evaluation:
        part = self._last if members is None else _with_members(self._last, members)
        return Evaluation(part, self._computation.source.shape, self._sources, self._runtime)

    def take(self, indices: Sequence[Array], members: tuple[int, ...] | None = None) -> Array:
        """The result at the sorted `indices` along each axis. `members` picks among several results."""
        evaluation = self._evaluations.get(members, functools.partial(self._evaluation, members))
        program = evaluation.program
        out: Array = np.empty(program.result_shape(tuple(map(len, indices))), program.output)
        if not out.size:
            return out
        least_gaps = [0] * (len(indices) - 2) + [_SPANNED_GAP] * 2
        gaps = [max(2 * reach, least) for reach, least in zip(evaluation.blocking.halo, least_gaps)]

        def positions(region: Region) -> Region:
            return Region.of([tuple(np.searchsorted(own, span).tolist()) for own, span in zip(indices, region.spans)])

        for region in map(Region.of, itertools.product(*map(_spans, indices, gaps))):
            if positions(region).shape == region.shape:
                evaluation.compute(self._computation.wanted(region), out[..., *positions(region).slices()])
                continue
            for piece in region.split(slab_shape(region.shape, _SPANNED_VALUES)):
                if (target := positions(piece)).size:
                    values: Array = np.empty(program.result_shape(piece.shape), program.output)
                    evaluation.compute(self._computation.wanted(piece), values)
                    picks = (own[span] - start for own, span, start in zip(indices, target.slices(), piece.start))
                    out[..., *target.slices()] = values[..., *np.ix_(*picks)]
        return out
