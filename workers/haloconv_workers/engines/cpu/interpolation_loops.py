"""The loops that interpolate on the CPU. They mirror interpolate.cu.

Arrays are flat, and come with their strides in elements. Beside the axes that are interpolated, a loop runs over an
outer axis and an inner one. Each is given as its length, its stride in the source and its stride in the target.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from haloconv_workers.core.interpolation import SNAP
from haloconv_workers.core.layout import Array
from haloconv_workers.engines.cpu.compiling import compiled

Loop = tuple[int, int, int]

_TILE_POINTS = 480
"""The taps of this many points are found at once, and then serve the whole outer axis."""
_ROTATED_LAYERS = 15
"""The layers of a tile whose rows cross the planes. A single row would use little of each cache line that it reads."""


@compiled
def _blend(near: Any, far: Any, share: Any) -> Any:
    blended = near + share * (far - near)
    if abs(blended) < math.inf:
        return blended
    return near if share == 0 or far != far else (near - share * near if abs(near) < math.inf else near) + share * far


@compiled
def _between(x: Array, near: int, far: int, share: Any, out: Array) -> Any:
    """The blend of two stored values, in the dtype of `out`. Unsigned indices spare numba a test for negative ones."""
    return _blend(out.dtype.type(x[np.uint64(near)]), out.dtype.type(x[np.uint64(far)]), share)


@compiled
def resample_sheet(
    x: Array,
    read: int,
    out: Array,
    written: int,
    outer: Loop,
    inner: Loop,
    stride: int,
    taps: tuple[Array, Array, Array],
) -> None:
    """Interpolate along an axis with this `stride` in the target. The taps are offsets in the source."""
    near, far, share = taps
    for line in range(outer[0]):
        source, target = read + line * outer[1], written + line * outer[2]
        if inner[0] == 1:
            for j in range(share.size):
                out[np.uint64(target + j * stride)] = _between(x, source + near[j], source + far[j], share[j], out)
            continue
        for j in range(share.size):
            first, second, weight, row = source + near[j], source + far[j], share[j], target + j * stride
            for i in range(inner[0]):
                along = i * inner[1]
                out[np.uint64(row + i * inner[2])] = _between(x, first + along, second + along, weight, out)


@compiled
def _taps(position: float, start: int, length: int) -> tuple[int, int, float]:
    """The nearest index in an array that begins at `start`, the index beyond the position, and the latter's weight."""
    position = min(max(position, start), start + length - 1)
    near = math.floor(position + 0.5 + SNAP)
    share = abs(position - near)
    if share < SNAP:
        return near - start, near - start, 0.0
    return near - start, near - start + (1 if position > near else -1), share


@compiled
def _fill_tile(
    x: Array, read: int, out: Array, written: int, outer: Loop, inner: Loop, count: int, offsets: Array, shares: Array
) -> None:
    """Blend the first `count` points of a tile on every line. A helper for one point would make numba count references.

    A point has four offsets in the source and one in the target. Its shares are those of the far column on each of its
    two planes, and that of the far plane, which is NaN if no plane covers the point.
    """
    for line in range(outer[0]):
        source, target = read + line * outer[1], written + line * outer[2]
        if inner[0] == 1:
            for j in range(count):
                value = _between(x, source + offsets[0, j], source + offsets[1, j], shares[0, j], out)
                share = shares[2, j]
                if share != 0:
                    other = _between(x, source + offsets[2, j], source + offsets[3, j], shares[1, j], out)
                    value = _blend(value, other, share) if share > 0 else share
                out[np.uint64(target + offsets[4, j])] = value
            continue
        for j in range(count):
            first, second, third, fourth = offsets[0, j], offsets[1, j], offsets[2, j], offsets[3, j]
            near_share, far_share, share, row = shares[0, j], shares[1, j], shares[2, j], target + offsets[4, j]
            for i in range(inner[0]):
                at = source + i * inner[1]
                value = _between(x, at + first, at + second, near_share, out)
                if share != 0:
                    other = _between(x, at + third, at + fourth, far_share, out)
                    value = _blend(value, other, share) if share > 0 else share
                out[np.uint64(row + i * inner[2])] = value


@compiled
def deskew_sheet(
    x: Array,
    read: int,
    out: Array,
    written: int,
    outer: Loop,
    inner: Loop,
    source_axes: tuple[Loop, Loop],
    target_axes: tuple[Loop, Loop],
    slant: tuple[float, ...],
) -> None:
    """Interpolate a `Slant`, which is given as its numbers. An axis is its start, its length and its stride."""
    (first_plane, planes, plane_stride), (first_column, columns, column_stride) = source_axes
    (first_layer, layers, layer_stride), (first_result, results, result_stride) = target_axes
    plane_0, plane_by_layer, plane_by_column, column_0, column_by_layer, column_by_column, shear, depth, width = slant
    tile_layers = _ROTATED_LAYERS if plane_by_column else 1
    tile_columns = _TILE_POINTS // tile_layers
    offsets = np.empty((5, _TILE_POINTS), np.int64)
    shares = np.empty((3, _TILE_POINTS), out.dtype)
    for top in range(0, layers, tile_layers):
        for left in range(0, results, tile_columns):
            row_length = min(tile_columns, results - left)
            count = min(tile_layers, layers - top) * row_length
            for j in range(count):
                layer, result = top + j // row_length, left + j % row_length
                down, across = first_layer + layer, first_result + result
                plane = plane_0 + plane_by_layer * down + plane_by_column * across
                column = column_0 + column_by_layer * down + column_by_column * across
                is_covered = 0 <= plane + 0.5 + SNAP < depth and 0 <= column + 0.5 + SNAP < width
                near_plane, far_plane, plane_share = _taps(plane, first_plane, planes)
                shares[2, j] = plane_share if is_covered else math.nan
                offsets[4, j] = layer * layer_stride + result * result_stride
                for side in range(2):
                    own = far_plane if side else near_plane
                    on_plane = column + (plane - (own + first_plane)) * shear
                    near, far, shares[side, j] = _taps(on_plane, first_column, columns)
                    offsets[2 * side, j] = own * plane_stride + near * column_stride
                    offsets[2 * side + 1, j] = own * plane_stride + far * column_stride
            _fill_tile(x, read, out, written, outer, inner, count, offsets, shares)
