"""A run's own cluster on loopback: a scheduler in this process, and worker processes that it restarts."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from haloconv.cluster.resources import Resources
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.errors import RunError

_MOST_RESTARTS = 5
"""How often each worker is restarted while no block gets finished."""
_KEPT_BY_AN_ARENA = 64 << 20

_ENVIRONMENT = {
    # Dask's threads and tensorstore's are the parallelism.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # Let freed chunks be reused: the kernel would otherwise zero fresh pages for every one.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(_KEPT_BY_AN_ARENA),
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
}


class WorkerProcesses:
    """Starts the worker processes, restarts them, and ends them."""

    def __init__(
        self, address: str, resources: Resources, spare_bytes: int, folder: str, log: IO[bytes] | None
    ) -> None:
        """`spare_bytes` is how much freed memory each may keep for reuse."""
        self._command = [
            sys.executable,
            "-P",
            "-m",
            "haloconv.cluster.worker_main",
            address,
            str(resources.threads),
            folder,
        ]
        arenas = 2 + spare_bytes // _KEPT_BY_AN_ARENA
        self._environment = {**_ENVIRONMENT, "MALLOC_ARENA_MAX": str(arenas)}
        self._resources = resources
        self._log = log
        self._restarts = 0
        self._processes = [self._start(index) for index in range(resources.workers)]

    def _start(self, index: int) -> subprocess.Popen[bytes]:
        environment = {**self._environment, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        if self._resources.device.kind == "cuda":
            from haloconv_workers.runtimes import visible_devices

            gpus = [gpu for gpu in visible_devices("cuda") if isinstance(gpu, Gpu)]
            number = gpus[index % len(gpus)].index
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[number] if visible else str(number)
        output = self._log or 2
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment)

    def tend(self, progressed: bool) -> None:
        """Replace workers that have ended."""
        if progressed:
            self._restarts = 0
        for index, process in enumerate(self._processes):
            if process.poll() is None:
                continue
            self._restarts += 1
            if self._restarts > _MOST_RESTARTS * len(self._processes):
                raise RunError(
                    f"Workers keep ending, the last with status {process.returncode}{self._last_log_line()}. "
                    "See why with --verbose."
                )
            assert process.stdin is not None
            process.stdin.close()
            self._processes[index] = self._start(index)

    def _last_log_line(self) -> str:
        if self._log is None:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        lines = os.pread(self._log.fileno(), 2000, max(0, size - 2000)).decode(errors="replace").strip().splitlines()
        return f" ({lines[-1]})" if lines else ""

    def stop(self) -> None:
        """Kill the workers. Every write is atomic, so there is nothing to wait for."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.communicate()


def dask_log_level(verbose: bool) -> int:
    return logging.INFO if verbose else logging.CRITICAL + 1


def quiet_dask(verbose: bool) -> contextlib.AbstractContextManager[None]:
    """A cluster ends its own silence before its event loop stops, so closing connections could still log tracebacks."""
    from distributed.utils import silence_logging_cmgr

    return silence_logging_cmgr(dask_log_level(verbose))


@contextlib.contextmanager
def local_cluster(resources: Resources, verbose: bool, planned: int = 0) -> Iterator[tuple[Any, WorkerProcesses]]:
    """`planned` is how much of a worker's memory is spoken for."""
    import dask
    from distributed import Client, LocalCluster

    with contextlib.ExitStack() as stack:
        stack.enter_context(quiet_dask(verbose))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="haloconv-", ignore_cleanup_errors=True))
        log = None if verbose else stack.enter_context(tempfile.TemporaryFile())
        settings = {
            "temporary-directory": folder,
            "distributed.worker.profile.enabled": False,
            "distributed.diagnostics.nvml": False,
        }
        with dask.config.set(settings):
            cluster = stack.enter_context(
                LocalCluster(
                    n_workers=0,
                    processes=True,
                    host="127.0.0.1",
                    scheduler_port=0,
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False, "http_prefix": "/"},
                    silence_logs=dask_log_level(verbose),
                )
            )
        processes = WorkerProcesses(cluster.scheduler_address, resources, resources.reusable(planned), folder, log)
        stack.callback(processes.stop)
        yield stack.enter_context(Client(cluster, set_as_default=False)), processes
