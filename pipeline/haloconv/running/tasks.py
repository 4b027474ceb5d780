"""The functions that Dask runs on workers."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, TypeVar

from haloconv.cluster.worker_main import SUPERVISED
from haloconv.running.assignment import Assignment, Outcome
from haloconv_workers.core.errors import HaloconvError, RunError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.runtimes import gpu_is_broken

if TYPE_CHECKING:
    from haloconv.running.block_worker import BlockWorker

T = TypeVar("T")

_lock = threading.Lock()


class Received:
    """An assignment on a worker. The buffers and open arrays go when Dask forgets it."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self._worker: BlockWorker | None = None
        self.pool = ThreadPoolExecutor(assignment.threads, "haloconv-block")
        """These threads take the blocks of all tasks in order, so that blocks in progress share chunks."""

    def __reduce__(self) -> tuple[type[Received], tuple[Assignment]]:
        return Received, (self.assignment,)

    @property
    def worker(self) -> BlockWorker:
        # Imported here, since the client has no use for tensorstore.
        from haloconv.running.block_worker import BlockWorker

        with _lock:
            self._worker = self._worker or BlockWorker(self.assignment)
        return self._worker


def receive(pickled: bytes) -> Received:
    return Received(pickle.loads(pickled))


def _will_be_restarted() -> bool:
    from distributed import get_worker

    return SUPERVISED in os.environ or bool(get_worker().nanny)


def _restarting_if_gpu_fails(received: Received, process: Callable[[], T]) -> T:
    """Call `process`. If the GPU has failed for good, end this worker, so that a new one gets the block."""
    try:
        return process()
    except HaloconvError:
        raise
    except Exception as error:
        if not gpu_is_broken(received.assignment.device):
            raise
        if _will_be_restarted():
            print(f"The GPU failed: {error}", flush=True)
            os._exit(os.EX_SOFTWARE)
        raise RunError(f"A worker's GPU failed ({error}).", "Restart that worker.") from error


def _when_durable(received: Received, writes: list[Future[Outcome]]) -> list[Outcome]:
    """Wait for these writes. The task leaves the worker's thread pool meanwhile, so that Dask starts the next."""
    from distributed import secede

    secede()
    return [_restarting_if_gpu_fails(received, write.result) for write in writes]


def filter_block(received: Received, number: int, given: tuple[Array, Region] | None = None) -> list[Outcome]:
    write = _restarting_if_gpu_fails(received, lambda: received.worker.start(number, given))
    return _when_durable(received, [write])


def filter_blocks(received: Received, numbers: range) -> list[Outcome]:
    """Compute several blocks in one task. No write outlasts the task.

    If a block fails, none is reported, and the blocks that haven't begun are dropped.
    """
    if len(numbers) == 1:
        return filter_block(received, numbers[0])
    starts = [received.pool.submit(lambda number: received.worker.start(number), number) for number in numbers]
    try:
        return _when_durable(received, [_restarting_if_gpu_fails(received, start.result) for start in starts])
    finally:
        begun = [start for start in starts if not start.cancel()]
        wait([start.result() for start in begun if not start.exception()])
