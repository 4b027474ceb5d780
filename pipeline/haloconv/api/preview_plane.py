"""Chooses the plane of a result that a preview shows, and the plane of the input that goes with it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.api.described import image_with
from haloconv.axes.axis import Axes, label, spatial
from haloconv.inputs.model.image import Image
from haloconv.inputs.selection.select import selected_indices
from haloconv.outputs.result_grid import ResultGrid
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, ceil_div

_SIDE = 512
"""The most pixels along each side of a plane that the caller has not chosen."""
_LEAST_SIDE = 32
_INPUT_SIDE = 4096
"""A side spans at most this many of the input's pixels, unless it would then be shorter than `_LEAST_SIDE`."""
_MOST_PIXELS = 4096**2


class ShownPlane(NamedTuple):
    """The voxels of one picture."""

    indices: Sequence[Sequence[int]]
    """The rising indices along each axis. All but the shown axes have one."""
    shown: Sequence[int]
    """The axes of the picture's rows and columns. There are fewer than two if the array has no more."""

    @property
    def arrays(self) -> list[Array]:
        return [np.asarray(along) for along in self.indices]

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, 1, *(len(self.indices[axis]) for axis in self.shown))[-2:]

    def aspect(self, axes: Axes) -> float:
        """A pixel's height over its width. It is 1 unless both voxel sizes are known, and measure the same thing."""
        if len(self.shown) < 2:
            return 1.0
        height, width = (axes[axis].spacing for axis in self.shown)
        steps = [(own[-1] - own[0]) / (len(own) - 1) for own in map(self.indices.__getitem__, self.shown)]
        return ((height and width and height.in_units_of(width)) or 1.0) * steps[0] / steps[1]

    def is_upward(self, image: Image, axes: Axes) -> bool:
        """Whether the first row belongs at the bottom: FITS viewers draw it there, and a map has north at the top."""
        if len(self.shown) < 2:
            return False
        rows = axes[self.shown[0]]
        if rows.is_on_map or rows.parallels is not None:
            return not rows.falls
        return image.description.fits is not None


def _shown_axes(axes: Axes, lengths: Sequence[int], preferred: Sequence[int] = ()) -> list[int]:
    """The last two axes that have several voxels. The preferred ones come first, and then the spatial ones."""
    space = spatial(axes)
    long = [axis for axis, length in enumerate(lengths) if length > 1]
    return sorted(sorted(long, key=lambda axis: (axis in preferred, axis in space, axis))[-2:])


def _on_result(grid: ResultGrid, axis: int, selection: Any) -> Sequence[int]:
    """The result's indices that a selection means. They are the input's own, unless the steps changed the axis."""
    if axis in grid.changed_axes:
        known = grid.description()
        return selected_indices(
            image_with(known.axes, grid.shape, grid.image.array.dtype, known.description), axis, selection
        )
    positions = {index: position for position, index in enumerate(grid.image.indices(axis))}
    chosen = selected_indices(grid.image, axis, selection)
    if outside := [index for index in chosen if index not in positions]:
        raise JobError(
            f"index {outside[0]} is not in the job's selection.", "Choose from that, or change input.select."
        )
    return [positions[index] for index in chosen]


def result_plane(grid: ResultGrid, axes: Axes, picked: Mapping[int, Any], whole: set[int]) -> ShownPlane:
    """A plane of the result, within what is `picked` by axis. Its sides are cut to their middles, but for `whole`."""
    available: list[Sequence[int]] = list(map(range, grid.shape))
    for axis, selection in picked.items():
        with located(f"select.{label(axes, axis)}"):
            available[axis] = sorted(set(_on_result(grid, axis, selection)))
    shown = _shown_axes(axes, list(map(len, available)))
    sizes = [math.hypot(*column) for column in zip(*grid.map.matrix)]
    indices = []
    for axis, along in enumerate(available):
        side = min(len(along), _SIDE, max(_LEAST_SIDE, int(_INPUT_SIDE / sizes[axis])))
        count = 1 if axis not in shown else len(along) if axis in whole else side
        start = (len(along) - count + 1) // 2 if axis in shown or axis in spatial(axes) else 0
        indices.append(along[start : start + count])
    if (pixels := math.prod(map(len, indices))) > _MOST_PIXELS:
        raise JobError(f"a plane of {pixels:,} pixels is too large to draw.", "Choose at most 4096x4096.", "select")
    return ShownPlane(indices, shown)


def input_plane(image: Image, grid: GridMap, plane: ShownPlane) -> ShownPlane:
    """The plane of the input's selection through the middle of a result's plane, over the same extent."""
    lengths = image.window.shape
    if grid == GridMap.identity(lengths):
        return plane
    ends = [(along[0], along[-1] + 1) for along in plane.indices]
    corners = np.array([grid.source_position(corner) for corner in itertools.product(*ends)])
    box = Region(tuple(map(math.floor, corners.min(axis=0))), tuple(map(math.ceil, corners.max(axis=0))))
    spans = [range(min(max(0, a), n - 1), max(1, min(b, n))) for (a, b), n in zip(box.spans, lengths)]
    shown = _shown_axes(image.axes, list(map(len, spans)), plane.shown)
    indices = [
        span[:: ceil_div(len(span), _INPUT_SIDE)] if axis in shown else [span[len(span) // 2]]
        for axis, span in enumerate(spans)
    ]
    return ShownPlane(indices, shown)
