"""What the joining of files needs from each convention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from haloconv.inputs.model.image import Image
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

BY_INDEX = "Put the files on one grid. To join their pixels as they are, set input.pair_by to index."


class Joiner(Protocol):
    """A joiner compares each file with the first, and keeps only what the joined image needs of it."""

    axis: int | None
    """The axis of each file along which it is joined. With None, each file is one index of a new first axis."""

    def add(self, path: str, image: Image) -> Array:
        """Take one more file, and give its coordinates in the first file's units. Raises JobError."""

    def shown(self, value: float) -> str:
        """A coordinate as a user would write it."""

    def described(self, image: Image, order: Sequence[int]) -> Image:
        """Give the joined image its axes and description. `order` has the files' numbers along the joined axis."""


def disagreement(first: str, other: str, what: str, remedy: str = "Match only files of one kind.") -> JobError:
    return JobError(f"{first} and {other} can't be joined, because {what}.", remedy)
