"""Sorts an image's axes into time points, planes and channels, as the TIFF formats of microscopy and MRC have them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from haloconv.axes.axis import Axes, Axis, spatial
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions.origins import ORIGIN
from haloconv.inputs.conventions.scales import CHANNEL_NAME
from haloconv.outputs.image import ImageRequest
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape


def merged_labels(labels: Sequence[Sequence[str]]) -> list[str]:
    """The labels of an axis that several axes are merged into, from the labels of each."""
    return [" ".join(filter(None, names)) for names in itertools.product(*labels)]


def _origin(request: ImageRequest) -> tuple[Quantity | None, ...]:
    grid = request.result_grid
    if not grid.has_origin:
        return ()
    own = tuple(map(grid.origin, range(len(grid.shape))))
    return (None, *own) if request.result_names else own


def held_extras(request: ImageRequest) -> list[str]:
    """The extras that the TIFF formats of microscopy hold. Several results give the channels their own names."""
    origin = [ORIGIN] if request.result_grid.has_origin else []
    return origin if request.result_names else [*origin, CHANNEL_NAME]


class Planes(NamedTuple):
    """A result's axes, sorted into time (T), depth (Z), channels (C), rows (Y) and columns (X)."""

    axes: Axes
    lengths: Shape
    """The length of each of `axes`."""
    groups: dict[str, list[int]]
    """For each of the letters TZCYX, the axes that are merged into it."""
    origin: tuple[Quantity | None, ...]
    """The first voxel's centre along each of `axes`. It is empty if the input doesn't say where it lies."""
    only_name: str | None
    """The name of an input's only channel, which has no axis."""

    @classmethod
    def of(cls, request: ImageRequest, title: str, turns_projections: bool = True) -> Planes:
        """Sort a result's axes. Several results become channels, within each channel of the input. Raises JobError.

        With `turns_projections`, a reduced axis becomes Z. A projection along y then shows as one image of z and x,
        and not as a stack of single rows.
        """
        axes = request.result_axes
        lengths = request.result_shape
        space = spatial(axes)
        if {str(axes[axis].name).lower() for axis in space} <= {"x", "y", "z"}:
            space.sort(key=lambda axis: str(axes[axis].name).lower(), reverse=True)
        if turns_projections and len(space) > 2:
            added = len(axes) - len(request.image.axes)
            space.sort(key=lambda axis: axis - added not in request.result_grid.reduced_axes)
        if len(space) < 2 or sum(lengths[axis] > 1 for axis in space[:-2]) > 1:
            raise JobError(
                f"{title} holds two or three spatial axes, and here are {len(space)}.",
                "Name the others in input.axes, as in [t, c, z, y, x], or end the path in .zarr.",
            )
        times = [i for i, axis in enumerate(axes) if axis.kind == "time"]
        channels = [i for i in range(len(axes)) if i not in space and i not in times]
        if request.result_names:
            channels = [*channels[1:], 0]
        groups = {"T": times, "Z": space[:-2], "C": channels, "Y": [space[-2]], "X": [space[-1]]}
        return cls(axes, lengths, groups, _origin(request), request.image.description.extras.get(CHANNEL_NAME))

    def order(self, letters: str) -> list[int]:
        return [axis for letter in letters for axis in self.groups[letter]]

    def length(self, letter: str) -> int:
        return math.prod(self.lengths[axis] for axis in self.groups[letter])

    def shape(self, letters: str) -> Shape:
        return tuple(map(self.length, letters))

    def spacing(self, letter: str) -> Quantity | None:
        group = self.groups[letter]
        long = [axis for axis in group if self.lengths[axis] > 1] or group[-1:]
        return self.axes[long[0]].spacing if len(long) == 1 else None

    def size_in(self, letter: str, unit: str) -> float | None:
        """The voxel size along a letter's axis. The result is None if there is none that converts to this unit."""
        spacing = self.spacing(letter)
        return spacing.in_units_of(Quantity(1, unit)) if spacing else None

    def origin_in(self, letter: str, unit: str) -> float | None:
        """The first voxel's centre along X, Y or Z. The result is None if that is not known."""
        group = self.groups[letter]
        start = self.origin[max(group, key=self.lengths.__getitem__)] if self.origin and group else None
        return start.in_units_of(Quantity(1, unit)) if start else None

    def channel_names(self) -> list[str]:
        """The name of each channel. The list is empty if no channel has a name."""

        def names(axis: Axis, length: int) -> Sequence[str]:
            return axis.labels or ([str(index) for index in range(length)] if length > 1 else [""])

        group = [axis for axis in self.groups["C"] if self.lengths[axis] > 1] or self.groups["C"]
        if not any(self.axes[axis].labels for axis in group):
            return [self.only_name] if self.only_name and self.length("C") == 1 else []
        return merged_labels([names(self.axes[axis], self.lengths[axis]) for axis in group])
