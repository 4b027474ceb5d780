"""Sorts an image's axes into time points, planes and channels, as the TIFF formats of microscopy and MRC have them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from haloconv.base.axes import Axes, Axis, spatial
from haloconv.base.units import Quantity
from haloconv.outputs.image import ImageRequest
from haloconv_workers.core.region import Shape


def merged_labels(labels: Sequence[Sequence[str]]) -> list[str]:
    """The names along several axes that become one."""
    return [" ".join(filter(None, names)) for names in itertools.product(*labels)]


class Planes(NamedTuple):
    axes: Axes
    lengths: Shape
    """Those of `axes`."""
    groups: dict[str, list[int]]
    """By the letters TZCYX, the axes that become that one."""

    @classmethod
    def of(cls, request: ImageRequest, title: str) -> Planes:
        """Several results become channels, within each channel of the input. Raises ValueError."""
        axes = request.result_axes
        lengths = request.result_shape
        space = spatial(axes)
        if {str(axes[axis].name).lower() for axis in space} <= {"x", "y", "z"}:
            space.sort(key=lambda axis: str(axes[axis].name).lower(), reverse=True)
        if len(space) < 2 or sum(lengths[axis] > 1 for axis in space[:-2]) > 1:
            raise ValueError(
                f"{title} holds two or three spatial axes, and here are {len(space)}. Name the others in input.axes, "
                "as in [t, c, z, y, x], or end the path in .zarr."
            )
        times = [i for i, axis in enumerate(axes) if axis.kind == "time"]
        channels = [i for i in range(len(axes)) if i not in space and i not in times]
        if request.result_names:
            channels = [*channels[1:], 0]
        return cls(axes, lengths, {"T": times, "Z": space[:-2], "C": channels, "Y": [space[-2]], "X": [space[-1]]})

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
        """None if there is no voxel size, or if it measures something else."""
        spacing = self.spacing(letter)
        return spacing.in_units_of(Quantity(1, unit)) if spacing else None

    def channel_names(self) -> list[str]:
        """Empty if no channel has a name."""

        def names(axis: Axis, length: int) -> Sequence[str]:
            return axis.labels or ([str(index) for index in range(length)] if length > 1 else [""])

        group = [axis for axis in self.groups["C"] if self.lengths[axis] > 1] or self.groups["C"]
        if not any(self.axes[axis].labels for axis in group):
            return []
        return merged_labels([names(self.axes[axis], self.lengths[axis]) for axis in group])
