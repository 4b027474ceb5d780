"""Runs a job's stages in order, and publishes the output once listings prove it whole.

An *audit* compares the ledger with a listing of the store, and finds the blocks that were never computed or whose
chunks have gone. parts.py says how the runs of a job array, the *parts*, share the blocks.
"""

from __future__ import annotations

from collections.abc import Callable

from haloconv.array_io.listing import Listing
from haloconv.design.graph import FromJob, Origin
from haloconv.planning.fusing import chains
from haloconv.planning.plan import Plan
from haloconv.publishing.lease import Lease
from haloconv.publishing.ranges import Ranges
from haloconv.running.audit import audit_stage
from haloconv.running.driver import Driver
from haloconv.running.failures import after_writing
from haloconv.running.parts import OtherRuns, Part, last_shared_stage
from haloconv.running.publishing import Publisher
from haloconv.running.report import Report
from haloconv_workers.core.errors import RunError

_ATTEMPTS = 3
"""How often a stage computes the blocks that its audit finds missing, before the run gives up."""
_BATCHES_PER_SHARE = 4
"""A part that has done its share takes on the blocks of others in batches. This many batches make up one share."""


class StageRunner:
    """Computes the blocks that the ledger lacks, stage by stage, and then publishes the output."""

    def __init__(self, plan: Plan, driver: Driver, lease: Lease, report: Report) -> None:
        self._plan = plan
        self._driver = driver
        self._lease = lease
        self._report = report
        numbers = map(plan.blocks_of_stage, range(len(plan.design.graph.stages)))
        self._blocks = [Ranges([(run.start, run.stop)]) for run in numbers]
        inventory = plan.design.identity.inventory
        assert inventory is not None
        self._input_listings = inventory.listings
        self._output_listings: dict[str, Listing] = {}
        self._publisher = Publisher(plan, lease, report)

    @property
    def _done(self) -> Ranges:
        return self._lease.progress().done | self._publisher.unneeded_blocks

    def _listing(self, origin: Origin) -> Listing | None:
        """What an input held when the run began, or what the audit found of an earlier pass's sink."""
        if isinstance(origin, FromJob):
            return self._input_listings[origin.image]
        return self._output_listings.get(self._plan.design.passes[origin.index].sink.array.name)

    def _compute(self, stage: int, pending: Ranges) -> None:
        """Compute blocks. Workers get listings of the inputs, so that a chunk that vanishes is an error for them."""
        if not pending:
            return
        graph = self._plan.design.graph
        listings = {index: list(map(self._listing, graph.origins[index])) for index in graph.stages[stage]}
        self._driver.run_stage(stage, self._plan.tasks_for(stage, pending), listings, self._publisher.unneeded_passes)

    def _audit(self, stage: int, blocks: Ranges) -> Ranges:
        """The blocks among these that aren't recorded, or whose objects are gone.

        The listings that the audit takes are kept, for later stages and for publishing.
        """
        progress = self._lease.progress()
        needed = blocks - self._publisher.unneeded_blocks
        is_none_recorded = len(blocks - progress.done) == len(blocks)
        if blocks and is_none_recorded:
            return needed
        audit = audit_stage(self._plan, progress, stage)
        self._output_listings |= audit.listings
        return needed - audit.intact

    def _complete(self, stage: int) -> None:
        """Return when a listing shows every block of the stage to be whole."""
        for _ in range(_ATTEMPTS):
            if not (pending := self._audit(stage, self._blocks[stage])):
                return
            self._expect(stage, pending)
            self._compute(stage, pending)
        if self._audit(stage, self._blocks[stage]):
            store = self._plan.design.product.store
            raise RunError(
                f"Chunks keep vanishing from {store.name}.",
                "Stop whatever removes them, such as a purge of old scratch files.",
            )

    def _expect(self, stage: int, pending: Ranges) -> None:
        """Tell the report what is left: these blocks, and those of later stages."""
        later = Ranges([(self._plan.blocks_of_stage(stage).stop, self._plan.numbering.size)])
        self._report.expect(pending | (later - self._done))

    def _compute_share(self, stage: int, share: Ranges) -> None:
        """Compute what is missing of a part's share, and tell the other parts."""
        pending = self._audit(stage, share)
        self._report.expect(pending)
        self._report.earlier += len(share) - len(pending)
        self._compute(stage, pending)
        # Save before reading the other records. If two parts end together, at least one then sees that all is done.
        self._lease.recorder.save()

    def _compute_part(self, part: Part) -> bool:
        """Compute a part's share of the stages that the parts share.

        Returns True if this run must compute the remaining stages and publish.
        """
        other_runs = OtherRuns(self._lease, self._driver.do_housekeeping)
        last_shared = last_shared_stage(self._plan)
        blocks = self._plan.leading_blocks(0)
        self._compute_share(0, part.of(blocks))
        if last_shared > 0 and other_runs.have_all_begun(part):
            other_runs.wait_for(blocks - self._publisher.unneeded_blocks, self._report.slowest_block)
        if blocks - self._done:
            return False
        for stage in range(1, last_shared + 1):
            self._complete(stage - 1)
            blocks = self._plan.leading_blocks(stage) - self._publisher.unneeded_blocks
            self._compute_share(stage, part.of(blocks))
            all_threads = self._plan.resources.workers * self._plan.resources.threads
            batch_size = max(all_threads, len(blocks) // (_BATCHES_PER_SHARE * part.total))
            while left := blocks - self._done:
                self._report.expect(batch := other_runs.to_help_with(left, batch_size))
                self._compute(stage, batch)
                self._lease.recorder.save()
        return last_shared == 0 or other_runs.is_chosen_to_finish(blocks)

    def compute(self, part: Part | None) -> bool:
        """Compute the blocks of the job or of one part, and check that the output is ready to be published.

        Returns False if another part is to finish the job.
        """
        lease = self._lease
        report = self._report
        if part is None:
            pending = self._audit(0, self._blocks[0])
            self._expect(0, pending)
            report.earlier = self._plan.numbering.size - report.pending
            self._compute(0, pending)
        elif not self._compute_part(part):
            report.tally = lease.recorder.tally
            return False
        stages = range(len(self._blocks))
        # The input is checked after it has been read. So first compute the later stages, and any output that has gone.
        if self._publisher.has_lost_outputs() or len(stages) > 1:
            for stage in stages:
                self._complete(stage)
        # An output's identity lists its input once, and is then cached. Do that now, so that the check covers it.
        for unpublished in self._publisher.unpublished:
            self._plan.design.destination.identity_of(unpublished)
        lease.check_input()
        # Audit every stage last of all, since chunks may have vanished while later stages ran.
        for stage in stages:
            self._complete(stage)
        report.tally = lease.progress().tally
        self._check_holes()
        return True

    def _check_holes(self) -> None:
        """Refuse to publish holes that have no nodata value. Only the blocks of an earlier release can hold any."""
        graph = self._plan.design.graph
        # The first pass of a chain stores a result, and the rest are the levels of its pyramid.
        refusals = [graph.passes[first].program.hole_refusal for first, *_ in chains(graph)]
        # The tally doesn't say which result has the holes, so they are surely wrong only if every result refuses them.
        if self._report.tally.filled and all(refusals) and refusals[0]:
            raise after_writing(refusals[0].error())

    def publish(self, release_workers: Callable[[], None], tick: Callable[[], None]) -> None:
        """Put the outputs in place. Before a file is exported, `release_workers` is called to free their memory."""
        if self._plan.design.product.is_exported:
            # A run that is killed during the export must not lose its last blocks.
            self._lease.recorder.save_if_new(wait=True)
        self._publisher.publish(self._output_listings, release_workers, tick)
