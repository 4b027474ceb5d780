"""Pickles an array from Python for the workers."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import pickle
import re
from collections.abc import Set
from typing import Any

import cloudpickle
import numpy as np
from zarr.storage import LocalStore, StorePath

from haloconv.array_io.python.strict_store import strict_store_path
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.nodes import read_node
from haloconv.base import limits
from haloconv.base.amounts import format_bytes
from haloconv.base.python_arrays import Location, location_in
from haloconv.stores.opening import open_store
from haloconv_workers.core.errors import JobError

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class _Refused(JobError):
    """The array holds something that no worker should be sent."""


def zarr_array_at(location: Location) -> ZarrArray | None:
    """The Zarr array at a location, or None if there is none that haloconv could read itself. Raises OSError."""
    with contextlib.suppress(JobError):
        store = open_store(location.path, location.storage_options)
        if (node := read_node(store)) and node.is_array:
            return node.array(store)
    return None


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, strict: bool) -> None:
        super().__init__(file)
        self._file = file
        self._strict = strict

    def reducer_override(self, value: Any) -> Any:
        self.check_size(value.nbytes if isinstance(value, np.ndarray) else 0)
        if type(value).__module__ == "distributed.client":
            raise _Refused("it was persisted on a cluster.", "Give it as it was before persist(), or save it to Zarr.")
        if self._strict and isinstance(value, StorePath):
            location = location_in(value.store, value.path)
            return strict_store_path, (value.store, value.path, location and zarr_array_at(location))
        if isinstance(value, LocalStore):
            # A worker in another folder would find no chunk, and read the fill value.
            return functools.partial(LocalStore, read_only=True), (value.root.absolute(),)
        return super().reducer_override(value)

    def check_size(self, coming: int) -> None:
        if self._file.tell() + coming > limits.SENT_BYTES:
            raise _Refused(
                f"it holds over {format_bytes(limits.SENT_BYTES)} in memory, which each worker would be sent.",
                "Filter it with haloconv.apply, or save it and give the path.",
            )


def pack(values: Any, name: str, strict: bool) -> bytes:
    """Pickle an array. With `strict`, a Zarr chunk that the copy finds missing is an error. Raises JobError."""
    file = io.BytesIO()
    packer = _Packer(file, strict)
    try:
        packer.dump(values)
        packer.check_size(0)
    except _Refused as error:
        raise JobError(f"{name} can't be a job's input: {error.cause}", error.remedy) from None
    except Exception as error:
        raise JobError(
            f"{name} can't be sent to workers ({error}).",
            "Give the path of its file, or a Dask array whose tasks open that.",
        ) from error
    return file.getvalue()


class _Watcher(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, paths: Set[str]) -> None:
        super().__init__(file)
        self._paths = paths

    def reducer_override(self, value: Any) -> Any:
        location = location_in(value.store, value.path) if isinstance(value, StorePath) else None
        if location and location.path in self._paths:
            return strict_store_path, (value.store, value.path, None)
        return super().reducer_override(value)


def watching(values: Any, paths: Set[str]) -> Any:
    """A copy of an array in which a missing object of the Zarr arrays at these paths is an error."""
    file = io.BytesIO()
    _Watcher(file, paths).dump(values)
    return pickle.loads(file.getvalue())


class _Namer(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        """xarray gives each open file and each lock a random name, which says nothing about the values."""
        return "random" if isinstance(value, str) and UUID.fullmatch(value) else None


def digest_of(values: Any) -> str:
    """Of all that an array holds in memory, and of how it reads the rest."""
    file = io.BytesIO()
    _Namer(file).dump(values)
    return hashlib.sha256(file.getbuffer()).hexdigest()
