"""What workers are told of a run. It is sent once, and tasks carry only their blocks' numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from haloconv.planning.grid import Numbering
from haloconv.planning.planned_pass import PlannedPass
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.executor import Tally


class Outcome(NamedTuple):
    """A block whose data is durable, and how its worker is doing."""

    number: int
    tally: Tally
    skipped: bool
    left_out: int
    """How many of its objects hold only the fill value, and aren't stored."""
    seconds: dict[str, float]
    worker: str
    device: str
    counters: dict[str, int]
    """The worker's running totals for this run."""
    fused: tuple[int, ...] = ()
    """For each fused pass whose block is durable too, the number of objects that it left out."""


@dataclass(repr=False)
class Assignment:
    passes: tuple[PlannedPass, ...]
    numbering: Numbering
    token: str
    stale_objects: bool
    """Whether the output may hold objects from before the input changed, where a block now leaves them out."""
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
    behind: int
    """Blocks that may still be being written while every thread computes another."""
    cache_bytes: int
    extra_cache_bytes: int
    batch_bytes: int
    buffer_bytes: tuple[int, int]
    durable: bool
