"""Checks a ledger against listings: which recorded blocks are still whole, and which read input that has changed."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from haloconv.array_io.listing import Listing
from haloconv.outputs.identity import PYRAMID
from haloconv.outputs.ledger import Claim, Progress
from haloconv.outputs.ranges import Ranges
from haloconv.planning.grid import Grid, Numbering
from haloconv.planning.plan import Plan

logger = logging.getLogger("haloconv")


class PlannedBlocks(NamedTuple):
    """A plan's blocks, as a lease asks about them."""

    plan: Plan

    def grids(self) -> tuple[list[dict[str, Any]], int]:
        numbering = self.plan.numbering
        return [grid.to_json() for grid in numbering.grids], numbering.size

    def stale(self, claim: Claim, done: Ranges, changed: frozenset[int]) -> Ranges:
        design = self.plan.design
        numbering = Numbering([Grid.from_json(grid) for grid in claim.grids])
        inventory = design.identity.inventory
        assert inventory is not None

        def is_stale(number: int) -> bool:
            # The first passes are those of the input's images, in order. A pyramid is made again as a whole.
            index = numbering.pass_of(number)
            array_pass = design.passes[index]
            if array_pass.stage > 0:
                return True
            needed = array_pass.work.needs(numbering.region(number))
            read = [(index, stored) for _, stored in array_pass.source.parts(needed)]
            for image, extra in enumerate(array_pass.extras, len(design.product.images)):
                read += [(image, stored) for stored in extra.stored_parts(needed)]
            return any(changed & inventory.entries_of(*part) for part in read)

        stale = Ranges.of(filter(is_stale, done))
        if stale and changed != {PYRAMID}:
            logger.warning(
                f"Part of {design.identity.sources.roots} has been written since the last run, so {len(stale):,} "
                "finished blocks are done again."
            )
        return stale


class Audit(NamedTuple):
    intact: Ranges
    """The recorded blocks whose objects are all there."""
    listings: dict[str, Listing]
    """The listings of the stage's arrays, by name."""


def _list_targets(plan: Plan, stage: int) -> Iterator[tuple[str, Listing]]:
    for target in (array_pass.target for array_pass in plan.design.passes if array_pass.stage == stage):
        listing = target.list_objects([range(n) for n in target.shape])
        # Another run of the job may write the same objects again.
        yield target.name, dataclasses.replace(listing, newest=None)


def audit_stage(plan: Plan, progress: Progress, stage: int, numbers: range) -> Audit:
    """List the output of the stage whose blocks have these numbers. Raises OSError.

    An object that holds only the fill value isn't stored, so an absent one may be in order. Each run records how many
    it left out. If its blocks lack another number, those that lack any can't be trusted.
    """
    listings = dict(_list_targets(plan, stage))
    numbering = plan.numbering

    def absent_in(number: int) -> int:
        array_pass = plan.design.passes[numbering.pass_of(number)]
        return listings[array_pass.target.name].absent_in(array_pass.arrangement.stored(numbering.region(number)))

    if not any(listing.absent for listing in listings.values()):
        return Audit(progress.done.within(numbers), listings)
    intact = Ranges()
    for record in progress.records:
        lacking = Ranges()
        absent = 0
        for number in record.done.within(numbers):
            if count := absent_in(number):
                lacking.add(number, number + 1)
                absent += count
        valid = progress.valid(record).within(numbers)
        is_whole = record.left_out is not None and absent == record.left_out.get(stage, 0)
        intact |= valid if is_whole else valid - lacking
    return Audit(intact, listings)
