"""Runs a job's stages in order, and publishes the output once listings prove it whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from haloconv.array_io.listing import Listing
from haloconv.design.graph import FromJob, Origin
from haloconv.outputs.formats.protocol import ZarrFormat
from haloconv.planning.plan import Plan
from haloconv.publishing.exports import Exports
from haloconv.publishing.lease import Lease
from haloconv.publishing.ranges import Ranges
from haloconv.publishing.wholeness import STORED, stored_objects
from haloconv.running.audit import audit_stage
from haloconv.running.driver import Driver
from haloconv.running.exporting import Exporter
from haloconv.running.report import Report
from haloconv_workers.core.errors import DataError, RunError

_ATTEMPTS = 3


class Stages:
    """Brings an output from what its ledger records to published."""

    def __init__(self, plan: Plan, driver: Driver, lease: Lease, report: Report) -> None:
        self._plan = plan
        self._driver = driver
        self._lease = lease
        self._report = report
        self._numbers = [plan.blocks_of_stage(stage) for stage in range(len(plan.design.graph.stages))]
        inventory = plan.design.identity.inventory
        assert inventory is not None
        self._input_listings = inventory.listings
        self._output_listings: dict[str, Listing] = {}
        self._unpublished: list[int] = []
        self._published_blocks = Ranges()
        self._find_published()

    def _find_published(self) -> None:
        """The blocks of a file that is already in place are needed no more."""
        design = self._plan.design
        folders = set()
        self._unpublished = []
        self._published_blocks = Ranges()
        for index, publication in enumerate(design.product.publications):
            if design.product.is_exported and self._lease.is_finished(index):
                folders.add(publication.folder)
            else:
                self._unpublished.append(index)
        for index, array_pass in enumerate(design.passes):
            if array_pass.sink.array.key.partition("/")[0] in folders:
                numbers = self._plan.numbering.of_pass(index)
                self._published_blocks.add(numbers.start, numbers.stop)

    def _has_lost_outputs(self) -> bool:
        """Look again at the outputs that were in place when the run began. Any that has gone is to be made again."""
        before = set(self._unpublished)
        self._plan.design.destination.found_whole.clear()
        self._find_published()
        return not before.issuperset(self._unpublished)

    @property
    def _done(self) -> Ranges:
        return self._lease.progress().done | self._published_blocks

    def _listing(self, origin: Origin) -> Listing | None:
        if isinstance(origin, FromJob):
            return self._input_listings[origin.image]
        return self._output_listings[self._plan.design.passes[origin.index].sink.array.name]

    def _compute(self, stage: int, pending: list[range]) -> None:
        """Readers are told what is stored, so that they don't take a chunk that vanishes for the fill value."""
        if not pending:
            return
        graph = self._plan.design.graph
        listings = {index: list(map(self._listing, graph.origins[index])) for index in graph.stages[stage]}
        self._driver.run_stage(stage, pending, listings)

    def _pending(self, stage: int, numbers: range) -> list[range]:
        """The blocks among `numbers` that aren't recorded, or whose objects are gone."""
        progress = self._lease.progress()
        if numbers and not progress.done.within(numbers):
            return self._published_blocks.gaps(numbers)
        audit = audit_stage(self._plan, progress, stage)
        self._output_listings |= audit.listings
        return (audit.intact | self._published_blocks).gaps(numbers)

    def _complete(self, stage: int) -> None:
        """Return when a listing shows every block of the stage to be whole."""
        for _ in range(_ATTEMPTS):
            if not (pending := self._pending(stage, self._numbers[stage])):
                return
            self._expect(stage, pending)
            self._compute(stage, pending)
        if self._pending(stage, self._numbers[stage]):
            raise RunError(
                f"Chunks keep vanishing from {self._plan.design.product.store.name}. Stop whatever removes them."
            )

    def _expect(self, stage: int, pending: list[range]) -> None:
        """Tell the report what is left: these blocks, and those of later stages."""
        done = self._done
        later = [gap for numbers in self._numbers[stage + 1 :] for gap in done.gaps(numbers)]
        self._report.expect(pending + later)

    def compute(self, part: tuple[int, int] | None) -> bool:
        """Returns whether every block is done. If not, the rest is left to the other parts."""
        first = self._numbers[0]
        lease = self._lease
        report = self._report
        index, count = part or (0, 1)
        share = first[len(first) * index // count : len(first) * (index + 1) // count]
        pending = self._pending(0, share)
        if part is None:
            self._expect(0, pending)
            report.earlier = self._plan.numbering.size - report.pending
        else:
            report.expect(pending)
            report.earlier = len(share) - report.pending
        self._compute(0, pending)

        if part is not None:
            # Saved before the others' are read, so that of two parts that end together, one sees both.
            lease.recorder.save()
            if self._done.gaps(first):
                # Workers can't notice every change to what an array from Python reads, and it may be undone later.
                job = self._plan.design.job
                if any(spec.array is not None for spec in (job.input, *job.extra_inputs.values())):
                    lease.check_input()
                report.tally = lease.recorder.tally
                return False
        stages = range(len(self._numbers))
        # A later stage reads the whole arrays of earlier ones, which may have lost chunks again by the end.
        if self._has_lost_outputs() or len(stages) > 1:
            for stage in stages:
                self._complete(stage)
        # What the provenances say of the input is taken before the input is checked.
        for unpublished in self._unpublished:
            self._plan.design.destination.identity_of(unpublished)
        lease.check_input()
        for stage in stages:
            self._complete(stage)
        report.tally = lease.progress().tally
        self._check_holes()
        return True

    def _check_holes(self) -> None:
        """Refuse to publish holes that have no nodata value. Only the blocks of an earlier release can hold any."""
        graph = self._plan.design.graph
        refusals = [graph.passes[index].program.hole_refusal for index in graph.stages[0]]
        if self._report.tally.filled and all(refusals):
            raise DataError(str(refusals[0]))

    def publish(self, release_workers: Callable[[], None], tick: Callable[[], None]) -> None:
        design = self._plan.design
        report = self._report
        # Another run of the job may yet write a chunk again, with other rounding and so with another size.
        is_alone = len(self._lease.progress().live) == 1
        provenances = {index: self._provenance(index, is_alone) for index in self._unpublished}
        if isinstance(design.destination, Exports):
            release_workers()
            Exporter(design.destination, self._lease, self._output_listings, report, tick).run(provenances)
        else:
            self._lease.publish(design.product.publications[0].objects(provenances[0]))
            design.destination.note_written(0, provenances[0])

    def _provenance(self, index: int, is_alone: bool) -> dict[str, Any]:
        design = self._plan.design
        block = self._plan.sizings[design.product.first_images[index]].grid.block
        provenance = design.provenance(index, list(block), self._report.tally)
        publication = design.product.publications[index]
        if isinstance(publication.format, ZarrFormat):
            provenance[STORED] = stored_objects(publication, self._output_listings, with_sizes=is_alone)
        return provenance | {"claim": self._lease.claim.token} if design.product.is_exported else provenance
