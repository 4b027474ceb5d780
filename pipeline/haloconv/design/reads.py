"""Lists everything that a job reads."""

from __future__ import annotations

from collections.abc import Sequence

from haloconv.design.images import ImageDesign
from haloconv.inputs.inventory import Needed
from haloconv.inputs.opening import Sources
from haloconv.job.model import Job
from haloconv.outputs.overlap import Source
from haloconv.settings.fields import paths_in


def read_paths(job: Job, opened: Sources) -> list[Source]:
    dataset = opened.main
    inputs = [dataset.root, *(path for image in dataset.images for path in image.array.paths())]
    sources = [("the input", path) for path in dict.fromkeys(inputs)]
    sources += [(f"the extra input {name}", extra.root) for name, extra in opened.extras.items()]
    sources += [("the weights", path) for path in paths_in(job.steps)]
    return [*sources, ("the job file", job.file)] if job.file else sources


def all_needed(images: Sequence[ImageDesign]) -> list[Needed]:
    """What is read of each image, and then of each extra input."""
    needed = [image.needed for image in images]
    # The fields of a plate share each extra input, and may need different parts of it.
    shared = needed[0] if len(needed) == 1 else [range(length) for length in images[0].output.image.array.shape]
    return needed + [extra.needed(shared) for extra in images[0].passes[0].extras]
