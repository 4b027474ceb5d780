"""What a worker asks of the readers and writers of arrays on its GPU."""

from __future__ import annotations

from typing import Protocol

from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.staging import Buffer
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region


class DeviceReader(Protocol):
    def read(self, region: Region, out: Array, watch: Stopwatch) -> None:
        """As a `Reader`, into an array on the device. It waits for the copy."""


class DeviceWriter(Protocol):
    def write(self, region: Region, values: Array, buffer: Buffer, watch: Stopwatch) -> list[str]:
        """As a `Writer`, from an array on the device. No other thread uses `buffer`."""
