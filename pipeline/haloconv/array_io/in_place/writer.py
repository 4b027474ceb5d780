"""Writes blocks into the file of an `InPlaceArray`, and then their receipts."""

from __future__ import annotations

import os
import threading
from concurrent.futures import wait

from haloconv.array_io.array import IoResources, is_only_holes
from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.in_place.checksums import checksum_of, receipt_for
from haloconv.stores.store import with_retries, write_failure
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

_BLOCKS_AT_ONCE = 4
"""The most blocks that a worker writes to one file at a time.

An fsync waits for every write to the file. Without this limit all blocks would end together, and leave the disk idle.
"""


class InPlaceWriter:
    """A `Writer` for an array that lies in its output's file."""

    def __init__(self, array: InPlaceArray, io: IoResources) -> None:
        self._array = array
        self._io = io
        self._turns = threading.Semaphore(_BLOCKS_AT_ONCE)

    def _receipt(self, values: Array) -> bytes | None:
        """The receipt for an object, or None if it is left out."""
        return None if is_only_holes(values, self._array.fill) else receipt_for(checksum_of(values))

    def _write_values(self, region: Region, values: Array) -> None:
        file = self._array.file
        file.prepare(self._io.durable)
        # A file that is open only for writing makes NFS send these bytes alone, and not the rest of their pages.
        with self._turns, file.opened(os.O_WRONLY) as descriptor:
            self._array.raw.write(descriptor, region, values, before_fsync=self._io.durable)
            if self._io.durable:
                os.fsync(descriptor)

    def write(self, region: Region, values: Array) -> list[str]:
        array = self._array
        store = array.file.store
        parts = region.split(array.objects)
        # A file system takes the writes to one file one after another, so only the checksums get further threads.
        summing = [self._io.pool.submit(self._receipt, values[part.slices(region)]) for part in parts]
        try:
            with_retries(lambda: self._write_values(region, values))
            receipts = dict(zip(array.keys_in(region), (future.result() for future in summing)))
            left_out = [key for key, receipt in receipts.items() if receipt is None]
            store.remove(left_out)
            # Syncing each receipt would take longer than syncing the values. If a power cut takes one, the audit
            # finds it missing, and its block is computed again.
            store.write_many({key: receipt for key, receipt in receipts.items() if receipt}, durable=False)
        except OSError as error:
            raise write_failure(store, error) from error
        finally:
            wait(summing)
        return left_out
