"""Writes whole chunks and shards at their final keys, before the array's metadata exists."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Mapping

import tensorstore as ts

from haloconv.storage import tensor
from haloconv.storage.array import Means, finish_all
from haloconv.storage.store import WritableStore, with_retries, write_failure
from haloconv.storage.zarr_array import ZarrArray
from haloconv_workers.layout import Array
from haloconv_workers.region import Region


def _await(start: Callable[[], list[ts.Future[object]]]) -> None:
    """Run tensorstore writes to their end, with their failures as OSErrors."""

    def attempt() -> None:
        for error in [future.exception() for future in start()]:
            if error is not None:
                match = re.search(r"OS error (\d+)|os_error_code='(\w+)'", str(error))
                code = match and (match[1] or match[2])
                number = 0 if not code else int(code) if code.isdecimal() else getattr(errno, code, 0)
                raise OSError(number, os.strerror(number) if number else str(error).partition(" [")[0])

    with_retries(attempt)


class Writer:
    """When a call returns, what it wrote is durable. Chunks that hold only the fill value are left out."""

    def __init__(self, array: ZarrArray, means: Means) -> None:
        self._array, self._means = array, means
        self._folder = tensor.key_values(array, means) if array.store.local_path() else None
        self._direct = None if self._folder is None else tensor.open_array(array, means, self._folder)

    def write(self, region: Region, values: Array) -> None:
        """`region` is whole stored objects, cut only by the array's faces."""
        for part in tensor.batches(region, self._array.objects, values.itemsize, self._means.batch_bytes):
            try:
                self._write(part, values[part.slices(region)])
            except OSError as error:
                raise write_failure(self._array.store, error) from error

    def _write(self, part: Region, values: Array) -> None:
        if self._direct is not None:
            target = self._direct[part.slices()]
            _await(lambda: [target.write(values).commit])
            return
        memory = ts.KvStore.open({"driver": "memory"}).result()
        tensor.open_array(self._array, self._means, memory)[part.slices()].write(values).result()
        self.put({key.decode(): memory[key] for key in memory.list().result()})

    def put(self, objects: Mapping[str, bytes]) -> None:
        """Store objects that are already encoded. Raises OSError."""
        folder, store = self._folder, self._array.store
        if folder is not None:
            _await(lambda: [folder.write(key, content) for key, content in objects.items()])
        else:
            assert isinstance(store, WritableStore)
            finish_all(
                [self._means.remote_pool.submit(store.write, key, content, True) for key, content in objects.items()]
            )
