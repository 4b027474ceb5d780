"""Workers from a batch system, through dask-jobqueue: one in each batch job, replaced when that ends."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from haloconv.base.extras import require
from haloconv.base.urls import is_url
from haloconv.cluster.batch_scripts import jobqueue_options
from haloconv.cluster.local import dask_log_level
from haloconv.cluster.queues import Submission, cancel_arguments, not_queued, submission_of
from haloconv.job.model import Job
from haloconv.settings.run import Cluster
from haloconv_workers.core.errors import JobError, RunError, cause_of

_REPLACEMENTS = 3
"""How often each batch job is replaced while no block gets finished."""
_POLL_SECONDS = (1.0, 30.0)
"""The least and the most time between two looks at the queue. It doubles while nothing happens."""

logger = logging.getLogger("haloconv")
_importing = threading.Lock()


def _import_jobqueue() -> Any:
    """Import dask-jobqueue without the signal handler that it installs for its runners.

    That handler makes Ctrl-C exit with status 0, and installing it fails off the main thread.
    """
    import distributed  # noqa: F401

    with _importing:
        install = signal.signal
        importer = threading.current_thread()

        def install_for_other_threads(signalnum: Any, handler: Any) -> Any:
            return None if threading.current_thread() is importer else install(signalnum, handler)

        signal.signal = install_for_other_threads
        try:
            return require("dask_jobqueue", "jobqueue", "run.cluster")
        finally:
            signal.signal = install


def _shared_folders(job: Job, spec: Cluster) -> list[str]:
    """The folders that workers are likely to see, the surest first: they must see the output in any case."""
    paths = [Path(output.path).absolute().parent for output in job.outputs if not is_url(output.path)]
    paths.append(Path(spec.log_directory or ".").absolute())
    existing = (next(folder for folder in (path, *path.parents) if os.path.isdir(folder)) for path in paths)
    return list(dict.fromkeys(map(str, existing)))


def _job_class(base: Any, spec: Cluster, refusals: list[Exception]) -> Any:
    from distributed import Status

    class BatchJob(base):  # type: ignore[misc]
        """A batch job that knows which queue has it, and adds a failed submission to `refusals`.

        dask-jobqueue only logs such a failure, and the cluster can then no longer be closed.
        """

        submission: Submission | None = None

        def __init__(self, *arguments: Any, security: Any, **options: Any) -> None:
            # Given `security`, dask-jobqueue would put the key file's path into the script without quotes.
            super().__init__(*arguments, **options)

        def _job_id_from_submit_output(self, out: str) -> str:
            self.submission = submission_of(spec, super()._job_id_from_submit_output(out), out)
            return self.submission.number

        async def start(self) -> None:
            try:
                await super().start()
            except (OSError, RuntimeError, ValueError) as error:
                refusals.append(error)
                self.status = Status.running

        async def close(self) -> None:
            if self.submission:
                # Cancelling fails for a job that has ended already.
                with contextlib.suppress(RuntimeError):
                    await self._call([*shlex.split(self.cancel_command), *cancel_arguments(spec.kind, self.submission)])
            self.status = Status.closed

    return BatchJob


@contextlib.contextmanager
def batch_cluster(job: Job, refusals: list[Exception], verbose: bool = False) -> Iterator[Any]:
    """Give a dask-jobqueue cluster with no batch job yet. Failed submissions are added to `refusals`."""
    from haloconv.cluster.security import PrivateScheduler, mutual_tls, run_key, worker_arguments

    spec = job.run.cluster
    assert spec is not None
    where = job.where("run.cluster")
    kind = getattr(_import_jobqueue(), f"{spec.kind.upper()}Cluster")
    with run_key(_shared_folders(job, spec), f"Set {where}.log_directory to a folder of your own.") as key_file:
        try:
            cluster = kind(
                job_cls=_job_class(kind.job_cls, spec, refusals),
                security=mutual_tls(key_file),
                scheduler_cls=PrivateScheduler,
                scheduler_options={"dashboard": False},
                worker_extra_args=worker_arguments(key_file),
                silence_logs=dask_log_level(verbose),
                **jobqueue_options(spec),
            )
        except JobError as error:
            raise error.within(where) from error
        except (OSError, RuntimeError, ValueError) as error:
            raise JobError(cause_of(error), where=where) from error
        with cluster:
            yield cluster


class BatchJobs:
    """Keeps a job's batch jobs submitted. dask-jobqueue itself never looks at the queue."""

    def __init__(self, job: Job, cluster: Any, refusals: list[Exception]) -> None:
        """`cluster` and `refusals` are those of `batch_cluster`."""
        assert job.run.cluster is not None
        self.cluster = cluster
        self._spec = job.run.cluster
        self._where = job.where("run.cluster")
        self._refusals = refusals
        self._unlisted: set[Submission] = set()
        """The batch jobs that the last look at the queue didn't show."""
        self._ended = 0
        self._interval = _POLL_SECONDS[0]
        self._next_poll = time.monotonic() + self._interval
        self._warned = False

    def tend(self, progressed: bool) -> None:
        """Replace the batch jobs that have ended. Raises RunError if they keep ending and no block gets done."""
        if progressed:
            self._ended = 0
        if len(self._refusals) >= self._spec.jobs and not self._connected():
            raise RunError(
                f"{self._spec.kind} took no job.", f"Check the section.\n{self._refusals[-1]}", where=self._where
            )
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
        jobs = list(self.cluster.workers.items())
        waiting = {job.submission: name for name, job in jobs if job.submission and name not in connected}
        if not waiting:
            return
        self._interval = min(2 * self._interval, _POLL_SECONDS[1])
        try:
            unlisted = not_queued(self._spec.kind, waiting)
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
            last = max(int(submission.number) for submission in ended)
            raise RunError(
                f"{self._ended} batch jobs in a row ended before their workers did any work.",
                f"See why in the log of job {last}, in {folder}. A failing prologue is a common cause.",
                where=self._where,
            )
        if ended:
            self.cluster.sync(self.cluster.scale_down, [waiting[submission] for submission in ended])
