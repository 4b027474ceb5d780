"""Writes whole chunks and shards at their final keys, before the array's metadata exists."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore as ts

from haloconv.array_io.array import IoResources, finish_all
from haloconv.array_io.zarr import tensor
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.stores.store import WritableStore, with_retries, write_failure
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region


def _await(write: Any) -> None:
    """Wait for a tensorstore write, and raise its failure as an OSError."""
    if (error := write.commit.exception()) is not None:
        match = re.search(r"OS error (\d+)|os_error_code='(\w+)'", str(error))
        code = match and (match[1] or match[2])
        number = 0 if not code else int(code) if code.isdecimal() else getattr(errno, code, 0)
        raise OSError(number, os.strerror(number) if number else str(error).partition(" [")[0])


class ZarrWriter:
    """A `Writer` that encodes with tensorstore."""

    def __init__(self, array: ZarrArray, io: IoResources) -> None:
        self._array = array
        self._io = io
        self._direct = tensor.open_array(array, io, tensor.key_values(array, io)) if array.store.local_path() else None

    def write(self, region: Region, values: Array) -> list[str]:
        left_out = []
        for part in tensor.batches(region, self._array.objects, values.itemsize, self._io.batch_bytes):
            try:
                left_out += self._write(part, values[part.slices(region)])
            except OSError as error:
                raise write_failure(self._array.store, error) from error
        return left_out

    def _only_fill(self, part: Region, values: Array) -> Iterator[str]:
        """The keys of the objects that hold only the fill value. The first value settles it for most others."""
        fill = self._array.fill
        is_fill = np.isnan if fill != fill else lambda candidates: candidates == fill
        shape = self._array.objects
        for position in np.argwhere(is_fill(values[tuple(slice(None, None, n) for n in shape)])).tolist():
            if is_fill(values[tuple(slice(i * n, (i + 1) * n) for i, n in zip(position, shape))]).all():
                yield self._array.object_key(tuple(a // n + i for a, n, i in zip(part.start, shape, position)))

    def _write(self, part: Region, values: Array) -> list[str]:
        if self._direct is not None:
            target = self._direct[part.slices()]
            with_retries(lambda: _await(target.write(values)))
            # tensorstore has its own idea of equality, for NaN and for zero's sign.
            return [key for key in self._only_fill(part, values) if self._array.store.size(key) is None]
        memory = ts.KvStore.open({"driver": "memory"}).result()
        tensor.open_array(self._array, self._io, memory)[part.slices()].write(values).result()
        store = self._array.store
        pool = self._io.waiting_pool
        assert isinstance(store, WritableStore)
        keys = {key.decode() for key in memory.list().result()}
        finish_all([pool.submit(store.write, key, memory[key], True) for key in keys])
        return [key for key in self._array.keys_in(part) if key not in keys]
