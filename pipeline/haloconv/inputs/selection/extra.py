"""A job's extra inputs, matched to its input and following its selection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv.array_io.array import Reader
from haloconv.axes.axis import label
from haloconv.axes.channel_names import channel_order
from haloconv.axes.matching import aligned, check_coordinates, match_axes
from haloconv.base.version import Correction
from haloconv.inputs.conventions.packing import decoded
from haloconv.inputs.model.image import Dataset, Image, View
from haloconv.inputs.selection.same_grid import Grid, check_same_location
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

_BY_INDEX = "give this extra input pair_by: index"
_CHANNELS_BY_INDEX = Correction("0.3.0", "an extra input's channels were paired by index, against their names")


@dataclass(frozen=True)
class ExtraInput:
    view: View
    matched: tuple[int | None, ...]
    """For each of its axes, the input's axis, or None where it has length 1."""
    strict: bool
    """Whether a missing chunk is an error."""
    corrections: tuple[Correction, ...] = ()

    def region(self, of_input: Region) -> Region:
        """The part of its view that goes with a region of the input's view."""
        return Region.of([(0, 1) if axis is None else of_input.spans[axis] for axis in self.matched])

    def stored_parts(self, of_input: Region) -> list[Region]:
        return [stored for _, stored in self.view.parts(self.region(of_input))]

    def read(self, reader: Reader, of_input: Region) -> Array:
        """With the input's axes, and length 1 on those that it lacks."""
        region = self.region(of_input)
        values = np.empty(region.shape, self.view.array.dtype)
        self.view.read(reader, region, values)
        return aligned(values, self.matched, len(of_input.shape))

    def needed(self, of_input: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        """Along each axis, the stored indices that go with these stored indices of the input."""
        picks = self.view.picks
        return [
            picks.get(own) or (range(1) if axis is None else of_input[axis]) for own, axis in enumerate(self.matched)
        ]


def _coordinate(image: Image, axis: int) -> Array | None:
    along = image.description.along(axis)
    return None if along is None else decoded(along.read(), along.attributes)


def _check_grid(image: Image, extra: Image, matched: Sequence[int | None]) -> None:
    indices = list(map(extra.indices, range(len(extra.axes))))
    for position, axis in enumerate(matched):
        if axis is not None:
            own, other = _coordinate(image, axis), _coordinate(extra, position)
            if own is not None and other is not None:
                check_coordinates(label(image.axes, axis), own, other[np.array(indices[position])], _BY_INDEX)
    whole = Grid(image.description, list(map(range, image.array.shape)))
    check_same_location(whole, Grid(extra.description, indices), matched, _BY_INDEX)


def match_extra(image: Image, extra: Dataset, spec: Input) -> ExtraInput:
    """The extra input's own selection comes first, and the image's is applied to that. Raises JobError."""
    if len(extra.images) > 1:
        raise JobError(f"{extra.root} has {len(extra.images)} images.", "Give the path of one.")
    own = extra.images[0]
    indices = list(map(own.indices, range(len(own.axes))))
    matched = match_axes(image.axes, image.array.shape, own.axes, tuple(map(len, indices)))
    if spec.pair_by == "position":
        _check_grid(image, own, matched)
    followed = image.view.picks
    picks = {}
    corrections: tuple[Correction, ...] = ()
    for position, axis in enumerate(matched):
        chosen = indices[position]
        if axis is not None and spec.pair_by != "index" and (labels := own.axes[position].labels):
            remedy = f"Rename them. To pair the channels as they are, {_BY_INDEX}."
            if order := channel_order(image.axes[axis].labels, [labels[index] for index in chosen], remedy):
                chosen = tuple(chosen[index] for index in order)
                corrections = (_CHANNELS_BY_INDEX,)
        if axis is not None and axis in followed:
            chosen = tuple(chosen[index] for index in followed[axis])
        if chosen != range(own.array.shape[position]):
            picks[position] = tuple(chosen)
    return ExtraInput(View(own.array, picks), matched, spec.missing_chunks == "error", corrections)
