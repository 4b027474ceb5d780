"""Runs a job's stages in order, and publishes the output once listings prove it whole."""

from __future__ import annotations

from haloconv.array_io.listing import Listing
from haloconv.outputs.lease import Lease
from haloconv.planning.plan import Plan
from haloconv.running.audit import audit_stage
from haloconv.running.driver import Driver
from haloconv.running.report import Report
from haloconv_workers.core.errors import RunError

_ATTEMPTS = 3


class Stages:
    """Brings an output from what its ledger records to published."""

    def __init__(self, plan: Plan, driver: Driver, lease: Lease, report: Report) -> None:
        self._plan = plan
        self._driver = driver
        self._lease = lease
        self._report = report
        self._numbers = driver.stages()
        inventory = plan.design.identity.inventory
        assert inventory is not None
        self._input_listings = inventory.listings
        self._output_listings: dict[str, Listing] = {}

    def _compute(self, stage: int, pending: list[range]) -> None:
        """Readers are told what is stored, so that they don't take a chunk that vanishes for the fill value."""
        listings: dict[int, list[Listing | None]] = {}
        of_extras = self._input_listings[len(self._plan.design.product.images) :]
        for index, array_pass in enumerate(self._plan.design.passes):
            if array_pass.stage == stage:
                name = array_pass.source.array.name
                listings[index] = [self._output_listings[name]] if stage else [self._input_listings[index], *of_extras]
        self._driver.run_stage(stage, pending, listings)

    def _pending(self, stage: int, numbers: range) -> list[range]:
        """The blocks among `numbers` that aren't recorded, or whose objects are gone."""
        progress = self._lease.progress()
        if numbers and not progress.done.within(numbers):
            return [numbers]
        audit = audit_stage(self._plan, progress, stage, self._numbers[stage])
        self._output_listings |= audit.listings
        return audit.intact.gaps(numbers)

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
        done = self._lease.progress().done
        later = [gap for numbers in self._numbers[stage + 1 :] for gap in done.gaps(numbers)]
        self._report.pending = sum(map(len, pending + later))

    def run(self, part: tuple[int, int] | None) -> str:
        """Returns the state in which the run ends."""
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
            report.pending = sum(map(len, pending))
            report.earlier = len(share) - report.pending
        self._compute(0, pending)

        if part is not None:
            # Saved before the others' are read, so that of two parts that end together, one sees both.
            lease.recorder.save()
            if lease.progress().done.gaps(first):
                report.tally = lease.recorder.tally
                return "finished" if lease.is_published() else "part finished"
        stages = range(len(self._numbers))
        # Each level of a pyramid is made from a whole one before it, which may have lost chunks again by the end.
        if len(stages) > 1:
            for stage in stages:
                self._complete(stage)
        lease.check_input()
        for stage in stages:
            self._complete(stage)

        report.tally = lease.progress().tally
        design = self._plan.design
        provenance = design.provenance(list(self._plan.sizings[0].grid.block), report.tally)
        lease.publish(design.product.objects(provenance))
        return "finished"
