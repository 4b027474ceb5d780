"""Checks a ledger against listings: which recorded blocks are still whole, and which read input that has changed."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from haloconv.array_io.listing import Listing
from haloconv.design.graph import FromJob
from haloconv.planning.grid import BlockGrid, Numbering
from haloconv.planning.plan import Plan
from haloconv.publishing.identity import LATER_STAGES
from haloconv.publishing.ledger import Claim, Progress
from haloconv.publishing.ranges import Ranges

logger = logging.getLogger("haloconv")


class PlannedBlocks(NamedTuple):
    """Answers a lease's questions about a plan's blocks."""

    plan: Plan

    def grids(self) -> tuple[list[dict[str, Any]], int]:
        numbering = self.plan.numbering
        return [grid.to_json() for grid in numbering.grids], numbering.size

    def stale(self, claim: Claim, done: Ranges, changed: frozenset[int]) -> Ranges:
        """The finished blocks that have read any of the `changed` entries of the input's inventory."""
        design = self.plan.design
        numbering = Numbering([BlockGrid.from_json(grid) for grid in claim.grids])
        inventory = design.identity.inventory
        assert inventory is not None

        def is_stale(number: int) -> bool:
            index = numbering.pass_of(number)
            images = [origin.image for origin in design.graph.origins[index] if isinstance(origin, FromJob)]
            array_pass = design.passes[index]
            # A pass that reads what another has stored is done again as a whole.
            if len(images) < len(array_pass.inputs):
                return True
            needed, *extra_regions = array_pass.input_regions(numbering.region(number))
            read = [(images[0], stored) for _, stored in array_pass.source.parts(needed)]
            for image, extra, region in zip(images[1:], array_pass.extras, extra_regions):
                read += [(image, stored) for stored in extra.stored_parts(region)]
            return any(changed & inventory.entries_of(*part) for part in read)

        stale = Ranges.of(filter(is_stale, done))
        if stale and changed != {LATER_STAGES}:
            logger.warning(
                f"Part of {design.identity.sources.roots} has been written since the last run, so {len(stale):,} "
                "finished blocks are done again."
            )
        return stale


class Audit(NamedTuple):
    """What the listings of one stage's sinks show."""

    intact: Ranges
    """The recorded blocks whose objects are all there."""
    listings: dict[str, Listing]
    """The listings of the stage's arrays, by name."""


def _list_sinks(plan: Plan, stage: int) -> Iterator[tuple[str, Listing]]:
    for index in plan.design.graph.stages[stage]:
        sink = plan.design.passes[index].sink
        # Another run of the job may write the same objects again.
        yield sink.array.name, dataclasses.replace(sink.list_objects(), newest=None)


def audit_stage(plan: Plan, progress: Progress, stage: int) -> Audit:
    """List the sinks of a stage, and find which of its recorded blocks are whole. Raises OSError.

    Objects that hold only the fill value are not stored, and each run records how many it left out. If the listing
    shows another number, objects were lost. We can't tell which, so every block of that run with an absent object is
    computed again.
    """
    listings = dict(_list_sinks(plan, stage))
    numbering = plan.numbering
    numbers = plan.blocks_of_stage(stage)

    def absent_in(number: int) -> int:
        sink = plan.design.passes[numbering.pass_of(number)].sink
        return sink.absent_in(listings[sink.array.name], numbering.region(number))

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
