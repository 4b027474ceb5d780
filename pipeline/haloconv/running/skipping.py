"""Finds the regions of a block whose result is known without reading the source.

A result is known where it lies outside the mask of `output.where`, where no plane of a skewed stack reaches, and where
a sparse source stores nothing. A block that is partly known is trimmed to the objects that must be computed::

    +---+---+---+---+
    | . | . | . | . |      . holds only the fill value, and is left out
    | . | # | # | . |      # is computed, and so is the rest of the box around all #
    | . | . | # | . |
    +---+---+---+---+
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.design.passes import Constant
from haloconv.planning.planned_pass import PlannedPass
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

ReadInput = Callable[[PlannedPass, int, Region], Array]
"""A function that reads a region of a pass's extra input onto the host, given that input's position."""


class Known(NamedTuple):
    """What is known of a block before its source is read. Each list has an entry for the pass and each sibling."""

    constants: list[Constant | None]
    """The value of the member's whole block, or None if it must be computed."""
    computed: Region
    """The region of the block that is left after trimming."""
    trimmed_holes: list[int]
    """The number of holes in the regions that were trimmed off, which an integer output stores as its nodata value."""


def _only_value(values: Array) -> float | None:
    """The value that a whole array holds, if there is just one. Most arrays that vary differ at their two ends."""
    first = values.flat[0]
    is_same = np.isnan if first != first else lambda others: others == first
    return first.item() if is_same(values.flat[-1]) and is_same(values).all() else None


def _end_slabs(block: Region, axis: int, unit: int) -> list[tuple[Region, Region]]:
    """The first and the last layer of objects along an axis, each with the rest of the block. One layer gives none."""
    start, stop = block.spans[axis]

    def layers(low: int, high: int) -> Region:
        return Region.of([(low, high) if other == axis else span for other, span in enumerate(block.spans)])

    if stop - start <= unit:
        return []
    last = start + (stop - start - 1) // unit * unit
    return [(layers(start, start + unit), layers(start + unit, stop)), (layers(last, stop), layers(start, last))]


def count_holes(member: PlannedPass, block: Region, constant: Constant) -> int:
    """The number of holes that a constant block stores as a nodata value."""
    return block.size * len(member.array_pass.program.outputs) if constant.is_filled_hole else 0


def _is_absent(member: PlannedPass, block: Region) -> bool:
    """True if the source stores nothing that a block needs. Raises InputError if that has changed during the run."""
    source = member.array_pass.source
    regions = [stored for _, stored in source.parts(member.array_pass.needs(block))]
    if not all(map(source.array.is_absent, regions)):
        return False
    for region in regions:
        source.array.check_unchanged(region)
    return True


class _Masks:
    """The stored values of each member's mask, for one block."""

    def __init__(self, planned: PlannedPass, blocks: Sequence[Region], read: ReadInput) -> None:
        self._blocks = dict(zip((member.index for member in planned.members), blocks))
        self._read = read
        self._held: dict[int, tuple[Region, Array]] = {}

    def constant_in(self, member: PlannedPass, region: Region) -> Constant | None:
        """The value of a region of a member's block, if it lies wholly outside the mask."""
        array_pass = member.array_pass
        if array_pass.mask is None:
            return None
        if member.index not in self._held:
            held = array_pass.mask_region(self._blocks[member.index])
            self._held[member.index] = held, self._read(member, array_pass.mask.position, held)
        held, values = self._held[member.index]
        # The values have length 1 on the axes that the mask lacks.
        axes = zip(array_pass.mask_region(region).slices(held), values.shape)
        stored = _only_value(values[tuple(span if length > 1 else slice(None) for span, length in axes)])
        return None if stored is None else array_pass.constant_under_mask(region, stored)


def find_known(planned: PlannedPass, block: Region, read: ReadInput) -> Known:
    """Find what is known of a block and of its siblings' blocks. Only masks are read."""
    members = planned.members
    blocks = planned.member_blocks(block)
    masks = _Masks(planned, blocks, read)

    def constant_in(member: PlannedPass, region: Region) -> Constant | None:
        return member.array_pass.constant_in(region) or masks.constant_in(member, region)

    def whole_constant(member: PlannedPass, own: Region) -> Constant | None:
        array_pass = member.array_pass
        if constant := constant_in(member, own):
            return constant
        # A missing chunk of a strict source is an error, which the reading reports.
        is_fill = array_pass.leaves_fill and not array_pass.strict and _is_absent(member, own)
        return Constant(array_pass.sink.array.fill) if is_fill else None

    def holes_if_left_out(slab: Region) -> list[int] | None:
        """Each member's number of holes in a slab, or None if any member has to store something there."""
        holes = []
        for member, region in zip(members, planned.member_blocks(slab)):
            constant = constant_in(member, region)
            if constant is None or not member.array_pass.sink.leaves_out(constant.stored):
                return None
            holes.append(count_holes(member, region, constant))
        return holes

    constants = list(map(whole_constant, members, blocks))
    trimmed_holes = [0] * len(members)
    may_trim = all(member.array_pass.has_constant_regions for member in members) and all(
        fused.array_pass.leaves_fill for member in members for fused in member.fused
    )
    if may_trim and not all(constants):
        for axis, unit in enumerate(planned.unit):
            for end in (0, -1):
                while slabs := _end_slabs(block, axis, unit):
                    slab, rest = slabs[end]
                    if (holes := holes_if_left_out(slab)) is None:
                        break
                    block = rest
                    trimmed_holes = [total + count for total, count in zip(trimmed_holes, holes)]
    return Known(constants, block, trimmed_holes)
