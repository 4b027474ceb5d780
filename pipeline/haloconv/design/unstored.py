"""Gives a result of a job as one computation, for a caller that shows it or returns it and doesn't store it."""

from __future__ import annotations

from haloconv.design.computing import FittedImage, ImageFitter, ImageResult
from haloconv.design.kept_integers import stored_dtype
from haloconv.design.masks import as_stored, within_mask
from haloconv.design.results import has_empty_regions, result_nodata
from haloconv.inputs.model.image import Dataset
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.outputs.formats.table import choose_format
from haloconv.outputs.image import fill_value, is_for_xarray
from haloconv.settings.fields import shown
from haloconv.steps.build import Wanted
from haloconv.steps.context import Notes
from haloconv.steps.deconvolution.auto import Choices, with_choices
from haloconv_workers.core.errors import JobError


def _as_in_output(job: Job, dataset: Dataset, fitted: FittedImage, name: str | None) -> ImageResult:
    """One result, with the values that the job's one output would store for it."""
    spec = job.first_output
    of = (name,)
    if fitted.steps.results[name].table:
        return within_mask(job, fitted, of, fitted.result(job, of, None))
    output = choose_format(spec, dataset)
    result = fitted.result(
        job, of, stored_dtype(job, fitted, of if output.keeps_results_apart else spec.results, output)
    )
    program = result.computation.program
    nodata = result_nodata(job, fitted, result, output)
    is_sparse = has_empty_regions(spec, program, output)
    fill = fill_value(fitted.image, program.output, nodata.hole, is_for_xarray(spec, dataset), is_sparse)
    return as_stored(job, fitted, of, result, nodata, fill or 0)


def unstored_fitter(job: Job, opened: Sources, of: str | None) -> ImageFitter:
    """A fitter whose steps have the result with the name `of`, beside those of the job's outputs."""
    if not isinstance(of, str | None):
        raise JobError(f"expected the name of one result, got {shown(of)}.", "For several, use the step bank.", "of")
    # In a job without outputs the caller may ask for any named result, so none of them is refused as unread.
    named = [step.name for step in job.steps if step.name and not job.outputs]
    return ImageFitter(job, opened, Notes(), [Wanted(name, "of") for name in (of, *named)])


def unstored_result(
    job: Job, opened: Sources, of: str | None = None, iterations: Choices = ()
) -> tuple[FittedImage, ImageResult]:
    """The job's first image, and its result with the name `of`, by default the last step's. No output is opened.

    If outputs store that result, it has the dtype, the nodata value and the mask of the first of them. `iterations`
    has the counts for `iterations: auto`.
    """
    fitted = unstored_fitter(job, opened, of).fit(opened.main.images[0])
    fitted = fitted._replace(steps=with_choices(fitted.steps, iterations))
    wanted = fitted.steps.results[of]
    for alone in map(job.for_output, range(len(job.outputs))):
        for name in alone.first_output.results:
            if fitted.steps.results[name].outputs == wanted.outputs:
                return fitted, _as_in_output(alone, opened.main, fitted, name)
    return fitted, fitted.result(job, [of], None)
