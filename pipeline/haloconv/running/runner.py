"""Runs a job from start to end."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from haloconv.job.model import Job
from haloconv.outputs import destination
from haloconv.outputs.tenure import Tenure
from haloconv.planning import resources
from haloconv.planning.design import Design, design_job
from haloconv.planning.plan import Plan
from haloconv.planning.planner import look, make_plan
from haloconv.running import clusters
from haloconv.running.driver import Driver
from haloconv.running.report import Report
from haloconv.storage.store import LEDGER, redacted, write_failure
from haloconv_workers.errors import JobError, RunError
from haloconv_workers.executor import Tally

if TYPE_CHECKING:
    from distributed import Client

Watcher = Callable[[Report], None]
"""Called several times a second while a job runs. What it raises stops the run."""

logger = logging.getLogger("haloconv")


def parse_part(part: str | None) -> tuple[int, int] | None:
    """A share's index from 0, and the number of shares. Batch systems count from 0 or from 1, so 0 means n."""
    if part is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", part)
    if not match or not 0 <= int(match[1]) <= int(match[2]) or not int(match[2]):
        raise JobError(f'part: "{part}" is not i/n with i from 1 to n. Give one such as 3/8.')
    return (int(match[1]) - 1) % int(match[2]), int(match[2])


def _finished_earlier(design: Design, report: Report) -> Report:
    store = design.product.store
    provenance = destination.inspect(store).provenance
    report.tally = Tally(provenance.get("clipped", 0), provenance.get("filled", 0))
    # A kill just after publishing leaves the ledger behind.
    with contextlib.suppress(OSError):
        if store.names(LEDGER):
            store.remove(LEDGER)
    return report.end("already finished")


def _work(plan: Plan, driver: Driver, tenure: Tenure, report: Report, part: tuple[int, int] | None) -> str:
    stages, progress = driver.stages(), tenure.progress()
    index, count = part or (0, 1)
    share = stages[0][len(stages[0]) * index // count : len(stages[0]) * (index + 1) // count]
    mine = [share, *stages[1:]] if part is None else [share]
    report.pending = sum(len(gap) for numbers in mine for gap in progress.done.gaps(numbers))
    report.earlier = sum(map(len, mine)) - report.pending
    driver.run_stage(0, progress.done.gaps(share))
    progress = tenure.progress()
    if progress.done.gaps(stages[0]):
        if part is None and not tenure.is_published():
            raise RunError(
                f"The ledger in {plan.design.product.store.name} was changed during the run. Run the job again."
            )
        report.tally = tenure.record.tally
        return "finished" if tenure.is_published() else "part finished"
    report.pending = sum(len(gap) for numbers in stages[1:] for gap in progress.done.gaps(numbers))
    for stage, numbers in enumerate(stages[1:], 1):
        driver.run_stage(stage, progress.done.gaps(numbers))
    report.tally = progress.tally
    provenance = plan.design.provenance(list(plan.sizings[0].grid.block), progress.tally)
    tenure.publish(plan.design.product.objects(provenance))
    return "finished"


def execute(job: Job, client: Client | None, part: str | None, watcher: Watcher, verbose: bool = False) -> Report:
    share, report = parse_part(part), Report(redacted(job.output.path))
    design = design_job(job)
    store, (action, claim) = design.product.store, look(design, shared=share is not None)
    if action == "nothing":
        return _finished_earlier(design, report)
    local = resources.of_this_machine(job) if clusters.runs_locally(job, client) else None
    plan = local and make_plan(design, local, action, claim)
    with clusters.connect(job, client, plan, verbose) as connection:
        while not plan:
            if found := clusters.probed_resources(job, connection.client):
                plan = make_plan(design, found, action, claim)
            else:
                connection.tend(False)
                watcher(report)
                time.sleep(0.2)
        try:
            grids = [grid.to_json() for grid in plan.numbering.grids]
            tenure = Tenure.take(job, store, design.fingerprint, grids, plan.numbering.size, share is not None)
        except OSError as error:
            raise write_failure(store, error) from error
        if tenure is None:
            return _finished_earlier(design, report)
        try:
            report.plan = (
                plan if tenure.claim.grids == grids else make_plan(design, plan.resources, "resume", tenure.claim)
            )
            for warning in report.plan.warnings:
                logger.warning(warning)
            driver = Driver(report.plan, connection, tenure, report, lambda: watcher(report))
            state = _work(report.plan, driver, tenure, report, share)
        except (RunError, OSError) as error:
            # Another run of the same job may have got there first, and removed the ledger.
            with contextlib.suppress(OSError):
                if tenure.is_published():
                    return report.end("finished")
            failure = write_failure(store, error) if isinstance(error, OSError) else error
            raise RunError(f"{failure}\nFinished blocks are kept: run the job again to continue.") from error
        finally:
            tenure.end()
        return report.end(state)
