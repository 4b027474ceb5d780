"""The client's event loop: it keeps the workers supplied with blocks, and records each block that is durable."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import pickle
import queue
import time
import uuid
from collections.abc import Callable, Container, Sequence
from typing import Any

from haloconv.cluster.connecting import Connection
from haloconv.planning.plan import Plan
from haloconv.publishing.lease import Lease
from haloconv.publishing.ranges import Ranges
from haloconv.running.assigning import Listings, make_assignment
from haloconv.running.assignment import Outcome
from haloconv.running.failures import lost_scheduler, task_failure
from haloconv.running.feeds import Feed, OverlapFeed, ReadFeed
from haloconv.running.report import Report
from haloconv.running.tasks import receive
from haloconv_workers.core.errors import HaloconvError
from haloconv_workers.executor import Tally

_TICK_SECONDS = 0.25
"""The longest that the driver waits for a task before it reports progress again."""
_TICK_SECONDS_WITHOUT_WORKERS = 0.02
"""Until a worker has joined, the driver looks for one this often, so that the first block starts at once."""
_WORKER_POLL_SECONDS = 1
"""Once all planned workers have joined, the driver asks the scheduler for its workers this often."""
_Result = list[Outcome] | HaloconvError
"""What a task ended with."""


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

    def do_housekeeping(self, progressed: bool = False) -> None:
        """Replace workers that have ended, list the workers, save the ledger and report progress, as each is due.

        `progressed` says that a task has ended since the last call. A cluster gives up on workers that keep ending
        without any progress.
        """
        self._connection.tend(progressed)
        is_poll_due = time.monotonic() - self._workers_polled > _WORKER_POLL_SECONDS
        if is_poll_due or len(self._workers) < self._plan.resources.workers:
            try:
                self._workers = sorted(self._connection.client.nthreads())
                self._workers_polled = time.monotonic()
            except (OSError, RuntimeError, AttributeError, concurrent.futures.CancelledError) as error:
                raise lost_scheduler(error) from error
            self._report.workers = len(self._workers)
        self._lease.recorder.save_if_due()
        self._tick()

    def run_stage(self, stage: int, pending: Ranges, listings: Listings, unneeded: Container[int]) -> None:
        """Compute and record the `pending` blocks.

        Nothing is stored for the passes in `unneeded`, since their outputs are already published.
        """
        plan = self._plan
        client = self._connection.client
        if not (left := len(pending)):
            return
        spans = list(itertools.starmap(range, pending.runs()))
        pickled = pickle.dumps(
            make_assignment(plan, self._lease.claim, stage, listings, unneeded), pickle.HIGHEST_PROTOCOL
        )
        tallied = self._lease.progress().tallied
        # The assignment is sent as a task. Unlike scattered data, Dask can make that again if its holders all die.
        assignment = client.submit(receive, pickled, key=f"haloconv-plan-{uuid.uuid4().hex}")
        route = plan.sizings[plan.numbering.pass_of(spans[0].start)].halo_route
        feed = (OverlapFeed if route == "overlap" else ReadFeed)(client, plan, assignment, spans)
        ended: queue.SimpleQueue[tuple[Any, _Result]] = queue.SimpleQueue()
        in_flight = {}
        results: list[tuple[Any, _Result]] = []

        async def fetch(future: Any) -> None:
            try:
                ended.put((future.key, await future))
            except BaseException as error:
                # Only a task that has itself failed has the status "error". Otherwise its result couldn't be fetched.
                is_lost = future.status != "error" and isinstance(error, concurrent.futures.CancelledError | OSError)
                failure = lost_scheduler(error) if is_lost else task_failure(error)
                failure.__cause__ = error
                ended.put((future.key, failure))

        try:
            while left:
                self.do_housekeeping(progressed=bool(results))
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
                left -= len(self._record([result for _, result in results], feed, stage, tallied))
            # An audit or an export follows, and may take long.
            self._lease.recorder.save_if_new()
            self._tick()
        finally:
            for future in (*in_flight.values(), assignment):
                future.release()

    def _record(self, results: Sequence[_Result], feed: Feed, stage: int, tallied: Ranges) -> list[Outcome]:
        """Record the blocks that succeeded, and then raise the first failure.

        The ledger already counts the clipped and filled values of the `tallied` blocks. If such a block is computed
        again, its values are not counted twice.
        """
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
            if isinstance(result, HaloconvError):
                raise result
        return outcomes
