"""A simulation of many GPUs on one client. Writes client.json.

The scheduler, the driver and the ledger are the real ones, and the plan is for an empty volume of 1 PB. The workers are
real Dask workers, but a block only sleeps. Each run is stopped after a while.

rate        Blocks a second from one client, with blocks that take no time.
efficiency  The share of 64 GPUs that is kept busy, and the client's memory early and late in the run.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import dask
import measure
import psutil
import sample
from distributed import Client, LocalCluster, Worker

import haloconv as hc
from haloconv.cluster import connecting
from haloconv.cluster.local import quiet_dask
from haloconv.cluster.resources import Resources
from haloconv.running import block_worker
from haloconv.running.assignment import Outcome, Stored
from haloconv.running.runner import execute
from haloconv_workers.core.device import TYPICAL_GPU
from haloconv_workers.executor import Tally

THREADS = 8
WORKERS_A_PROCESS = 8
"""With all of them in one process, their threads would wait for its GIL, and the client for them."""
GPU_RATE = 2.7e9
"""Voxels a second, as one H100 filters them from Zarr to Zarr."""
SHAPE = (50_000, 100_000, 100_000)
WARM_UP_SECONDS = 10
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def serve(address, count, rate):
    """Be this many workers, each of which gets through `rate` voxels a second. At 0, blocks take no time."""

    class Sleeper:
        def __init__(self, assignment):
            self._numbering = assignment.numbering
            self._slots = threading.Semaphore(assignment.threads)
            self._seconds_a_voxel = rate and assignment.threads / rate

        def start(self, number, given=None):
            seconds = self._seconds_a_voxel and self._seconds_a_voxel * self._numbering.region(number).size
            with self._slots:
                time.sleep(seconds)
            counters = {"peak_host_bytes": 0, "peak_device_bytes": 0}
            durable = Future()
            durable.set_result(
                Outcome(
                    number,
                    (Stored(number, Tally(), False, 0),),
                    {"compute": seconds},
                    f"{os.getpid()} {id(self)}",
                    "simulated",
                    counters,
                )
            )
            return durable

    async def workers():
        started = [await Worker(address, nthreads=THREADS, memory_limit=0, **LOOPBACK) for _ in range(count)]
        await asyncio.gather(*(worker.finished() for worker in started))

    block_worker.BlockWorker = Sleeper
    # One process stands in for several workers, and each one's profiler would sample the threads of all.
    with dask.config.set({"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "500ms"}):
        asyncio.run(workers())


@contextlib.contextmanager
def simulated_cluster(workers, rate):
    options = {"scheduler_port": 0, "scheduler_kwargs": {"dashboard": False}, "silence_logs": 60, **LOOPBACK}
    with (
        quiet_dask(verbose=False),
        LocalCluster(n_workers=0, **options) as cluster,
        Client(cluster) as client,
        contextlib.ExitStack() as processes,
    ):
        for first in range(0, workers, WORKERS_A_PROCESS):
            count = min(WORKERS_A_PROCESS, workers - first)
            command = [sys.executable, __file__, "--serve", cluster.scheduler_address, str(count), str(rate)]
            process = processes.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            processes.callback(process.kill)
        client.wait_for_workers(workers)
        yield client


class Enough(Exception):
    pass


def simulate(workers, rate, seconds):
    resources = Resources(TYPICAL_GPU, workers, 16, THREADS, 64 << 30, 64 << 30, "simulated", None)
    connecting.probed_resources = lambda *_: resources
    marks = []

    def watcher(report):
        if report.done:
            now = time.perf_counter()
            due = marks[0][0] + WARM_UP_SECONDS + seconds * (len(marks) - 1) if marks else now
            if now >= due:
                marks.append((now, report.done, report.voxels, psutil.Process().memory_info().rss))
            if len(marks) == 3:
                raise Enough

    with tempfile.TemporaryDirectory() as name, simulated_cluster(workers, rate) as client:
        sample.create(Path(name, "in.zarr"), SHAPE, (128,) * 3)
        job = {"input": f"{name}/in.zarr", "steps": [{"gaussian": {"sigma": 2}}], "output": f"{name}/out.zarr"}
        with contextlib.suppress(Enough):
            execute(hc.Job.load(job), client, None, watcher)
    early, late = marks[1:]
    elapsed, blocks, voxels, _ = (b - a for a, b in zip(early, late))
    figures = {"blocks_a_second": round(blocks / elapsed), "client_mb": [early[3] >> 20, late[3] >> 20]}
    return figures | ({"efficiency": round(voxels / elapsed / (workers * rate), 3)} if rate else {})


def main():
    parser = measure.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of each run, after its warm-up")
    parser.add_argument("--serve", nargs=3, help="used by the script itself")
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve[0], int(arguments.serve[1]), float(arguments.serve[2]))
        sys.exit()
    results = {}
    for name, workers, rate in (("rate", 4, 0), ("rate", 12, 0), ("efficiency", 64, GPU_RATE)):
        results[f"{name}, {workers} workers"] = figures = simulate(workers, rate, arguments.seconds)
        print(name, workers, json.dumps(figures), flush=True)
    measure.save(arguments.out, "client", results)


if __name__ == "__main__":
    main()
