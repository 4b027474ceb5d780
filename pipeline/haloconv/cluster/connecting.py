"""Finds or starts the cluster that a job runs on."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from haloconv.base.urls import is_url
from haloconv.cluster import resources
from haloconv.cluster.batch import BatchJobs, batch_cluster
from haloconv.cluster.local import local_cluster, quiet_dask
from haloconv.cluster.processes import WorkerProcesses
from haloconv.cluster.resources import Resources
from haloconv.job.model import Job
from haloconv_workers.core.errors import JobError

_CONNECT_SECONDS = 20
_PROBE_SECONDS = 0.2


class Connection(NamedTuple):
    client: Any
    tend: Callable[[bool], None]
    """Keeps the workers alive. It is told whether any block has finished since the last call."""


class LocalWorkers(NamedTuple):
    resources: Resources
    planned_bytes: int
    """How much of each worker's memory the plan takes."""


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

    target = str(job.run.scheduler)
    where = job.where("run.scheduler")
    deadline = time.monotonic() + _CONNECT_SECONDS
    while not is_url(target) and not (os.path.isfile(target) and os.path.getsize(target)):
        if time.monotonic() > deadline:
            raise JobError(
                f"there is no scheduler file {target}.", "Start the scheduler with --scheduler-file.", where=where
            )
        time.sleep(0.1)
    try:
        address = {"address" if is_url(target) else "scheduler_file": target}
        return Client(**address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, KeyError) as error:
        raise JobError(
            f"no Dask scheduler answers at {target} ({error}).", "Check that it is running.", where=where
        ) from error


@contextlib.contextmanager
def _batch_connection(job: Job, verbose: bool) -> Iterator[Connection]:
    from distributed import Client

    refusals: list[Exception] = []
    with batch_cluster(job, refusals, verbose) as cluster, Client(cluster, set_as_default=False) as client:
        batch = BatchJobs(job, cluster, refusals)
        batch.tend(False)
        yield Connection(client, batch.tend)


def runs_locally(job: Job, client: Any) -> bool:
    return existing_client(job, client) is None and not job.run.scheduler and not job.run.cluster


@contextlib.contextmanager
def connect_locally(local: LocalWorkers, processes: WorkerProcesses) -> Iterator[Connection]:
    with local_cluster(local.resources, processes, local.planned_bytes) as client:
        yield Connection(client, processes.tend)


@contextlib.contextmanager
def connect(job: Job, client: Any, verbose: bool) -> Iterator[Connection]:
    """For a job that doesn't run locally. What this starts, it ends."""
    if (existing := existing_client(job, client)) is not None:
        yield Connection(existing, lambda _: None)
    elif job.run.cluster:
        with quiet_dask(verbose), _batch_connection(job, verbose) as connection:
            yield connection
    else:
        with _connect(job) as own:
            yield Connection(own, lambda _: None)


def probed_resources(job: Job, client: Any) -> Resources | None:
    """Ask a cluster's workers what they have. Returns None while it has none."""
    answers = client.run(resources.probe, job.run.device, on_error="return")
    for address, answer in answers.items():
        if isinstance(answer, ImportError | AttributeError):
            raise JobError(
                f"The worker {address} can't run haloconv ({answer}).", "Install this version of it on every worker."
            )
    probes = {address: answer for address, answer in answers.items() if isinstance(answer, resources.Probe)}
    return resources.of_workers(job, probes) if probes else None


@contextlib.contextmanager
def awaited_resources(job: Job, connection: Connection, tick: Callable[[], None]) -> Iterator[Resources]:
    """Wait until the cluster has a worker, and give what its workers have. `tick` is called meanwhile, and may raise.

    An adaptive cluster starts a worker only for a task, and keeps its last one only while that holds a result. So an
    empty cluster is given a trivial task, whose result is held until the context ends.
    """
    with contextlib.ExitStack() as stack:
        if not (found := probed_resources(job, connection.client)):
            stack.callback(connection.client.submit(int, pure=False).release)
        while not found:
            connection.tend(False)
            tick()
            time.sleep(_PROBE_SECONDS)
            found = probed_resources(job, connection.client)
        yield found


def expected_resources(job: Job, client: Any) -> Resources:
    """The workers that a run would have, without starting any."""
    if runs_locally(job, client):
        return resources.of_this_machine(job)
    if job.run.cluster and client is None:
        return resources.of_batch_jobs(job)
    with connect(job, client, verbose=False) as connection:
        if found := probed_resources(job, connection.client):
            return found
    raise JobError(
        "the cluster has no worker to plan for.", "Start one, and plan again.", where=job.where("run.scheduler")
    )
