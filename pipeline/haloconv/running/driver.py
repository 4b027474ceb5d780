"""The client's side of a run: submit blocks, record each one that is durable, and publish."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import itertools
import pickle
import queue
import sys
import time
import uuid
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from haloconv.array_io.listing import Listing
from haloconv.cluster.connecting import Connection
from haloconv.inputs.model.image import View
from haloconv.planning.plan import Plan
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.sizing import CUDA_CONTEXT
from haloconv.publishing.lease import Lease
from haloconv.publishing.ledger import Claim
from haloconv.publishing.ranges import Ranges
from haloconv.running.assignment import Assignment, Outcome
from haloconv.running.feeds import Feed, OverlapFeed, ReadFeed
from haloconv.running.report import Report
from haloconv.running.tasks import receive
from haloconv_workers.core.errors import DataError, HaloconvError, InputError, RunError
from haloconv_workers.executor import Tally

_TICK_SECONDS = 0.25
"""The longest that the driver waits for a task before it reports progress again."""
_TICK_SECONDS_WITHOUT_WORKERS = 0.02
_WORKER_POLL_SECONDS = 1
"""Once all planned workers have joined, the driver asks the scheduler for its workers so often."""
_Result = list[Outcome] | BaseException
"""What a task ended with."""
Listings = Mapping[int, Sequence[Listing | None]]
"""By the index of a pass, a listing of each of its inputs."""


def _listed(view: View, listing: Listing | None) -> View:
    """The view with a listing of its array. The listing's digests are dropped, since workers don't use them."""
    if listing is None:
        return view
    array = dataclasses.replace(view.array, listing=dataclasses.replace(listing, sizes=(), versions=()))
    return dataclasses.replace(view, array=array)


def _with_listings(planned: PlannedPass, by_pass: Listings) -> PlannedPass:
    """The pass and its siblings with a listing for each of their inputs. A pass that `by_pass` lacks stays as it is."""
    if not (listings := by_pass.get(planned.index)):
        return planned
    array_pass = planned.array_pass
    extras = (
        dataclasses.replace(extra, view=_listed(extra.view, listing))
        for extra, listing in zip(array_pass.extras, listings[1:])
    )
    listed = dataclasses.replace(array_pass, source=_listed(array_pass.source, listings[0]), extras=tuple(extras))
    siblings = tuple(_with_listings(sibling, by_pass) for sibling in planned.siblings)
    return dataclasses.replace(planned, array_pass=listed, siblings=siblings)


def _assignment(plan: Plan, claim: Claim, stage: int, listings: Listings, unneeded: Container[int]) -> Assignment:
    job = plan.design.job
    sizings = plan.sizings_of_stage(stage)
    held, out = zip(*(sizing.buffer_bytes for sizing in sizings))
    planned = max(sizing.host_bytes for sizing in sizings)
    return Assignment(
        passes=tuple(_with_listings(sizing.planned.without(unneeded), listings) for sizing in plan.sizings),
        numbering=plan.numbering,
        token=claim.token,
        stale_objects=bool(claim.earlier),
        # A plan for GPUs must not meet a worker that quietly has none.
        device="cuda" if plan.resources.device.kind == "cuda" else job.run.device,
        scratch=getattr(plan.resources.device, "scratch", None),
        host_bytes=planned + plan.resources.reusable(planned),
        pinned_bytes=max(sizing.pinned_bytes for sizing in sizings),
        device_bytes=max(sizing.device_bytes for sizing in sizings),
        array_limit=(plan.resources.device_memory or sys.maxsize) - CUDA_CONTEXT,
        cores=plan.resources.cores,
        threads=min(sizing.threads for sizing in sizings),
        queued_writes=min(sizing.queued_writes for sizing in sizings),
        cache_bytes=max(sizing.cache_bytes for sizing in sizings),
        extra_cache_bytes=sizings[0].extra_cache_bytes,
        batch_bytes=min(sizing.batch_bytes for sizing in sizings),
        buffer_bytes=(max(held), max(out)),
        durable=job.run.fsync,
    )


def with_note(error: HaloconvError, note: str, kind: type[HaloconvError] | None = None) -> HaloconvError:
    """The same failure, with a note on a line of its own after the remedy. `kind` gives it another class."""
    kind = kind or type(error)
    if error.remedy:
        return kind(error.cause, f"{error.remedy}\n{note}", error.where)
    return kind(f"{error.cause}\n{note}", where=error.where)


def _failure(error: BaseException) -> HaloconvError:
    """The error to show the user for one that a task or the scheduler raised."""
    from distributed import KilledWorker

    failure: HaloconvError
    if isinstance(error, DataError):
        failure = with_note(error, "Set output.overwrite for the corrected job, to replace what this one wrote.")
    elif isinstance(error, HaloconvError):
        kind = InputError if isinstance(error, InputError) else RunError
        failure = kind(error.cause, error.remedy, error.where)
    elif isinstance(error, KilledWorker):
        failure = RunError(
            "Several workers died on the same block.",
            "If they ran out of memory, lower run.memory; if their GPU failed, their logs or --verbose say how.",
        )
    elif isinstance(error, concurrent.futures.CancelledError | OSError):
        cause = f"The scheduler was lost, or dropped the run's tasks ({error})."
        failure = RunError(cause, "Check that it is running.")
    else:
        failure = RunError(f"A worker failed with {type(error).__name__}: {error}.", "See where with --verbose.")
    failure.__cause__ = error
    return failure


class Driver:
    """Submits the blocks of a stage to the workers, and records those that are durable."""

    def __init__(
        self, plan: Plan, connection: Connection, lease: Lease, report: Report, tick: Callable[[], None]
    ) -> None:
        """The driver calls `tick` several times a second. What `tick` raises stops the run."""
        self._plan = plan
        self._connection = connection
        self._lease = lease
        self._report = report
        self._tick = tick
        self._workers: list[str] = []
        self._workers_polled = 0.0

    def attend(self, progressed: bool = False) -> None:
        """Do what is due between tasks: tend the cluster, list its workers, save the ledger and report progress."""
        self._connection.tend(progressed)
        is_poll_due = time.monotonic() - self._workers_polled > _WORKER_POLL_SECONDS
        if is_poll_due or len(self._workers) < self._plan.resources.workers:
            try:
                self._workers = sorted(self._connection.client.nthreads())
                self._workers_polled = time.monotonic()
            except (OSError, RuntimeError, AttributeError, concurrent.futures.CancelledError) as error:
                raise _failure(ConnectionError(error)) from error
            self._report.workers = len(self._workers)
        self._lease.recorder.save_if_due()
        self._tick()

    def run_stage(self, stage: int, pending: Ranges, listings: Listings, unneeded: Container[int]) -> Ranges:
        """Compute and record the `pending` blocks. They make nothing for the `unneeded` passes.

        Returns all blocks that were recorded, with those of other passes that were made on the way.
        """
        plan = self._plan
        client = self._connection.client
        recorded = Ranges()
        if not (left := len(pending)):
            return recorded
        runs = list(itertools.starmap(range, pending.runs()))
        pickled = pickle.dumps(_assignment(plan, self._lease.claim, stage, listings, unneeded), pickle.HIGHEST_PROTOCOL)
        tallied = self._lease.progress().tallied
        # A task, not scattered data: the scheduler can then make it again when every worker that held it is gone.
        assignment = client.submit(receive, pickled, key=f"haloconv-plan-{uuid.uuid4().hex}")
        route = plan.sizings[plan.numbering.pass_of(runs[0].start)].route
        feed = (OverlapFeed if route == "overlap" else ReadFeed)(client, plan, assignment, runs)
        ended: queue.SimpleQueue[tuple[Any, _Result]] = queue.SimpleQueue()
        in_flight = {}
        results: list[tuple[Any, _Result]] = []

        async def fetch(future: Any) -> None:
            try:
                ended.put((future.key, await future))
            except BaseException as error:
                ended.put((future.key, error))

        try:
            while left:
                self.attend(progressed=bool(results))
                for future in feed.top_up(self._workers):
                    self._report.begin()
                    in_flight[future.key] = future
                    client.loop.add_callback(fetch, future)
                results = []
                with contextlib.suppress(queue.Empty):
                    results.append(ended.get(timeout=_TICK_SECONDS if self._workers else _TICK_SECONDS_WITHOUT_WORKERS))
                    while True:
                        results.append(ended.get_nowait())
                for key, _ in results:
                    in_flight.pop(key).release()
                for outcome in self._record([result for _, result in results], feed, stage, tallied):
                    left -= 1
                    for block in outcome.blocks:
                        recorded.add(block.number, block.number + 1)
            # An audit or an export follows, and may take long.
            self._lease.recorder.save_if_new()
            self._tick()
            return recorded
        finally:
            for future in (*in_flight.values(), assignment):
                future.release()

    def _record(self, results: Sequence[_Result], feed: Feed, stage: int, tallied: Ranges) -> list[Outcome]:
        """Record the blocks that succeeded, and then raise the first failure."""
        recorder = self._lease.recorder
        outcomes = [outcome for result in results if isinstance(result, list) for outcome in result]
        for outcome in outcomes:
            feed.finished(outcome.number)
            self._report.add(outcome, stage)
            for number, tally, skipped, left_out in outcome.blocks:
                own_stage = self._plan.stage_of_block(number)
                recorder.add(number, own_stage, Tally() if number in tallied else tally, left_out)
                self._report.count(number, skipped, self._plan.voxels_of_block(number))
        recorder.save_if_due()
        for result in results:
            if isinstance(result, BaseException):
                raise _failure(result)
        return outcomes
