"""Keeps track of which outputs of a job are in place, and publishes the others once their blocks are whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from haloconv.array_io.listing import Listing
from haloconv.outputs.formats.protocol import ZarrFormat
from haloconv.planning.plan import Plan
from haloconv.publishing.exports import Exports
from haloconv.publishing.lease import Lease
from haloconv.publishing.ranges import Ranges
from haloconv.publishing.wholeness import STORED, stored_objects
from haloconv.running.exporting import Exporter
from haloconv.running.report import Report


class Publisher:
    """The outputs of one run, with those that are still to be published."""

    def __init__(self, plan: Plan, lease: Lease, report: Report) -> None:
        self._plan = plan
        self._lease = lease
        self._report = report
        self.unpublished: list[int] = []
        """The indices of the publications that are not in place."""
        self.unneeded_passes: set[int] = set()
        """The indices of the passes that serve only publications that are in place."""
        self.unneeded_blocks = Ranges()
        """The blocks of those passes."""
        self._find_published()

    def _find_published(self) -> None:
        design = self._plan.design
        is_exported = design.product.is_exported
        indices = range(len(design.product.publications))
        self.unpublished = [index for index in indices if not (is_exported and self._lease.is_finished(index))]
        self.unneeded_passes = set(range(len(design.passes))) - design.passes_for(self.unpublished)
        numbers = map(self._plan.numbering.of_pass, sorted(self.unneeded_passes))
        self.unneeded_blocks = Ranges((run.start, run.stop) for run in numbers)

    def has_lost_outputs(self) -> bool:
        """Look again at the outputs that were in place when the run began. Any that has gone is to be made again."""
        before = set(self.unpublished)
        self._plan.design.destination.found_whole.clear()
        self._find_published()
        return not before.issuperset(self.unpublished)

    def publish(
        self, listings: Mapping[str, Listing], release_workers: Callable[[], None], tick: Callable[[], None]
    ) -> None:
        """Put the unpublished outputs in place. `listings` has the audited listing of each sink, by its name."""
        design = self._plan.design
        # Another run of the job may yet write a chunk again, with other rounding and so with another size.
        is_alone = len(self._lease.progress().live) == 1
        provenances = {index: self._provenance(index, listings, is_alone) for index in self.unpublished}
        if isinstance(design.destination, Exports):
            release_workers()
            Exporter(design.destination, self._lease, listings, self._report, tick).run(provenances)
        else:
            self._lease.publish(design.product.publications[0].objects(provenances[0]))
            design.destination.note_written(0, provenances[0])

    def _provenance(self, index: int, listings: Mapping[str, Listing], is_alone: bool) -> dict[str, Any]:
        design = self._plan.design
        block = self._plan.sizings[design.first_pass_of(index)].grid.block
        provenance = design.provenance(index, list(block), self._report.tally)
        publication = design.product.publications[index]
        if isinstance(publication.format, ZarrFormat):
            provenance[STORED] = stored_objects(publication, listings, with_sizes=is_alone)
        return provenance | {"claim": self._lease.claim.token} if design.product.is_exported else provenance
