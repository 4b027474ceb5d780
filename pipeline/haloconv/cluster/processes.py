"""A run's own worker processes. This imports nothing slow, so that the first can start before the client has loaded."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Self

from haloconv.cluster.worker_main import Orders
from haloconv_workers.core.errors import RunError

KEPT_BY_AN_ARENA = 64 << 20
_MOST_RESTARTS = 5
"""How often each worker is restarted while no block gets finished."""

_ENVIRONMENT = {
    # Dask's threads and tensorstore's are the parallelism.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # Let freed chunks be reused: the kernel would otherwise zero fresh pages for every one.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(KEPT_BY_AN_ARENA),
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False",
    # A worker would import these pages although it serves none.
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
}


class WorkerProcesses:
    """Starts them, restarts them, and on leaving its context ends them."""

    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self._log = None if verbose else tempfile.TemporaryFile()  # noqa: SIM115
        self._processes: list[subprocess.Popen[bytes]] = []
        self._killed: list[subprocess.Popen[bytes]] = []
        self._orders: Sequence[Orders] = ()
        self._restarts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        while self._killed:
            self._killed.pop().communicate()
        if self._log:
            self._log.close()

    def _start(self, index: int) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", "haloconv.cluster.worker_main"]
        environment = {**_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        # Where it is known, the GPU is set before any library could look at it.
        if self._orders and (gpu := self._orders[index].gpu) is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        output = self._log or 2
        return subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment)

    def _send(self, index: int, message: Orders | str) -> None:
        stdin = self._processes[index].stdin
        assert stdin is not None
        # `tend` replaces one that has ended already.
        with contextlib.suppress(BrokenPipeError):
            stdin.write(json.dumps(message).encode() + b"\n")

    def start(self, count: int) -> None:
        """Have at least this many load their libraries."""
        self._processes += [self._start(index) for index in range(len(self._processes), count)]

    def start_cuda(self, gpu: str) -> None:
        """Have the first start CUDA on the GPU that its orders will name."""
        self.start(1)
        self._send(0, gpu)

    def connect(self, orders: Sequence[Orders]) -> None:
        """Make a worker of one process for each of these."""
        self._orders = orders
        self.start(len(orders))
        for index, own in enumerate(orders):
            self._send(index, own)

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
                    f"Workers keep ending, the last with status {process.returncode}{self._last_log_line()}.",
                    "See why with --verbose.",
                )
            process.communicate()
            self._processes[index] = self._start(index)
            self._send(index, self._orders[index])

    def _last_log_line(self) -> str:
        if self._log is None:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        lines = os.pread(self._log.fileno(), 2000, max(0, size - 2000)).decode(errors="replace").strip().splitlines()
        return f" ({lines[-1]})" if lines else ""

    def stop(self) -> None:
        """Kill the workers. Every write is atomic, so they have nothing to finish.

        A GPU's worker takes a third of a second to go, so it is waited for only on leaving the context.
        """
        while self._processes:
            self._processes[-1].kill()
            self._killed.append(self._processes.pop())
