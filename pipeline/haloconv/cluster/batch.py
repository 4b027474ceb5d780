"""Workers from a batch system, through dask-jobqueue: one in each batch job, replaced when that ends."""

from __future__ import annotations

import getpass
import logging
import os
import re
import subprocess
import time
from typing import Any
from unittest import mock

from haloconv.base.extras import require
from haloconv.cluster.batch_scripts import jobqueue_options
from haloconv.cluster.local import dask_log_level
from haloconv.job.model import Job
from haloconv.settings.run import Cluster
from haloconv_workers.core.errors import JobError, RunError

_REPLACEMENTS = 3
"""How often each batch job is replaced while no block gets finished."""
_POLL_SECONDS = (1.0, 30.0)
"""The least and the most time between two looks at the queue. It doubles while nothing happens."""
_QUEUE_COMMANDS = {
    "slurm": ("squeue", "--noheader", "--format=%i", "--user"),
    "pbs": ("qstat", "-u"),
    "lsf": ("bjobs", "-u"),
    "sge": ("qstat", "-u"),
}
_ENDED = re.compile(r"\s(Eqw|DONE|EXIT)\s|\s[CF]\s+\S+\s*$")
"""A line of a queue that still shows a job which is over: SGE's and LSF's states, and PBS's last column but one."""

logger = logging.getLogger("haloconv")


def _import_jobqueue() -> Any:
    """On import it makes Ctrl-C exit with status 0, and fails off the main thread. Only its runners need that."""
    import distributed  # noqa: F401

    with mock.patch("signal.signal"):
        return require("dask_jobqueue", "jobqueue", "run.cluster")


def batch_cluster(spec: Cluster, refusals: list[Exception], verbose: bool = False) -> Any:
    """A dask-jobqueue cluster with no batch job yet. Failed submissions are added to `refusals`."""
    from distributed import Status

    kind = getattr(_import_jobqueue(), f"{spec.kind.upper()}Cluster")

    class NotingJob(kind.job_cls):  # type: ignore[misc, name-defined]
        """A batch job that notes a failed submission.

        Otherwise that is only logged, and the cluster can then no longer be closed.
        """

        async def start(self) -> None:
            try:
                await super().start()
            except (OSError, RuntimeError, ValueError) as error:
                refusals.append(error)
                self.status = Status.running

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed

    return kind(
        job_cls=NotingJob,
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=dask_log_level(verbose),
        **jobqueue_options(spec),
    )


def queued_jobs(kind: str) -> set[str]:
    """The numbers of this user's batch jobs that are waiting or running. Raises OSError or SubprocessError."""
    command = [*_QUEUE_COMMANDS[kind], getpass.getuser()]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    # LSF counts an empty queue as a failure.
    if "No unfinished job found" not in result.stdout + result.stderr:
        result.check_returncode()
    lines = (line for line in result.stdout.splitlines() if not _ENDED.search(line))
    return {match[1] for line in lines if (match := re.match(r"\s*(\d+)", line))}


class BatchJobs:
    """Keeps a job's batch jobs submitted. dask-jobqueue itself never looks at the queue."""

    def __init__(self, job: Job, verbose: bool) -> None:
        assert job.run.cluster is not None
        self._spec = job.run.cluster
        self._place = job.place("run.cluster")
        self._refusals: list[Exception] = []
        self._unlisted: set[str] = set()
        """The batch jobs that the last look at the queue didn't show."""
        self._ended = 0
        self._interval = _POLL_SECONDS[0]
        self._next_poll = time.monotonic() + self._interval
        self._warned = False
        try:
            self.cluster = batch_cluster(self._spec, self._refusals, verbose)
        except JobError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise JobError(f"{self._place}: {error}") from error

    def tend(self, progressed: bool) -> None:
        """Replace the batch jobs that have ended. Raises RunError if they keep ending and no block gets done."""
        if progressed:
            self._ended = 0
        if len(self._refusals) >= self._spec.jobs and not self._connected():
            raise RunError(f"{self._place}: {self._spec.kind} took no job. Check the section.\n{self._refusals[-1]}")
        if time.monotonic() >= self._next_poll:
            self._drop_ended()
            self._next_poll = time.monotonic() + self._interval
        # This also submits again the jobs that Dask has given up on, after their walltime or a pre-emption.
        if len(self.cluster.workers) < self._spec.jobs:
            self.cluster.scale(jobs=self._spec.jobs)

    def _connected(self) -> set[str]:
        return {worker["name"] for worker in list(self.cluster.scheduler_info["workers"].values())}

    def _drop_ended(self) -> None:
        connected = self._connected()
        waiting = {
            job.job_id: name for name, job in list(self.cluster.workers.items()) if job.job_id and name not in connected
        }
        if not waiting:
            return
        self._interval = min(2 * self._interval, _POLL_SECONDS[1])
        try:
            unlisted = waiting.keys() - queued_jobs(self._spec.kind)
        except (OSError, subprocess.SubprocessError) as error:
            if not self._warned:
                logger.warning(f"The queue can't be read ({error}), so a batch job that fails early may go unnoticed.")
            self._warned = True
            return
        # A job that was just submitted may be missing from one look.
        ended = unlisted & self._unlisted
        self._unlisted = unlisted - ended
        if unlisted:
            self._interval = _POLL_SECONDS[0]
        self._ended += len(ended)
        if ended and self._ended > _REPLACEMENTS * self._spec.jobs and not connected:
            folder = self._spec.log_directory or os.getcwd()
            raise RunError(
                f"{self._place}: {self._ended} batch jobs in a row ended before their workers did any work. See why in "
                f"the log of job {max(ended, key=int)}, in {folder}. A failing prologue is a common cause."
            )
        if ended:
            self.cluster.sync(self.cluster.scale_down, [waiting[number] for number in ended])
