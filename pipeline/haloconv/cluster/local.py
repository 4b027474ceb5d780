"""A run's own cluster on loopback: a scheduler in this process, and worker processes that it restarts."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from haloconv.cluster.processes import KEPT_BY_AN_ARENA, WorkerProcesses
from haloconv.cluster.resources import Resources
from haloconv.cluster.worker_main import Orders
from haloconv_workers.core.device import Device, Gpu
from haloconv_workers.runtimes import visible_devices


def _gpus(device: Device) -> Sequence[str | None]:
    """What the workers take in turn as their CUDA_VISIBLE_DEVICES."""
    if device.kind != "cuda":
        return [None]
    numbers = [gpu.index for gpu in visible_devices("cuda") if isinstance(gpu, Gpu)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[number] if visible else str(number) for number in numbers]


def warm_up(device: Device, processes: WorkerProcesses) -> None:
    """Starting CUDA takes as long as planning, so the first worker does it meanwhile."""
    if (gpu := _gpus(device)[0]) is not None:
        processes.start_cuda(gpu)


def dask_log_level(verbose: bool) -> int:
    return logging.INFO if verbose else logging.CRITICAL + 1


@contextlib.contextmanager
def quiet_dask(verbose: bool) -> Iterator[None]:
    """For a scheduler in this process."""
    import dask
    from distributed.utils import silence_logging_cmgr

    # It would keep the last thousand messages to each worker, which take 5 MB.
    short_logs = {"distributed.admin.low-level-log-length": 10}
    # A cluster ends its own silence before its event loop stops, so closing connections could still log tracebacks.
    with silence_logging_cmgr(dask_log_level(verbose)), dask.config.set(short_logs):
        yield


@contextlib.contextmanager
def local_cluster(resources: Resources, processes: WorkerProcesses, planned: int = 0) -> Iterator[Any]:
    """Gives a Client. `planned` is how much of a worker's memory is spoken for."""
    import dask
    from distributed import Client, SpecCluster

    from haloconv.cluster.security import PrivateScheduler, mutual_tls, run_key

    verbose = processes.verbose
    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet_dask(verbose))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="haloconv-", ignore_cleanup_errors=True))
        key_file = stack.enter_context(run_key([folder], "Set TMPDIR to another folder."))
        security = mutual_tls(key_file)
        settings = {
            "temporary-directory": folder,
            "distributed.worker.profile.enabled": False,
            "distributed.diagnostics.nvml": False,
            # The scheduler would import these pages although it serves none.
            "distributed.scheduler.http.routes": [],
        }
        options = {"host": "127.0.0.1", "port": 0, "protocol": "tls://", "security": security, "dashboard": False}
        with dask.config.set(settings):
            cluster = stack.enter_context(
                SpecCluster(
                    scheduler={"cls": PrivateScheduler, "options": options},
                    security=security,
                    silence_logs=dask_log_level(verbose),
                )
            )
        stack.callback(processes.stop)
        arenas = 2 + resources.reusable(planned) // KEPT_BY_AN_ARENA
        gpus = itertools.islice(itertools.cycle(_gpus(resources.device)), resources.workers)
        address = cluster.scheduler_address
        processes.connect([Orders(address, key_file, resources.threads, folder, gpu, arenas) for gpu in gpus])
        yield stack.enter_context(Client(cluster, set_as_default=False))
