"""Finds the regions of a block whose result is known without reading the source.

A result is known where it lies outside the mask of `output.where`, where no plane of a skewed stack reaches, and where
a sparse source stores nothing. A block that is partly known is trimmed to the box that must be computed. Only that box
and its halo are read, and only the objects that it touches are written::

    +---+---+---+---+
    |   |   |   |   |      # is computed
    |   |..#|##.|   |      . gets the fill value, since its object is written
    |   |..#|##.|   |      the other objects hold only the fill value, and are left out
    +---+---+---+---+
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.design.passes import Constant
from haloconv.planning.planned_pass import PlannedPass
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, round_up
from haloconv_workers.steps.where import is_outside

_MASK_STEP = 16
"""A masked block is trimmed in steps of this many voxels. The halo then seldom reaches into chunks beyond the mask."""

ReadInput = Callable[[PlannedPass, int, Region], Array]
"""A function that reads a region of a pass's extra input onto the host, given that input's position."""


class Unknown(NamedTuple):
    """The part of one pass's block that must be computed."""

    computed: Region
    written: Region
    """The whole objects around `computed`."""
    margin: float = 0
    """The stored value of the voxels beyond `computed`."""
    trimmed_holes: int = 0
    """The number of holes beyond `computed`, which an integer output stores as its nodata value."""
    is_inside: bool = False
    """True if `computed` lies wholly inside the pass's mask."""


def _only_value(values: Array) -> float | None:
    """The value that a whole array holds, if there is just one. Most arrays that vary differ at their two ends."""
    first = values.flat[0]
    is_same = np.isnan if first != first else lambda others: others == first
    return first.item() if is_same(values.flat[-1]) and is_same(values).all() else None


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


class _Members:
    """Tells what is known of any region of one block, for its pass and for each sibling."""

    def __init__(self, planned: PlannedPass, block: Region, read: ReadInput) -> None:
        self._planned = planned
        self._blocks = dict(zip((member.index for member in planned.members), planned.member_blocks(block)))
        self._read = read
        self._masks: dict[int, tuple[Region, Array]] = {}

    def mask_in(self, member: PlannedPass, region: Region) -> float | None:
        """The value of a member's mask throughout a region, if it has just one."""
        array_pass = member.array_pass
        if array_pass.mask is None:
            return None
        if member.index not in self._masks:
            held = array_pass.mask_region(self._blocks[member.index])
            self._masks[member.index] = held, self._read(member, array_pass.mask.position, held)
        held, values = self._masks[member.index]
        # The values have length 1 on the axes that the mask lacks.
        axes = zip(array_pass.mask_region(region).slices(held), values.shape)
        stored = _only_value(values[tuple(span if length > 1 else slice(None) for span, length in axes)])
        return None if stored is None else array_pass.mask_value(region, stored)

    def _constant_in(self, member: PlannedPass, region: Region) -> Constant | None:
        array_pass = member.array_pass
        return array_pass.constant_in(region) or (
            array_pass.outside if is_outside(self.mask_in(member, region)) else None
        )

    def of_whole_block(self, member: PlannedPass) -> Constant | None:
        """The value of a member's whole block, if it is known."""
        array_pass = member.array_pass
        block = self._blocks[member.index]
        if constant := self._constant_in(member, block):
            return constant
        # A missing chunk of a strict source is an error, which the reading reports.
        is_fill = array_pass.leaves_fill and not array_pass.strict and _is_absent(member, block)
        return Constant(array_pass.sink.array.fill) if is_fill else None

    def left_out(self, region: Region) -> list[Constant] | None:
        """Each member's value in a region of the leader's block, or None if any has to store something there."""
        constants = []
        for member, own in zip(self._planned.members, self._planned.member_blocks(region)):
            constant = self._constant_in(member, own) if own.size else None
            if constant is None or not member.array_pass.sink.leaves_out(constant.stored):
                return None
            constants.append(constant)
        return constants


def _own_unit(member: PlannedPass) -> Shape:
    """The smallest block that covers whole objects of a pass and of its fused passes."""
    return dataclasses.replace(member, siblings=()).unit


def _trimming_steps(planned: PlannedPass) -> Shape | None:
    """The steps in which a pass's blocks are trimmed, which cut no voxel of a sibling. None if they aren't trimmed."""
    members = planned.members
    are_fused_empty = all(fused.array_pass.leaves_fill for member in members for fused in member.fused)
    if not are_fused_empty or not all(member.array_pass.has_constant_regions for member in members):
        return None
    steps = _own_unit(planned)
    if planned.array_pass.mask:
        steps = tuple(min(length, _MASK_STEP) for length in steps)
    for sibling in planned.siblings:
        steps = tuple(math.lcm(step, ratio.numerator) for step, ratio in zip(steps, sibling.ratios))
    return steps


def _thickest_slab(
    members: _Members, box: Region, axis: int, step: int, is_at_end: bool
) -> tuple[Region, Region, list[Constant]] | None:
    """The thickest slab at one face of a box that needs no storing, the rest of the box, and the slab's values."""
    start, stop = box.spans[axis]
    cuts: Sequence[int] = range(round_up(start + 1, step), stop, step)[:: -1 if is_at_end else 1]
    found = []

    def must_be_stored(cut: int) -> bool:
        before, after = (
            Region.of([span if other == axis else own for other, own in enumerate(box.spans)])
            for span in ((start, cut), (cut, stop))
        )
        slab, rest = (after, before) if is_at_end else (before, after)
        if constants := members.left_out(slab):
            found.append((slab, rest, constants))
        return constants is None

    # Most faces can't be trimmed at all. The search then goes on to ever thicker slabs.
    if not cuts or must_be_stored(cuts[0]):
        return None
    bisect.bisect_left(cuts, True, lo=1, key=must_be_stored)
    return found[-1]


def _whole_objects(member: PlannedPass, region: Region, block: Region) -> Region:
    """The part of a member's block whose objects a region touches."""
    spans = [(a - a % unit, round_up(b, unit)) for (a, b), unit in zip(region.spans, _own_unit(member))]
    return Region.of(spans).intersection(block)


def find_known(planned: PlannedPass, block: Region, read: ReadInput) -> list[Constant | Unknown]:
    """For a pass and each sibling: the value of its whole block, or else what must be computed. Only masks are read."""
    members = _Members(planned, block, read)
    whole = list(map(members.of_whole_block, planned.members))
    box = block
    trimmed: list[tuple[list[Region], list[Constant]]] = []
    for axis, step in enumerate(() if all(whole) else _trimming_steps(planned) or ()):
        for is_at_end in (False, True):
            if found := _thickest_slab(members, box, axis, step, is_at_end):
                slab, box, constants = found
                trimmed.append((planned.member_blocks(slab), constants))

    def unknown(position: int) -> Unknown:
        member = planned.members[position]
        own_block, computed = (planned.member_blocks(region)[position] for region in (block, box))
        mask = members.mask_in(member, computed)
        is_inside = mask is not None and not is_outside(mask)
        if not trimmed:
            return Unknown(computed, computed, is_inside=is_inside)
        holes = sum(count_holes(member, slabs[position], constants[position]) for slabs, constants in trimmed)
        _, constants = trimmed[0]
        written = _whole_objects(member, computed, own_block)
        return Unknown(computed, written, constants[position].stored, holes, is_inside)

    return [constant or unknown(position) for position, constant in enumerate(whole)]
