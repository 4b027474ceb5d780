"""Runs a job from start to end."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from haloconv.base.urls import redacted
from haloconv.cluster import connecting, resources
from haloconv.cluster.local import warm_up
from haloconv.cluster.processes import WorkerProcesses
from haloconv.design.design import Design, with_counts
from haloconv.job.model import Job
from haloconv.planning.plan import Plan
from haloconv.planning.planner import look, make_plan
from haloconv.publishing import destination
from haloconv.publishing.lease import Lease
from haloconv.running.audit import PlannedBlocks
from haloconv.running.driver import Driver
from haloconv.running.kept_blocks import carry_blocks_over, record_members
from haloconv.running.parts import parse_part
from haloconv.running.report import Report
from haloconv.running.stages import StageRunner
from haloconv.stores.store import LEDGER, write_failure
from haloconv.tuning.jobs import tuned_design
from haloconv_workers.core.errors import InputError, RunError
from haloconv_workers.executor import Tally

if TYPE_CHECKING:
    from distributed import Client

Watcher = Callable[[Report], None]
"""A function that is called several times a second while a job runs. What it raises stops the run."""

logger = logging.getLogger("haloconv")


def _finished_earlier(design: Design, report: Report) -> Report:
    provenance = design.destination.provenance()
    report.tally = Tally(provenance.get("clipped", 0), provenance.get("filled", 0))
    # A kill just after publishing leaves the ledger behind, or only its empty folders.
    store = design.product.store
    with contextlib.suppress(OSError):
        if store.names(LEDGER):
            design.destination.clean_up()
        else:
            store.remove_folder_if_empty(LEDGER)
            store.remove_folder_if_empty("")
    return report.end("already finished")


def _take_lease(plan: Plan, recompute: bool, tick: Callable[[], None]) -> tuple[Lease | None, Plan]:
    """Take a lease as `Lease.take` does. The returned plan has the claim's counts of iterations.

    Runs that start together each choose those counts, and may round differently. The first to make a claim wins.
    """
    while True:
        lease = Lease.take(plan.design.destination, PlannedBlocks(plan), recompute, tick)
        if lease is None or lease.claim.iterations == plan.design.iterations:
            return lease, plan
        lease.end()
        design = with_counts(plan.design, lease.claim.iterations).with_input_listed()
        plan = make_plan(design, plan.resources, "resume", lease.claim)


def execute(job: Job, client: Client | None, part: str | None, watcher: Watcher) -> Report:
    with WorkerProcesses(verbose=False) as processes:
        return execute_with(processes, job, client, part, watcher)


def execute_with(
    processes: WorkerProcesses, job: Job, client: Client | None, part: str | None, watcher: Watcher
) -> Report:
    """Run a job. If it runs locally, `processes` become its workers, and one of them may have started already."""
    share = parse_part(part)
    report = Report(redacted(job.first_output.path))
    is_local = connecting.runs_locally(job, client)
    if is_local:
        processes.start(1)
    else:
        processes.stop()
    design = tuned_design(job, keep_finished=share is not None).with_input_listed()
    if share and share.total > 1:
        design.identity.check_parts()
    store = design.product.store
    # The parts of a job array never wipe their own job's finished output.
    action, claim = look(design, keep_finished=share is not None)
    if action == "nothing":
        return _finished_earlier(design, report)
    with destination.looking_at(store, job.where("output")):
        recompute = design.destination.recomputes(action)

    plan = None
    if is_local:
        warm_up(resources.local_devices(job)[0], processes)
        plan = make_plan(design, resources.of_this_machine(job), action, claim)
    with contextlib.ExitStack() as workers:
        connection = workers.enter_context(
            connecting.connect_locally(plan.local_workers, processes)
            if plan
            else connecting.connect(job, client, processes.verbose)
        )
        if not plan:
            found = workers.enter_context(connecting.awaited_resources(job, connection, lambda: watcher(report)))
            plan = make_plan(design, found, action, claim)
        try:
            lease, plan = _take_lease(plan, recompute and not share, lambda: watcher(report))
        except OSError as error:
            raise write_failure(store, error) from error
        design = plan.design
        if lease is None:
            return _finished_earlier(design, report)
        try:
            if lease.claim.grids != PlannedBlocks(plan).grids()[0]:
                plan = make_plan(design, plan.resources, "resume", lease.claim)
            if job.by_name or len(job.outputs) > 1:
                record_members(design, lease.claim)
                if claim:
                    carry_blocks_over(design, claim, lease.claim)
            report.plan = plan
            for warning in plan.warnings:
                logger.warning(warning)
            driver = Driver(plan, connection, lease, report, lambda: watcher(report))
            stages = StageRunner(plan, driver, lease, report)
            if not stages.compute(share):
                return report.end("finished" if lease.is_published() else "part finished")
            stages.publish(workers.close, lambda: watcher(report))
        except (RunError, OSError) as error:
            lease.recorder.input_failed = isinstance(error, InputError)
            # Another run of the same job may have got there first, and removed the ledger.
            with contextlib.suppress(OSError):
                if lease.is_published():
                    return report.end("finished")
            failure = write_failure(store, error) if isinstance(error, OSError) else error
            raise failure.with_further_remedy("Finished blocks are kept: run the job again to continue.") from error
        finally:
            lease.end()
        return report.end("finished")
