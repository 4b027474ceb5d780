"""Says where the voxels of a result lie on the input's stored array. Formats take origins and scales from that."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv.axes.axis import skewed_axis
from haloconv.axes.per_axis import step_in_columns
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions.origins import has_origin_in_lengths, stored_origin
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Image
from haloconv.inputs.selection.moved_coordinates import follow_coordinates
from haloconv.inputs.selection.regridding import follow_grid, follow_selection, selected_step
from haloconv_workers.core.grid import AxisMap, GridMap
from haloconv_workers.core.region import Shape

_ROUNDING = 1e-9
"""A map that differs from the identity by less than this, as after binning and resampling back, changes nothing."""
_ORIGIN_DECIMALS = 7
"""A deskewed origin is rounded to this many decimals of a voxel, so that a whole number of voxels is written as one."""


@dataclass(frozen=True)
class ResultGrid:
    """The grid of a result. It has the input's axes, and an axis that was reduced has length 1."""

    image: Image
    map: GridMap
    """How the grid lies on the image's selection."""

    @property
    def shape(self) -> Shape:
        return self.map.shape

    @functools.cached_property
    def changed_axes(self) -> frozenset[int]:
        """The axes along which the result has other voxels than the selection."""
        same = GridMap.identity(self.image.window.shape)
        differences = np.abs(np.subtract(self.map.matrix, same.matrix))
        largest = np.max([differences.max(axis=0), differences.max(axis=1), np.abs(self.map.offset)], axis=0)
        return frozenset(
            axis for axis, length in enumerate(self.shape) if length != same.shape[axis] or largest[axis] > _ROUNDING
        )

    @property
    def reduced_axes(self) -> frozenset[int]:
        """The axes that the steps have brought down to one voxel."""
        return frozenset(axis for axis in self.changed_axes if self.shape[axis] == 1)

    def _selection_map(self, axis: int) -> AxisMap:
        """The map of the selection on the stored array. An uneven selection counts on from its first index."""
        start = self.image.indices(axis)[0]
        step = selected_step(self.image, axis)
        return AxisMap.of_indices(range(start, start + step, step))

    @property
    def is_skewed(self) -> bool:
        """True if the result has several planes of a skewed stack that no step deskewed."""
        found = skewed_axis(self.image.axes)
        return bool(found and self.shape[found[0]] > 1 and found[1].cosine and not self.is_deskewed)

    @property
    def is_deskewed(self) -> bool:
        """True if the input is a skewed stack, and a step has sheared or rotated it."""
        return bool(self._deskewed_maps)

    @functools.cached_property
    def _deskewed_maps(self) -> dict[int, AxisMap]:
        """For a stack that was deskewed: the voxel size and the origin of the two axes, as maps on the stored ones.

        Positions count from the first stored voxel, which neither the shear nor the rotation moves.
        """
        if not (found := skewed_axis(self.image.axes)):
            return {}
        planes, skew = found
        pair = [planes, skew.along]
        matrix = np.array(self.map.matrix)[np.ix_(pair, pair)]
        if not matrix[0, 1] and not matrix[1, 0]:
            return {}
        step = step_in_columns(self.image.axes, planes)
        to_sample = skew.to_sample(step)
        first_centre = self.map.source_position((0.5,) * len(self.shape))
        first_stored = [first_centre[axis] - 0.5 + self.image.indices(axis)[0] for axis in pair]
        edges = to_sample @ matrix
        sizes = np.hypot(*edges)
        origins = np.round((to_sample @ first_stored) @ edges / sizes**2, _ORIGIN_DECIMALS)
        scales = (sizes / (step, 1)).tolist()
        return {
            axis: AxisMap(scale, float(origin) * scale + (1 - scale) / 2)
            for axis, scale, origin in zip(pair, scales, origins)
        }

    def stored_map(self, axis: int) -> AxisMap:
        """How one axis of the result lies on that axis of the stored array."""
        selection = self._selection_map(axis)
        if axis not in self.changed_axes:
            return selection
        if axis in self._deskewed_maps:
            return self._deskewed_maps[axis]
        own = AxisMap(self.map.matrix[axis][axis], self.map.offset[axis])
        return AxisMap(selection.scale * own.scale, selection.scale * own.offset + selection.offset)

    def selection_map(self, axis: int) -> AxisMap:
        """How one axis of the result lies on that axis of the selection."""
        stored = self.stored_map(axis)
        selection = self._selection_map(axis)
        return AxisMap(stored.scale / selection.scale, selection.position_of(stored.offset))

    def description(self) -> Selected:
        """The input's description, as it holds on this grid."""
        selected = follow_selection(self.image)
        if not self.changed_axes:
            return selected
        maps = {axis: self.selection_map(axis) for axis in self.changed_axes}
        return follow_grid(follow_coordinates(selected, self.image.window.shape, self.shape, maps), self.shape, maps)

    def stored_indices(self, axis: int) -> Sequence[int]:
        """The stored index of each of the result's entries along an axis. There are none if the steps changed it."""
        return () if axis in self.changed_axes else self.image.indices(axis)

    @property
    def coarseness(self) -> Shape:
        """For each axis, the number of the selection's voxels that one of the result's spans. A reduced axis has 1."""
        resized = self.changed_axes - self.reduced_axes
        scales = [self.selection_map(axis).scale if axis in resized else 1 for axis in range(len(self.shape))]
        return tuple(math.ceil(abs(scale) - _ROUNDING) for scale in scales)

    @property
    def has_origin(self) -> bool:
        """True if a file must say where the first voxel lies, because the input does or because the voxels moved."""
        sizes = [self.image.axes[axis].spacing for axis in self.changed_axes]
        is_moved_in_space = any(size and size.in_units_of(Quantity(1, "m")) for size in sizes)
        return is_moved_in_space or has_origin_in_lengths(self.image)

    def origin(self, axis: int) -> Quantity | None:
        """The first voxel's centre along an axis. The result is None if the axis has no voxel size."""
        spacing = self.image.axes[axis].spacing
        placement = self.image.placement
        if placement:
            first_stored = placement.translation[axis] / (abs(placement.scale[axis]) or 1)
        else:
            first_stored = stored_origin(self.image, axis)
        return spacing and Quantity((first_stored + self.stored_map(axis).first_centre) * spacing.value, spacing.unit)
