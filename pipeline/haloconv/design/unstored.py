"""Gives a result of a job as one computation, for a caller that shows it or returns it and doesn't store it."""

from __future__ import annotations

import dataclasses

from haloconv.design.computing import FittedImage, ImageFitter, ImageResult
from haloconv.design.kept_integers import stored_dtype, without_round_trip
from haloconv.design.results import result_nodata, storing
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.outputs.formats.table import choose_format
from haloconv.settings.fields import shown
from haloconv.steps.build import Wanted
from haloconv.steps.context import Notes
from haloconv_workers.core.errors import JobError


def unstored_result(job: Job, opened: Sources, of: str | None = None) -> tuple[FittedImage, ImageResult]:
    """The job's first image, and its result with the name `of`, by default the last step's. No output is opened.

    If an output stores just that result, the result has the output's dtype and nodata value. It is not masked.
    """
    if not isinstance(of, str | None):
        raise JobError(f"expected the name of one result, got {shown(of)}.", "For several, use the step bank.", "of")
    # In a job without outputs the caller may ask for any named result, so none of them is refused as unread.
    named = [step.name for step in job.steps if step.name and not job.outputs]
    fitted = ImageFitter(job, opened, Notes(), [Wanted(name, "of") for name in (of, *named)]).fit(opened.main.images[0])
    wanted = fitted.steps.results[of]
    for index, spec in enumerate(job.outputs):
        stored = [fitted.steps.results[name].outputs for name in spec.results]
        if stored == [wanted.outputs] and not wanted.table:
            alone = job.for_output(index)
            output = choose_format(spec, opened.main)
            result = fitted.result(alone, [of], stored_dtype(alone, fitted, [of], output))
            nodata = result_nodata(alone, fitted, result, output)
            program = storing(alone, result.computation.program, nodata)
            computation = dataclasses.replace(result.computation, program=program)
            return fitted, result._replace(computation=without_round_trip(computation, result.steps))
    return fitted, fitted.result(job, [of], None)
