"""What a worker asks of the readers and writers of arrays on its GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from haloconv.base.stopwatch import Stopwatch
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

PendingWrite = Callable[[], list[str]]
"""A `Writer`'s `write` with its arguments."""


class DeviceReader(Protocol):
    def read(self, region: Region, out: Array, watch: Stopwatch) -> None:
        """As a `Reader`, into an array on the device. It waits for the copy."""


class DeviceWriter(Protocol):
    def encode(self, region: Region, values: Array, watch: Stopwatch) -> PendingWrite:
        """Encode an array on the device, and wait. The write no longer needs `values`, and may run on any thread."""
