"""Pickles an array from Python for the workers, and finds on the way which files and stores it reads."""

from __future__ import annotations

import functools
import hashlib
import io
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import zarr
from zarr.storage import LocalStore

from haloconv.base import limits
from haloconv.base.python_arrays import Location, zarr_location
from haloconv.base.units import format_bytes

_MARKS_OF_A_STORE = ("zarr.json", ".zarray", ".zgroup", "attributes.json")
_LONGEST_PATH = 4096
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Parcel(NamedTuple):
    content: bytes
    sources: tuple[Location, ...]


class _Refused(ValueError):
    pass


def _holds_data(path: str) -> bool:
    """A file or a store. Any other folder may as well hold the output, and a pickled function names its module."""
    if os.path.isfile(path):
        return not path.endswith(".py")
    return any(os.path.isfile(os.path.join(path, mark)) for mark in _MARKS_OF_A_STORE)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._file = file
        self._zarr_arrays: dict[str, Location] = {}
        self._texts: set[str] = set()

    def persistent_id(self, value: object) -> None:
        """Pickle shows each object to this method, and then saves it as usual."""
        if isinstance(value, str | Path):
            self._texts.add(str(value))
        elif isinstance(value, np.memmap) and value.filename:
            self._texts.add(str(value.filename))

    def reducer_override(self, value: Any) -> Any:
        self.check_size(value.nbytes if isinstance(value, np.ndarray) else 0)
        if type(value).__module__ == "distributed.client":
            raise _Refused("it was persisted on a cluster. Give it as it was before persist(), or save it to Zarr")
        if isinstance(value, zarr.AsyncArray) and (location := zarr_location(value)):
            self._zarr_arrays[location.path] = location
        if type(value).__module__ == "tensorstore" and (place := getattr(value, "kvstore", None)):
            self._texts.add(place.path)
        if isinstance(value, LocalStore):
            # A worker in another folder would find no chunk, and read the fill value.
            return functools.partial(LocalStore, read_only=True), (value.root.absolute(),)
        return super().reducer_override(value)

    def check_size(self, coming: int) -> None:
        if self._file.tell() + coming > limits.SENT_BYTES:
            raise _Refused(
                f"it holds over {format_bytes(limits.SENT_BYTES)} in memory, which each worker would be sent. Filter "
                "it with haloconv.apply, or save it and give the path"
            )

    def sources(self) -> tuple[Location, ...]:
        names = [text for text in self._texts if ("." in text or os.sep in text) and len(text) < _LONGEST_PATH]
        roots = {str(parent) for path in self._zarr_arrays for parent in Path(path).parents if parent.is_dir()}
        paths = {os.path.abspath(name) for name in names if _holds_data(name)} - roots
        found = {path: Location(path, {}) for path in paths} | self._zarr_arrays
        return tuple(found[path] for path in sorted(found))


def pack(values: Any, name: str) -> Parcel:
    """Raises ValueError."""
    file = io.BytesIO()
    packer = _Packer(file)
    try:
        packer.dump(values)
        packer.check_size(0)
    except _Refused as error:
        raise ValueError(f"{name} can't be a job's input: {error}.") from None
    except Exception as error:
        raise ValueError(
            f"{name} can't be sent to workers ({error}). Give the path of its file, or a Dask array whose tasks open "
            "that."
        ) from error
    return Parcel(file.getvalue(), packer.sources())


class _Namer(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        """xarray gives each open file and each lock a random name, which says nothing about the values."""
        return "random" if isinstance(value, str) and UUID.fullmatch(value) else None


def digest_of(values: Any) -> str:
    """Of all that an array holds in memory, and of how it reads the rest."""
    file = io.BytesIO()
    _Namer(file).dump(values)
    return hashlib.sha256(file.getbuffer()).hexdigest()
