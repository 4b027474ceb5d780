"""Brings the mask that an output's `where` names onto the grid of its result. It also has the float64 `Where`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from haloconv.axes.axis import label
from haloconv.steps.context import Context
from haloconv.steps.deskewed_masks import in_frame_of
from haloconv.steps.graph import Result, TableResult, named_arrays
from haloconv.steps.kinds.compute import is_doubtful
from haloconv.steps.kinds.resample import toward
from haloconv.steps.reference import Exact, Sampler, exact_results
from haloconv.steps.resampled import resampled
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.program import Value
from haloconv_workers.steps.where import Where

_SAME_SIZE = 1.001
"""A mask is finer than a result if the result's voxels are over this many times as long as its own."""


def fitted_mask_name(mask: str, of: str | None) -> str:
    """The name, among a job's fitted results, of a mask on the grid of the result `of`."""
    return f"{mask} on the grid of {of or 'x'}"


def mask_for(context: Context, name: str, mask: Result, result: Result) -> Value:
    """The mask with this name on a result's grid. Each voxel takes the mask's voxel that holds its centre."""
    if not isinstance(mask, Value):
        what = "a table" if isinstance(mask, TableResult) else "several arrays"
        raise JobError(f"{name} is {what}, and a mask is one array.", "Name a single array.")
    _, (value, *_) = named_arrays(result)
    mask = in_frame_of(dataclasses.replace(context, axes=context.graph.grid(mask).axes), name, mask, value)
    own, like = context.graph.grid(mask), context.graph.grid(result)
    context = dataclasses.replace(context, axes=own.axes)
    source, new_axes, grid = toward(context, mask, like)
    for axis, (length, wanted_length) in enumerate(zip(own.shape, like.shape)):
        is_finer = axis in new_axes and abs(new_axes[axis].map.scale) > _SAME_SIZE
        if is_finer or wanted_length == 1 < length:
            raise JobError(
                f"{name} has finer voxels than the result along {label(own.axes, axis)}, so a voxel of the result "
                "could lie partly inside it.",
                "Make the mask coarser first, with the step bin or reduce and statistic: max.",
            )
    nearest = resampled(context, source, new_axes, order=0, grid=grid, is_mask=True)
    return context.aligned({"the result": value, f"the mask {name}": nearest})[1]


@exact_results.register
def _where(step: Where, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    values, size = sources[0](region)
    mask = sources[1](region)
    inside = (mask.values != 0) & ~np.isnan(mask.values)
    size = np.where(is_doubtful(mask), np.inf, np.where(inside, size, 0))
    return [Exact(np.where(inside, values, step.outside), size)]
