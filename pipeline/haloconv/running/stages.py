"""Runs a job's stages in order, and publishes the output once listings prove it whole."""

from __future__ import annotations

from collections.abc import Callable

from haloconv.array_io.listing import Listing
from haloconv.design.graph import FromJob, Origin
from haloconv.planning.plan import Plan
from haloconv.publishing.lease import Lease
from haloconv.publishing.ranges import Ranges
from haloconv.running.audit import audit_stage
from haloconv.running.driver import Driver
from haloconv.running.publishing import Publisher
from haloconv.running.report import Report
from haloconv_workers.core.errors import DataError, RunError

_ATTEMPTS = 3
"""How often a stage computes the blocks that its audit misses, before the run gives up."""


class Stages:
    """Computes the blocks that the ledger lacks, stage by stage, and then publishes the output."""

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
        self._publisher = Publisher(plan, lease, report)

    @property
    def _done(self) -> Ranges:
        return self._lease.progress().done | self._publisher.unneeded_blocks

    def _listing(self, origin: Origin) -> Listing | None:
        if isinstance(origin, FromJob):
            return self._input_listings[origin.image]
        return self._output_listings[self._plan.design.passes[origin.index].sink.array.name]

    def _compute(self, stage: int, pending: list[range]) -> None:
        """Compute blocks. Readers get listings, so that they don't take a chunk that vanishes for the fill value."""
        if not pending:
            return
        graph = self._plan.design.graph
        listings = {index: list(map(self._listing, graph.origins[index])) for index in graph.stages[stage]}
        self._driver.run_stage(stage, pending, listings)

    def _pending(self, stage: int, numbers: range) -> list[range]:
        """The blocks among `numbers` that aren't recorded, or whose objects are gone."""
        progress = self._lease.progress()
        if numbers and not progress.done.within(numbers):
            return self._publisher.unneeded_blocks.gaps(numbers)
        audit = audit_stage(self._plan, progress, stage)
        self._output_listings |= audit.listings
        return (audit.intact | self._publisher.unneeded_blocks).gaps(numbers)

    def _complete(self, stage: int) -> None:
        """Return when a listing shows every block of the stage to be whole."""
        for _ in range(_ATTEMPTS):
            if not (pending := self._pending(stage, self._numbers[stage])):
                return
            self._expect(stage, pending)
            self._compute(stage, pending)
        if self._pending(stage, self._numbers[stage]):
            store = self._plan.design.product.store
            raise RunError(f"Chunks keep vanishing from {store.name}.", "Stop whatever removes them.")

    def _expect(self, stage: int, pending: list[range]) -> None:
        """Tell the report what is left: these blocks, and those of later stages."""
        done = self._done
        later = [gap for numbers in self._numbers[stage + 1 :] for gap in done.gaps(numbers)]
        self._report.expect(pending + later)

    def compute(self, part: tuple[int, int] | None) -> bool:
        """Compute the blocks of the job or of one part. Returns False if blocks are left to other parts."""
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
        if self._publisher.has_lost_outputs() or len(stages) > 1:
            for stage in stages:
                self._complete(stage)
        # What the provenances say of the input is taken before the input is checked.
        for unpublished in self._publisher.unpublished:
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
        self._publisher.publish(self._output_listings, release_workers, tick)
