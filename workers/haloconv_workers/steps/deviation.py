"""The standard deviation of each voxel's window.

Sums of squares would lose the result under a large offset. So each part of a window keeps its count, its mean and its
squared deviations from that mean, and parts are merged by the formula of Chan, Golub and LeVeque. A stretch along an
axis is merged from stretches whose lengths are powers of 2, which all windows share.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.device import Device, Gpu
from haloconv_workers.core.formula import Formula, Operand, Term, call, record_formula
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.rank_problem import stretches_of
from haloconv_workers.core.region import Region, Shape, tile_with_halo
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cpu.pointwise import TEMPORARY_VALUES
from haloconv_workers.steps.base import Estimate, Slab
from haloconv_workers.steps.window import WindowStep

Moments = Sequence[Array]
"""Three arrays of one shape: the counts of values, their means, and the sums of their squared deviations."""
Stretch = tuple[Shape, int]
"""The first voxel of a part of a window, and its length along one axis."""

_WIDE = np.dtype(np.float64)
_TILE_VALUES = {"cpu": 1 << 17, "cuda": 1 << 23}
_ARRAYS_HELD = 16
"""A tile's values, and the moments of five kinds: those given, two lengths of stretches, and two totals."""
_FORMULA_TEMPORARIES = 8
_CPU_SECONDS_PER_MERGE = 6e-9
_BYTES_PER_MERGE = 9 * 8


def _of_one_value(value: Term) -> Sequence[Operand]:
    """A hole or an infinity makes the deviations NaN."""
    return 1.0, value, value - value


def _of_one_valid_value(value: Term) -> Sequence[Operand]:
    is_hole = call("isnan", value)
    mean = call("where", is_hole, 0.0, value)
    return call("where", is_hole, 0.0, 1.0), mean, mean - mean


def _merged(*terms: Term) -> Sequence[Operand]:
    count_a, mean_a, squares_a, count_b, mean_b, squares_b = terms
    count = count_a + count_b
    gap = mean_b - mean_a
    shift = gap * (count_b / call("max", count, 1.0))
    return count, mean_a + shift, squares_a + squares_b + shift * count_a * gap


def _deviation(count: Term, squares: Term, own: Term) -> Sequence[Operand]:
    """A window without values gives 0 / 0, which is a hole."""
    return [call("sqrt", squares / count)]


def _deviation_with_holes_kept(count: Term, squares: Term, own: Term) -> Sequence[Operand]:
    return [call("where", call("isnan", own), math.nan, *_deviation(count, squares, own))]


_MERGE = record_formula(6, _merged)


def _moments(runtime: Runtime, formula: Formula, sources: Sequence[Array]) -> Moments:
    results = [runtime.empty(sources[0].shape, _WIDE) for _ in range(3)]
    runtime.pointwise(formula, list(map(Layout.of, sources)), list(map(Layout.of, results)), _WIDE)(*sources, *results)
    return results


def _part(moments: Moments, corner: Sequence[int], shape: Shape) -> Moments:
    index = Region.whole(shape).moved(corner).slices()
    return [array[index] for array in moments]


def _along(axis: int, distance: int, point: Sequence[int]) -> Shape:
    return tuple(place + distance * (own == axis) for own, place in enumerate(point))


def _over_stretches(
    runtime: Runtime, moments: Moments, axis: int, stretches: Sequence[Stretch], shape: Shape
) -> Moments:
    """The moments of windows that consist of stretches along one axis. The result has this shape."""
    total: Moments = ()
    zero = (0,) * len(shape)
    for level in range(max(length for _, length in stretches).bit_length()):
        covered = 1 << level
        if level:
            shorter = _along(axis, -covered // 2, moments[0].shape)
            halves = (*_part(moments, zero, shorter), *_part(moments, _along(axis, covered // 2, zero), shorter))
            moments = _moments(runtime, _MERGE, halves)
            del halves
        for corner, length in stretches:
            if length & covered:
                part = _part(moments, _along(axis, length % covered, corner), shape)
                total = _moments(runtime, _MERGE, (*total, *part)) if total else part
    return total


@dataclass(frozen=True)
class Deviation(WindowStep):
    """The deviation is that of the values themselves, as NumPy's `std` is. It is computed in float64."""

    def _taps(self, ndim: int) -> Shape:
        return self.stencil.spread(self.stencil.shape, ndim, 1)

    def _sweeps(self, ndim: int) -> list[tuple[int, list[Stretch], Shape]]:
        """For each sweep: its axis, its stretches, and the sides of its window. A box takes one sweep for each axis."""
        stencil = self.stencil
        if stencil.nonzero == stencil.size:
            lines = zip(stencil.axes, stencil.shape)
            return [(axis, [((0,) * ndim, taps)], _along(axis, taps - 1, (1,) * ndim)) for axis, taps in lines]
        axis = stencil.axes[-1]
        corners, lengths = stretches_of(stencil.dense.reshape(self._taps(ndim)) != 0, axis)
        return [(axis, list(zip(map(tuple, corners.tolist()), lengths.tolist())), self._taps(ndim))]

    def _tile(self, device: Device, shape: Shape) -> Shape:
        return tile_with_halo(shape, self._taps(len(shape)), _TILE_VALUES[device.kind])

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        ndim = len(volume)
        sweeps = self._sweeps(ndim)
        anchor = self.stencil.spread(self.stencil.anchor, ndim, 0)
        start = record_formula(1, _of_one_value if self.hole_rule == "propagate" else _of_one_valid_value)
        finish = record_formula(3, _deviation_with_holes_kept if self.hole_rule == "preserve" else _deviation)
        tile_shape = self._tile(runtime.device, target.region.shape)

        def filter_tile(x: Array, tile: Region, out: Array) -> None:
            """`tile` counts from the corner of `x`."""
            axes = zip(tile.spans, anchor, self._taps(ndim))
            covered = Region.of([(a - before, b - before + taps - 1) for (a, b), before, taps in axes])
            values = runtime.empty(covered.shape, _WIDE)
            extend(x, covered, self.boundary, values)
            moments = _moments(runtime, start, [values])
            for axis, stretches, sides in sweeps:
                shape = tuple(length - side + 1 for length, side in zip(moments[0].shape, sides))
                moments = _over_stretches(runtime, moments, axis, stretches, shape)
            operands = moments[0], moments[2], values[tile.slices(covered)]
            runtime.pointwise(finish, list(map(Layout.of, operands)), [Layout.of(out)], _WIDE)(*operands, out)

        def run(x: Array, out: Array) -> None:
            for piece in self.pieces(target.region, volume):
                held = self.needs(piece, volume)
                to_held = [a - b for a, b in zip(piece.start, held.start)]
                values, results = x[held.slices(source.region)], out[piece.slices(target.region)]
                for tile in Region.whole(piece.shape).split(tile_shape):
                    filter_tile(values, tile.moved(to_held), results[tile.slices()])

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        tile = self._tile(device, target.region.shape)
        padded = math.prod(length + taps - 1 for length, taps in zip(tile, self._taps(len(volume))))
        merges = 0
        for _, stretches, _ in self._sweeps(len(volume)):
            lengths = [length for _, length in stretches]
            merges += max(lengths).bit_length() + sum(map(int.bit_count, lengths))
        each = _BYTES_PER_MERGE / device.bandwidth if isinstance(device, Gpu) else _CPU_SECONDS_PER_MERGE
        seconds = merges * each * padded * target.region.size / math.prod(tile)
        temporaries = min(_FORMULA_TEMPORARIES * padded, TEMPORARY_VALUES)
        return Estimate((), seconds, _WIDE.itemsize * (_ARRAYS_HELD * padded + temporaries))

    def of_constant(self, value: float) -> float | None:
        if not self.is_same_beyond(value):
            return None
        return 0.0 if math.isfinite(value) else math.nan
