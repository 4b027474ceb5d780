"""Adds the mask that `output.where` names to the steps of the output's result."""

from __future__ import annotations

import dataclasses
import math

from haloconv.design.computing import FittedImage, ImageResult
from haloconv.design.kept_integers import without_round_trip
from haloconv.design.results import storing
from haloconv.job.model import Job
from haloconv.outputs.nodata import Nodata
from haloconv.steps.fitted import FittedSteps
from haloconv.steps.masks import fitted_mask_name
from haloconv_workers.program import INPUT, Node, Value
from haloconv_workers.steps.unpack import Unpack
from haloconv_workers.steps.where import Where


def _is_read_as_stored(steps: FittedSteps, value: Value) -> bool:
    """True if a value is an input, or only its unpacking."""
    if value.node == INPUT:
        return True
    step, sources = steps.nodes[value.node]
    return isinstance(step, Unpack) and sources[0].node == INPUT


def _masked(all_steps: FittedSteps, of: tuple[str | None, ...], mask_name: str, outside: float) -> FittedSteps:
    """The steps for the results `of`, with the value `outside` wherever the mask is 0.

    A computed mask is stored on its own grid, so that a block can look at it before it reads anything else.
    """
    (mask,) = all_steps.results[mask_name].outputs
    stored = all_steps.stored if _is_read_as_stored(all_steps, mask) else all_steps.stored | {mask}
    (on_grid,) = all_steps.results[fitted_mask_name(mask_name, of[0])].outputs
    result = all_steps.only(*of).result
    added = [Node(Where(outside), (value, on_grid)) for name in of for value in all_steps.results[name].outputs]
    outputs = tuple(map(Value, range(len(all_steps.nodes), len(all_steps.nodes) + len(added))))
    grids = all_steps.grids | dict.fromkeys(outputs, result.grid)
    steps = all_steps._replace(nodes=(*all_steps.nodes, *added), grids=grids, stored=stored)
    return steps.with_results({None: result._replace(outputs=outputs)})


def within_mask(
    job: Job, fitted: FittedImage, of: tuple[str | None, ...], result: ImageResult, outside: float = math.nan
) -> ImageResult:
    """The result with the value `outside` wherever the mask of the job's one output is 0, if that has a mask."""
    if (mask := job.first_output.where) is None:
        return result
    steps = _masked(fitted.steps, of, mask, outside)
    computation = fitted.computation(job, steps, result.computation.program.output.name)
    return ImageResult(steps, computation, result.quantity)


def as_stored(
    job: Job, fitted: FittedImage, of: tuple[str | None, ...], result: ImageResult, nodata: Nodata, fill: complex
) -> ImageResult:
    """The result with the mask and the nodata value of the job's one output, whose fill value is `fill`."""
    # Masked voxels get the fill value. If that is an integer's nodata value, the steps must give NaN for it.
    result = within_mask(job, fitted, of, result, fill.real if nodata.hole is None else math.nan)
    computation = dataclasses.replace(result.computation, program=storing(job, result.computation.program, nodata))
    return result._replace(computation=without_round_trip(computation, result.steps))
