"""The graph of a job's passes, in which a pass follows the passes whose sinks it reads.

A stage is the passes that can run side by side, because earlier stages have stored all that they read::

    stage 0                 stage 1               stage 2
    image 0 -> pass 0  ->   pass 2         ->     pass 4
    image 1 -> pass 1  ->   pass 3

Passes are numbered stage by stage, and within a stage image by image. Ledgers hold the numbers of their blocks and
stages, so this order must not change.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from haloconv.design.passes import Pass
from haloconv.inputs.model.image import View


@dataclass(frozen=True)
class FromJob:
    """An input of a pass that is one of the job's inputs."""

    image: int
    """The position of the input among the images of the job's input, which the extra inputs follow."""


@dataclass(frozen=True)
class FromPass:
    """An input of a pass that another pass has stored."""

    index: int


Origin = FromJob | FromPass


class PassGraph:
    """A job's passes in the order in which they run, with where each input comes from."""

    def __init__(self, passes_by_image: Sequence[Sequence[Pass]], extras: Sequence[Sequence[View]] = ()) -> None:
        """Order the passes. In each image's list, a pass must come after the passes whose sinks it reads.

        `extras` has the views of the job's extra inputs for each image.
        """
        found: list[tuple[int, int, Pass]] = []
        # An input is matched with a sink as the same object, since two stores may show the same name.
        stage_of_array: dict[int, int] = {}
        for image, passes in enumerate(passes_by_image):
            for array_pass in passes:
                stage = 1 + max(stage_of_array.get(id(view.array), -1) for view in array_pass.inputs)
                stage_of_array[id(array_pass.sink.array)] = stage
                found.append((stage, image, array_pass))
        found.sort(key=lambda entry: entry[0])

        self.passes = tuple(array_pass for _, _, array_pass in found)
        self.stage_of = tuple(stage for stage, _, _ in found)
        """The stage of each pass."""
        self.stages = [list(group) for _, group in itertools.groupby(range(len(found)), self.stage_of.__getitem__)]
        """The indices of each stage's passes."""
        self.origins: list[tuple[Origin, ...]] = []
        """For each pass, the origin of each of its inputs."""
        writers = {id(array_pass.sink.array): FromPass(index) for index, array_pass in enumerate(self.passes)}
        for _, image, array_pass in found:
            numbered = enumerate(extras[image] if extras else (), len(passes_by_image))
            numbers = {id(view): number for number, view in numbered}
            inputs = array_pass.inputs
            self.origins.append(
                tuple(writers.get(id(view.array)) or FromJob(numbers.get(id(view), image)) for view in inputs)
            )

    def with_earlier(self, indices: Iterable[int]) -> set[int]:
        """These passes, and all those whose sinks they read directly or through others."""
        found = set(indices)
        for index in reversed(range(len(self.passes))):
            if index in found:
                found.update(origin.index for origin in self.origins[index] if isinstance(origin, FromPass))
        return found
