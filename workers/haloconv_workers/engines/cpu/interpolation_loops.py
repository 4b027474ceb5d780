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

_STRIP = 512
"""The taps of so many columns are found at once, and then serve the whole outer axis."""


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
def _from_planes(x: Array, at: int, offsets: Array, shares: Array, j: int, out: Array) -> Any:
    near = _between(x, at + offsets[j, 0], at + offsets[j, 1], shares[j, 0], out)
    if shares[j, 2] == 0:
        return near
    return _blend(near, _between(x, at + offsets[j, 2], at + offsets[j, 3], shares[j, 1], out), shares[j, 2])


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
    offsets = np.empty((_STRIP, 4), np.int64)
    shares = np.empty((_STRIP, 3), out.dtype)
    is_covered = np.empty(_STRIP, np.bool_)
    for layer in range(layers):
        for start in range(0, results, _STRIP):
            count = min(_STRIP, results - start)
            for j in range(count):
                down, across = first_layer + layer, first_result + start + j
                plane = plane_0 + plane_by_layer * down + plane_by_column * across
                column = column_0 + column_by_layer * down + column_by_column * across
                is_covered[j] = 0 <= plane + 0.5 + SNAP < depth and 0 <= column + 0.5 + SNAP < width
                near_plane, far_plane, shares[j, 2] = _taps(plane, first_plane, planes)
                for side in range(2):
                    own = far_plane if side else near_plane
                    on_plane = column + (plane - (own + first_plane)) * shear
                    near, far, shares[j, side] = _taps(on_plane, first_column, columns)
                    offsets[j, 2 * side] = own * plane_stride + near * column_stride
                    offsets[j, 2 * side + 1] = own * plane_stride + far * column_stride
            for line in range(outer[0]):
                source = read + line * outer[1]
                target = written + line * outer[2] + layer * layer_stride + start * result_stride
                if inner[0] == 1:
                    for j in range(count):
                        value = _from_planes(x, source, offsets, shares, j, out) if is_covered[j] else math.nan
                        out[np.uint64(target + j * result_stride)] = value
                    continue
                for j in range(count):
                    for i in range(inner[0]):
                        at = source + i * inner[1]
                        value = _from_planes(x, at, offsets, shares, j, out) if is_covered[j] else math.nan
                        out[np.uint64(target + j * result_stride + i * inner[2])] = value
