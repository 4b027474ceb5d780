"""Lists everything that a job reads. The protection of inputs, the fingerprint and the audits all use this list."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from haloconv.design.images import ImageDesign
from haloconv.inputs.collection import Collection
from haloconv.inputs.model.image import Dataset
from haloconv.inputs.model.reads import Needed, Read, paths_of
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.settings.fields import paths_in
from haloconv.steps.context import Notes


def _all_needed(images: Sequence[ImageDesign]) -> list[Needed]:
    """The part that is read of each image, and then of each extra input."""
    needed = [image.needed for image in images]
    # An extra input is read where the input is, unless several images share it or it has a grid of its own.
    follows_input = len(images) == 1 and not any(own.computation.program.input_grids for own in images[0].results)
    shared = needed[0] if follows_input else [range(length) for length in images[0].fitted.image.array.shape]
    return needed + [extra.needed(shared) for extra in images[0].fitted.extras]


def _image_paths(dataset: Dataset) -> Iterator[tuple[str, ...]]:
    """The paths of each image. A collection has a root of its own, such as a pattern, beside those of its members."""
    for member in dataset.members.values() if isinstance(dataset, Collection) else [dataset]:
        for image in member.images:
            yield tuple(dict.fromkeys([dataset.root, *paths_of(member, image)]))


def image_reads(opened: Sources, images: Sequence[ImageDesign]) -> tuple[Read, ...]:
    """The reads of the input's images and of the extra inputs, in the order of `opened.images`."""
    datasets = [("input", "the input", opened.main)]
    datasets += [(f"extra_inputs.{name}", f"the extra input {name}", extra) for name, extra in opened.extras.items()]
    needed = iter(_all_needed(images))
    return tuple(
        Read(key, role, paths, image.array.unseen, image, next(needed))
        for key, role, dataset in datasets
        for image, paths in zip(dataset.images, _image_paths(dataset), strict=True)
    )


def _function_reads(notes: Notes) -> Iterator[Read]:
    """The code of the functions that steps call, and the files and stores that they or their arguments name."""
    # A function is built again for each kind of image, and is the same each time.
    for function in dict(notes.functions).values():
        yield Read("steps", "a function's code", function.files, function.unseen, is_code=True)
        yield Read("steps", "what a function reads", function.data_paths)


def other_reads(job: Job, notes: Notes) -> tuple[Read, ...]:
    """The reads of all but the images: weights, code and the job file. `notes` are those of the fitted steps."""
    # A job may name weights that it doesn't load, such as those of a channel that it doesn't select.
    named_weights = Read("steps", "the kernel", tuple(paths_in(job.steps)))
    job_file = [Read("", "the job file", (job.file,))] if job.file else []
    return *dict.fromkeys(notes.reads), named_weights, *_function_reads(notes), *job_file
