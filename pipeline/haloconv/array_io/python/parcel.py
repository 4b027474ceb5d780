"""Pickles an array from Python for the workers."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
import re
from typing import Any

import cloudpickle
import numpy as np
from zarr.storage import LocalStore, StorePath

from haloconv.array_io.python.checked_store import ChunkChecks, checked_store_path
from haloconv.base import limits
from haloconv.base.amounts import format_bytes
from haloconv.base.python_arrays import location_in
from haloconv_workers.core.errors import JobError

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class _Refused(JobError):
    """The array holds something that no worker should be sent."""


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._file = file

    def reducer_override(self, value: Any) -> Any:
        self.check_size(value.nbytes if isinstance(value, np.ndarray) else 0)
        if type(value).__module__ == "distributed.client":
            raise _Refused("it was persisted on a cluster.", "Give it as it was before persist(), or save it to Zarr.")
        if isinstance(value, StorePath):
            return checked_store_path, (value.store, value.path, location_in(value.store, value.path))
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


def pack(values: Any, name: str) -> bytes:
    """Pickle an array, for `unpack` to copy. Raises JobError."""
    file = io.BytesIO()
    packer = _Packer(file)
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


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, checks: ChunkChecks) -> None:
        super().__init__(io.BytesIO(pickled))
        self._checks = checks

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, checks=self._checks) if found is checked_store_path else found


def unpack(pickled: bytes, checks: ChunkChecks) -> Any:
    """A copy of a packed array, which makes these checks on each Zarr chunk that it reads."""
    return _Unpacker(pickled, checks).load()


class _Namer(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        """xarray gives each open file and each lock a random name, which says nothing about the values."""
        return "random" if isinstance(value, str) and UUID.fullmatch(value) else None


def digest_of(values: Any) -> str:
    """A digest of all that an array holds in memory, and of how it reads the rest."""
    file = io.BytesIO()
    _Namer(file).dump(values)
    return hashlib.sha256(file.getbuffer()).hexdigest()
