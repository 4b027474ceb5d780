"""A job's extra inputs, matched to its input and following its selection."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from haloconv.array_io.array import Reader
from haloconv.axes.axis import Axis, label, skewed_axis
from haloconv.axes.channel_names import channel_order
from haloconv.axes.matching import aligned, check_coordinates, check_lengths, match_axes
from haloconv.base.version import Correction
from haloconv.inputs.conventions.packing import decoded
from haloconv.inputs.model.image import Dataset, Image, View
from haloconv.inputs.selection.other_grid import locate_extra
from haloconv.inputs.selection.same_grid import Grid, check_same_location
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

_BY_INDEX = "give this extra input pair_by: index"
_CHANNELS_BY_INDEX = Correction("0.3.0", "an extra input's channels were paired by index, against their names")


class OwnAxis(NamedTuple):
    """An axis along which an extra input has other voxels than the input."""

    axis: int
    """The input's axis."""
    map: AxisMap
    """How the extra input's voxels lie on the input's view."""
    described: Axis
    """The axis as the extra input's own file describes it, with the selected length."""


@dataclass(frozen=True)
class ExtraGrid:
    """How the grid of an extra input differs from the input's."""

    lacking: tuple[int, ...] = ()
    """The input's axes that the extra input lacks, or along which it has one voxel."""
    own_axes: tuple[OwnAxis, ...] = ()
    mismatch: JobError | None = field(default=None, compare=False)
    """If it has axes of its own, the refusal to pair its voxels with the input's."""
    is_unplaced: bool = False
    """True if the extra input is a mask of a deskewed result. Its maps then follow only from the extents."""


@dataclass(frozen=True)
class ExtraInput:
    """An array that a program reads beside its input. Its regions have the input's axes, and lie on its own grid."""

    view: View
    matched: tuple[int | None, ...]
    """For each of its axes, the input's axis, or None where it has length 1."""
    strict: bool
    """Whether a missing chunk is an error."""
    corrections: tuple[Correction, ...] = ()
    grid: ExtraGrid = ExtraGrid()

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
        whole = {own.axis for own in self.grid.own_axes}
        return [
            self.view.picks.get(position) or (range(length) if axis is None or axis in whole else of_input[axis])
            for position, (axis, length) in enumerate(zip(self.matched, self.view.shape))
        ]


def _coordinate(image: Image, axis: int) -> Array | None:
    along = image.description.along(axis)
    return None if along is None else decoded(along.read(), along.attributes)


def _check_positions(image: Image, extra: Image, matched: Sequence[int | None], by_index: str) -> None:
    indices = list(map(extra.indices, range(len(extra.axes))))
    for position, axis in enumerate(matched):
        if axis is not None:
            own, other = _coordinate(image, axis), _coordinate(extra, position)
            if own is not None and other is not None:
                check_coordinates(label(image.axes, axis), own, other[np.array(indices[position])], by_index)
    whole = Grid(image.description, list(map(range, image.array.shape)))
    check_same_location(whole, Grid(extra.description, indices), matched, by_index)


def _on_view(image: Image, axis: int, stored: AxisMap) -> AxisMap:
    """A map on the input's stored array, as a map on its view."""
    if (picks := image.view.picks.get(axis)) is None:
        return stored
    step = 1 if axis in image.turned or len(picks) == 1 else picks[1] - picks[0]
    if axis not in image.turned and any(later - pick != step for pick, later in itertools.pairwise(picks)):
        raise JobError(f"The input's selection of {label(image.axes, axis)} is uneven.")
    view = AxisMap.of_indices(range(picks[0], picks[0] + step, step))
    return AxisMap(stored.scale / view.scale, view.position_of(stored.offset))


def match_grid(
    image: Image, extra: Image, pairs_by_index: bool = False, by_index: str = _BY_INDEX
) -> tuple[tuple[int | None, ...], ExtraGrid]:
    """The input's axis for each axis of an extra input, and the extra input's grid. Raises JobError.

    `by_index` tells the user how to pair the voxels wherever they lie.
    """
    shapes = image.axes, image.array.shape, extra.axes, extra.window.shape
    matched = match_axes(*shapes)
    lacking = tuple(axis for axis in range(len(image.axes)) if axis not in matched)
    try:
        check_lengths(*shapes)
        if not pairs_by_index:
            _check_positions(image, extra, matched, by_index)
        return matched, ExtraGrid(lacking)
    except JobError as error:
        mismatch = error
    own_axes = []
    try:
        for axis, stored in locate_extra(image, extra, matched, pairs_by_index).items():
            position = matched.index(axis)
            length = extra.window.shape[position]
            described = Axis(length=length) if position in extra.selected else extra.selected_axes[position]
            own_axes.append(OwnAxis(axis, _on_view(image, axis, stored), described))
    except JobError as error:
        is_same_shape = all(axis is None or image.array.shape[axis] == n for axis, n in zip(matched, shapes[-1]))
        if error.remedy and not is_same_shape:
            raise JobError(f"it lies on another grid than the input. {error.cause}", error.remedy) from None
        by_extent = "" if is_same_shape or pairs_by_index else f" To align the two by their extents, {by_index}."
        raise JobError(f"{mismatch.cause} {error.cause}", mismatch.remedy + by_extent) from None
    if not own_axes:
        raise mismatch
    return matched, ExtraGrid(lacking, tuple(own_axes), mismatch)


def _has_other_shape_than_stack(image: Image, extra: Image) -> bool:
    """True if the input is skewed, and an extra input has another length along an axis that deskewing changes."""
    if not (found := skewed_axis(image.axes)):
        return False
    planes, skew = found
    lengths = dict(zip(match_axes(image.axes, image.array.shape, extra.axes, extra.window.shape), extra.window.shape))
    return any(lengths[axis] != image.array.shape[axis] for axis in (planes, skew.along) if axis in lengths)


def match_extra(image: Image, extra: Dataset, spec: Input, may_be_deskewed: bool = False) -> ExtraInput:
    """The extra input's own selection comes first, and the image's is applied to that. Raises JobError.

    `may_be_deskewed` says that it is an output's mask in a job that deskews.
    """
    if len(extra.images) > 1:
        raise JobError(f"{extra.root} has {len(extra.images)} images.", "Give the path of one.")
    own = extra.images[0]
    indices = list(map(own.indices, range(len(own.axes))))
    is_unplaced = may_be_deskewed and _has_other_shape_than_stack(image, own)
    matched, grid = match_grid(image, own, spec.pair_by == "index" or is_unplaced)
    grid = replace(grid, is_unplaced=is_unplaced)
    apart = {own_axis.axis for own_axis in grid.own_axes}
    followed = {axis: picks for axis, picks in image.view.picks.items() if axis not in apart}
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
    return ExtraInput(View(own.array, picks), matched, spec.missing_chunks == "error", corrections, grid)
