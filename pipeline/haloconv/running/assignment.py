"""What workers are told of a run. It is sent once, and tasks carry only a block's number."""

from __future__ import annotations

import os
import pickle
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from haloconv.planning.grid import Numbering
from haloconv.planning.passes import Pass
from haloconv.running.worker_main import SUPERVISED
from haloconv_workers.device import DeviceRequest
from haloconv_workers.dynamic_range import Extreme
from haloconv_workers.errors import HaloconvError, RunError
from haloconv_workers.executor import Tally
from haloconv_workers.layout import Array
from haloconv_workers.region import Region
from haloconv_workers.runtimes import gpu_is_broken

if TYPE_CHECKING:
    from haloconv.running.station import Station

_lock = threading.Lock()


class Outcome(NamedTuple):
    """A block whose data is durable, and how its worker is doing."""

    number: int
    tally: Tally
    skipped: bool
    left_out: int
    """How many of its objects hold only the fill value, and aren't stored."""
    extreme: Extreme | None
    seconds: dict[str, float]
    worker: str
    device: str
    counters: dict[str, int]
    """The worker's running totals for this run."""


@dataclass(repr=False)
class Assignment:
    passes: tuple[Pass, ...]
    numbering: Numbering
    token: str
    stale_objects: bool
    """Whether the output may hold objects from before the input changed, where a block now leaves them out."""
    watch_range: bool
    """Whether to look for values that an FFT can't filter accurately."""
    device: DeviceRequest
    scratch: int | None
    host_bytes: int
    """Beyond this, a worker gives freed memory back."""
    pinned_bytes: int
    device_bytes: int
    array_limit: int
    """What a GPU's arrays may take of its budget."""
    cores: int
    threads: int
    cache_bytes: int
    batch_bytes: int
    buffer_bytes: tuple[int, int]
    durable: bool

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_station"}

    @property
    def station(self) -> Station:
        """This process's buffers and open arrays. They go when Dask forgets the assignment."""
        from haloconv.running.station import Station

        with _lock:
            if "_station" not in vars(self):
                # A copy, so that no cycle keeps the buffers alive.
                self._station = Station(Assignment(**self.__getstate__()))
        return self._station


def receive(pickled: bytes) -> Assignment:
    assignment: Assignment = pickle.loads(pickled)
    return assignment


def _will_be_restarted() -> bool:
    from distributed import get_worker

    return SUPERVISED in os.environ or bool(get_worker().nanny)


def filter_block(assignment: Assignment, number: int, given: tuple[Array, Region] | None = None) -> Outcome:
    """A GPU that has failed for good needs a new process, to which the scheduler then gives the block."""
    try:
        return assignment.station.process(number, given)
    except HaloconvError:
        raise
    except Exception as error:
        if not gpu_is_broken(assignment.device):
            raise
        if _will_be_restarted():
            print(f"The GPU failed: {error}", flush=True)
            os._exit(70)
        raise RunError(f"A worker's GPU failed ({error}). Restart that worker.") from error
