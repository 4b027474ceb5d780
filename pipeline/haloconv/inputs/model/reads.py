"""One entry in the list of everything that a job reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from haloconv.inputs.model.image import Dataset, Image

Needed = Sequence[Sequence[int]]
"""Along each axis of a stored array, the indices that a job reads."""


@dataclass(frozen=True)
class Read:
    """A read is an image, a set of weights, the code of a function, or the job file."""

    key: str
    """The key of the job that asks for it, such as `extra_inputs.flat`."""
    role: str
    """What messages call it, such as "the extra input flat"."""
    paths: tuple[str, ...]
    """The files, stores and patterns that it comes from, with their sidecars. URLs have no credentials."""
    unseen: str | None = None
    """Why `paths` may be incomplete, as a clause. An array from Python or a function can hide its sources."""
    image: Image | None = None
    """The image, if the job reads it block by block. Weights and code are read whole before the job runs."""
    needed: Needed = ()
    """The part of the image that the job reads."""
    is_code: bool = False
    """Whether it is the code of a function that a step calls."""


def paths_of(dataset: Dataset, image: Image) -> tuple[str, ...]:
    """The files, stores and patterns that one image of a dataset comes from."""
    return tuple(dict.fromkeys([dataset.root, *image.array.paths(), *image.sidecars]))
