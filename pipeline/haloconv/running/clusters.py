"""Finds or starts the cluster that a job runs on."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from haloconv.extras import require
from haloconv.job.fields import is_url
from haloconv.job.model import Cluster, Job
from haloconv.planning import resources
from haloconv.planning.plan import Plan
from haloconv.planning.resources import Resources
from haloconv.running.local_cluster import dask_log_level, local_cluster, quiet_dask
from haloconv_workers.errors import JobError, RunError

_CONNECT_SECONDS = 20


class Connection(NamedTuple):
    client: Any
    tend: Callable[[bool], None]
    """Keeps the workers alive. It is told whether any block has finished since the last call."""


def existing_client(job: Job, client: Any) -> Any:
    """The given Client, or the current one unless the job names its own cluster."""
    if client is not None or job.run.scheduler or job.run.cluster or "distributed" not in sys.modules:
        return client
    from distributed import Client

    with contextlib.suppress(ValueError):
        return Client.current()
    return None


def _connect(job: Job) -> Any:
    from distributed import Client

    target, place = str(job.run.scheduler), job.place("run.scheduler")
    deadline = time.monotonic() + _CONNECT_SECONDS
    while not is_url(target) and not (os.path.isfile(target) and os.path.getsize(target)):
        if time.monotonic() > deadline:
            raise JobError(f"{place}: there is no scheduler file {target}. Start the scheduler with --scheduler-file.")
        time.sleep(0.1)
    try:
        where = {"address" if is_url(target) else "scheduler_file": target}
        return Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, KeyError) as error:
        raise JobError(
            f"{place}: no Dask scheduler answers at {target} ({error}). Check that it is running."
        ) from error


def batch_cluster(spec: Cluster, refusals: list[Exception], verbose: bool = False) -> Any:
    """A dask-jobqueue cluster with no batch job yet. Failed submissions are added to `refusals`."""
    from distributed import Status

    jobqueue = require("dask_jobqueue", "jobqueue", "run.cluster")
    if spec.log_directory and shlex.quote(spec.log_directory) != spec.log_directory:
        raise JobError(
            f"run.cluster.log_directory: {spec.log_directory} would not stay plain text in a batch script. "
            "Use a plainer path."
        )
    walltime = {"walltime": spec.walltime} if spec.walltime else {}
    kind = getattr(jobqueue, f"{spec.kind.upper()}Cluster")

    class Noted(kind.job_cls):  # type: ignore[misc, name-defined]
        """Left alone, a failed submission is only logged, and the cluster can then no longer be closed."""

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
        job_cls=Noted,
        cores=spec.cores,
        memory=f"{spec.memory}B",
        processes=1,
        queue=spec.queue,
        **{"account" if spec.kind in ("slurm", "pbs") else "project": spec.account},
        **walltime,
        interface=spec.interface,
        job_extra_directives=list(spec.directives),
        job_script_prologue=list(spec.prologue),
        log_directory=spec.log_directory,
        job_name="haloconv",
        python=shlex.quote(sys.executable),
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=dask_log_level(verbose),
    )


@contextlib.contextmanager
def _batch_connection(job: Job, spec: Cluster, verbose: bool) -> Iterator[Connection]:
    from distributed import Client

    refusals: list[Exception] = []
    try:
        cluster = batch_cluster(spec, refusals, verbose)
    except (OSError, RuntimeError, ValueError) as error:
        raise JobError(f"{job.place('run.cluster')}: {error}") from error
    with cluster, Client(cluster, set_as_default=False) as client:

        def tend(_: bool) -> None:
            """Also replaces the batch jobs that Dask has given up on, after their walltime or a pre-emption."""
            if len(cluster.worker_spec) < spec.jobs:
                cluster.scale(jobs=spec.jobs)
            if refusals and len(refusals) >= spec.jobs:
                raise RunError(
                    f"{job.place('run.cluster')}: {spec.kind} took no job. Check the section.\n{refusals[-1]}"
                )

        tend(False)
        yield Connection(client, tend)


def runs_locally(job: Job, client: Any) -> bool:
    return existing_client(job, client) is None and not job.run.scheduler and not job.run.cluster


@contextlib.contextmanager
def connect(job: Job, client: Any, local: Plan | None, verbose: bool) -> Iterator[Connection]:
    """What this starts, it ends. `local` is the plan to start workers for, if the job runs locally."""
    if local is not None:
        threads = max(sizing.threads for sizing in local.sizings)
        with local_cluster(local.resources._replace(threads=threads), verbose, local.host_bytes) as (own, crew):
            yield Connection(own, crew.tend)
    elif (existing := existing_client(job, client)) is not None:
        yield Connection(existing, lambda _: None)
    elif job.run.cluster:
        with quiet_dask(verbose), _batch_connection(job, job.run.cluster, verbose) as connection:
            yield connection
    else:
        with _connect(job) as own:
            yield Connection(own, lambda _: None)


def probed_resources(job: Job, client: Any) -> Resources | None:
    """None while the cluster has no worker."""
    answers = client.run(resources.probe, job.run.device, on_error="return")
    for address, answer in answers.items():
        if isinstance(answer, ImportError | AttributeError):
            raise JobError(
                f"The worker {address} can't run haloconv ({answer}). Install this version of it on every worker."
            )
    probes = {address: answer for address, answer in answers.items() if isinstance(answer, resources.Probe)}
    return resources.of_workers(job, probes) if probes else None


def expected_resources(job: Job, client: Any) -> Resources:
    """The workers that a run would have, without starting any."""
    if runs_locally(job, client):
        return resources.of_this_machine(job)
    if job.run.cluster and client is None:
        return resources.of_batch_jobs(job)
    with connect(job, client, None, verbose=False) as connection:
        if found := probed_resources(job, connection.client):
            return found
    raise JobError(f"{job.place('run.scheduler')}: the cluster has no worker to plan for. Start one, and plan again.")
