"""Computes the identity of a job from its design."""

from __future__ import annotations

from collections.abc import Sequence

from haloconv.design.images import ImageDesign
from haloconv.inputs.described import take_samples
from haloconv.inputs.inventory import digest
from haloconv.inputs.model.reads import Read
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.outputs.formats.table import file_formats
from haloconv.publishing.fingerprint import Recipe
from haloconv.publishing.identity import Identity, reading_input


def identity_of(job: Job, opened: Sources, images: Sequence[ImageDesign], reads: Sequence[Read]) -> Identity:
    """The identity of a job that has these reads. Weights and code count by their content, if all of it can be seen."""
    hidden_code = [read for read in reads if read.unseen and read.is_code]
    file = None
    if formats := file_formats(job.output.path):
        file = formats[0].suffixes[0], formats[0].compression(job.output), job.output.pyramid or 1
    may_hold_nan = any(image.array.dtype.kind == "f" for image in opened.images)
    corrections = [correction for image in images for correction in image.steps.corrections]
    corrections = [correction for correction in corrections if may_hold_nan or not correction.needs_nan]
    corrections += [correction for image in opened.images for correction in image.corrections]
    # A nodata of 0 has the same Zarr metadata as none, but gives another result.
    nodata = {} if job.output.nodata is None else {"nodata": job.output.nodata}
    with reading_input(job, opened):
        recipe = Recipe(
            job=job,
            sources=opened,
            samples=take_samples(opened),
            meanings=[image.steps.meanings for image in images],
            weights=digest(sorted({used for image in images for used in image.weights})),
            functions=images[-1].functions,
            layouts=[
                (level.node.key, level.node.metadata | nodata) for image in images for level in image.output.levels
            ],
            file=file,
            halves_holes=any(image.bins_declared_holes for image in images),
            corrections=tuple(dict.fromkeys(corrections)),
        )
        return Identity(recipe, recipe.fingerprint, [read for read in reads if read.image], hidden_code)
