"""The messages between the client and the workers: an assignment for each stage, and an outcome for each block."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from haloconv.planning.grid import Numbering
from haloconv.planning.planned_pass import PlannedPass
from haloconv_workers.core.device import DeviceRequest
from haloconv_workers.executor import Tally


class Stored(NamedTuple):
    """A block of one pass whose data is durable."""

    number: int
    tally: Tally
    skipped: bool
    """True if its result was known without reading or computing."""
    left_out: int
    """How many of the block's objects hold only the fill value, and aren't stored."""


class Outcome(NamedTuple):
    """The result of a task's block, and how its worker is doing."""

    number: int
    blocks: tuple[Stored, ...]
    """The blocks that were stored: the task's own, and those of other passes that were made with it."""
    seconds: dict[str, float]
    worker: str
    device: str
    counters: dict[str, int]
    """The worker's running totals for this run."""


@dataclass(repr=False)
class Assignment:
    """All that a worker needs for one stage. It is sent once, and tasks carry only their blocks' numbers."""

    passes: tuple[PlannedPass, ...]
    unneeded: Container[int]
    """The indices of the passes whose outputs are published already. No block stores anything for them."""
    numbering: Numbering
    token: str
    stale_objects: bool
    """True if the input has changed since an earlier run. A block must then remove the objects that it leaves out."""
    device: DeviceRequest
    scratch: int | None
    host_bytes: int
    """A worker whose resident size exceeds this returns freed memory to the system."""
    pinned_bytes: int
    device_bytes: int
    array_limit: int
    """The most bytes that arrays may take on a GPU."""
    cores: int
    threads: int
    helpers: int
    """How many more cores than it has threads a CPU worker computes on."""
    queued_writes: int
    """How many blocks may wait to be written while every thread computes another."""
    cache_bytes: int
    extra_cache_bytes: int
    batch_bytes: int
    buffer_bytes: tuple[int, int]
    durable: bool
