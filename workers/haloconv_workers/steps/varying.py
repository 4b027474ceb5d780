"""Correlation with weights that vary with position: a blend of sets of weights that lie on a grid."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.formula import Formula, Term, call, fold_terms, record_formula
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep, costliest_of_each_class
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.profile import Profile


class SetGrid(NamedTuple):
    """Where the sets lie, in row-major order. A set's share is linear between positions, and constant beyond them."""

    axes: Shape
    positions: tuple[tuple[float, ...], ...]
    """For each of the axes, in pixels and ascending."""

    def moved(self, by: Shape) -> SetGrid:
        moved = (tuple(p + by[axis] for p in positions) for axis, positions in zip(self.axes, self.positions))
        return SetGrid(self.axes, tuple(moved))

    def coordinates(self, region: Region, volume: Shape) -> list[Array]:
        """Along each of the axes, where each index of the region lies in the grid: 1.5 is between positions 1 and 2."""
        return [
            np.interp(np.arange(*region.spans[axis]) % volume[axis], positions, range(len(positions)))
            for axis, positions in zip(self.axes, self.positions)
        ]

    def sets_in(self, region: Region, volume: Shape) -> Iterator[tuple[Shape, Region]]:
        """Each set that has a share in the region, by its index in the grid, with the box around that share."""
        choices = []
        for axis, along in zip(self.axes, self.coordinates(region, volume)):
            start = region.start[axis]
            candidates = range(math.floor(along.min()), math.ceil(along.max()) + 1)
            covered = {index: np.flatnonzero(np.abs(along - index) < 1) for index in candidates}
            choices.append([(p, (start + int(at[0]), start + int(at[-1]) + 1)) for p, at in covered.items() if at.size])
        for choice in itertools.product(*choices):
            spans = dict(enumerate(region.spans)) | {axis: span for axis, (_, span) in zip(self.axes, choice)}
            yield tuple(index for index, _ in choice), Region.of(list(spans.values()))

    def shares(self, index: Shape, region: Region, volume: Shape, dtype: DType) -> list[Profile]:
        """Their product is one set's share in the region."""
        return [
            Profile(axis, np.maximum(1 - np.abs(along - own), 0).astype(dtype))
            for axis, own, along in zip(self.axes, index, self.coordinates(region, volume))
        ]

    def widest_share(self, axis: int, length: int) -> int:
        """The most indices in which one set has a share, along an axis of the volume that has this length."""
        if axis not in self.axes:
            return length
        positions = self.positions[self.axes.index(axis)]
        ends = [min(0, positions[0]), *positions, max(length, positions[-1])]
        return math.ceil(max(after - before for before, after in zip(ends, ends[2:])))

    def number(self, index: Shape) -> int:
        return int(np.ravel_multi_index(index, [len(positions) for positions in self.positions]))


class _Part(NamedTuple):
    """The work for one set."""

    linear: Linear
    grid_index: Shape
    reached: Region
    """The part of the target that the set adds to."""


def _weighed(values: Term, shares: Sequence[Term]) -> Term:
    """A hole counts for nothing where the set has no share."""
    share = fold_terms("multiply", shares)
    return call("where", share, share * values, 0.0)


def _weighing(shares: int) -> Formula:
    return record_formula(1 + shares, lambda values, *terms: [_weighed(values, terms)])


def _adding(shares: int) -> Formula:
    return record_formula(
        2 + shares, lambda total, values, *terms: [total + (_weighed(values, terms) if terms else values)]
    )


@dataclass(frozen=True)
class Varying(UnaryStep):
    """With shares `s`, either `sum(w_i(s_i x))`, which spreads each value by the weights at its own position, or
    `sum(s_i w_i(x))`, which gathers each result by those at its own. Each set works only where it has a share.
    """

    sets: tuple[Linear, ...]
    """They have one boundary."""
    grid: SetGrid
    spreads: bool

    takes_complex = False

    def reach(self, ndim: int) -> Shape:
        return tuple(map(max, zip(*(linear.reach(ndim) for linear in self.sets))))

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(map(any, zip(*(linear.wraps(ndim) for linear in self.sets))))

    def _parts(self, volume: Shape, wanted: Region) -> Iterator[_Part]:
        ndim = len(volume)
        wraps = self.wraps(ndim)
        for index, box in self.grid.sets_in(self.needs(wanted, volume) if self.spreads else wanted, volume):
            linear = self.sets[self.grid.number(index)]
            reach = linear.reach(ndim)
            reached = box.grown(reach) if self.spreads else box
            spans = reached.intersection(wanted).spans
            for axis, (start, stop) in enumerate(reached.grown(reach).spans):
                # The source then ends at the faces, so only the whole axis can be wrapped round them.
                if wraps[axis] and wanted.spans[axis] == (0, volume[axis]) and (start < 0 or stop > volume[axis]):
                    spans[axis] = wanted.spans[axis]
            if Region.of(spans).size:
                yield _Part(linear, index, Region.of(spans))

    def _slabs(self, part: _Part, volume: Shape, source: Slab, dtype: DType) -> tuple[Slab, Slab]:
        """What the set's weights read and write."""
        held = part.linear.needs(part.reached, volume)
        read = Slab.contiguous(held, dtype) if self.spreads else source.part(held)
        return read, Slab.contiguous(part.reached, dtype)

    def _bind_part(self, part: _Part, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        dtype = target.layout.dtype
        read, filtered = self._slabs(part, volume, source, dtype)
        weighed = read.region if self.spreads else part.reached
        shares = self.grid.shares(part.grid_index, weighed, volume, dtype)
        share_layouts = [share.layout(weighed.shape) for share in shares]
        correlate = part.linear.bind_unary(runtime, volume, read, filtered)
        total_layout = target.part(part.reached).layout
        late_layouts = [] if self.spreads else share_layouts
        add = runtime.pointwise(
            _adding(len(late_layouts)), [total_layout, filtered.layout, *late_layouts], [total_layout], dtype
        )
        if self.spreads:
            unweighed = source.part(read.region).layout
            weigh = runtime.pointwise(_weighing(len(shares)), [unweighed, *share_layouts], [read.layout], dtype)

        def run(x: Array, out: Array) -> None:
            values = x[read.region.slices(source.region)]
            total = out[part.reached.slices(target.region)]
            operands = [share.broadcast(runtime, weighed.shape) for share in shares]
            if self.spreads:
                weighed_values = runtime.empty(read.region.shape, dtype)
                weigh(values, *operands, weighed_values)
                values = weighed_values
                operands = []
            result = runtime.empty(part.reached.shape, dtype)
            correlate(values, result)
            add(total, result, *operands, total)

        return run

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        parts = [self._bind_part(part, runtime, volume, source, target) for part in self._parts(volume, target.region)]

        def run(x: Array, out: Array) -> None:
            out[...] = 0
            for add_part in parts:
                add_part(x, out)

        return run

    @functools.cached_property
    def _classes(self) -> dict[Hashable, tuple[Linear, int]]:
        return costliest_of_each_class(self.sets)

    def _largest_part(self, linear: Linear, volume: Shape, wanted: Region) -> _Part:
        """The most that a set with these weights could add to, in a block of this shape anywhere in the grid."""
        wraps = self.wraps(len(volume))
        spans = []
        for axis, ((start, stop), reach) in enumerate(zip(wanted.spans, linear.reach(len(volume)))):
            widest = self.grid.widest_share(axis, volume[axis]) + (2 * reach if self.spreads else 0)
            length = stop - start if wraps[axis] else min(stop - start, widest)
            start += (stop - start - length) // 2
            spans.append((start, start + length))
        return _Part(linear, (), Region.of(spans))

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        """The estimate's memory covers all sets, also those that have no share in this block."""
        # A large block may have hundreds of sets, and most cost the same.
        known: dict[tuple[Hashable, Shape], Estimate] = {}

        def cost(part: _Part) -> Estimate:
            key = part.linear.cost_class.key
            if (key, part.reached.shape) not in known:
                linear, _ = self._classes[key]
                read, filtered = self._slabs(part, volume, source, target.layout.dtype)
                known[key, part.reached.shape] = linear.estimate_unary(device, volume, read, filtered)
            return known[key, part.reached.shape]

        estimates = list(map(cost, self._parts(volume, target.region)))
        for linear, count in self._classes.values():
            largest = cost(self._largest_part(linear, volume, target.region))
            estimates.append(largest._replace(seconds=0.0, spectra=count * largest.spectra))
        # The temporaries are as large as the block where one set has a share in all of it.
        weighed = self.needs(target.region, volume).size if self.spreads else 0
        return Estimate.in_turn(estimates, (weighed + target.region.size) * target.layout.dtype.itemsize)

    def of_constant(self, value: float) -> float | None:
        return 0.0 if value == 0 and not self.sets[0].boundary.cval else None
