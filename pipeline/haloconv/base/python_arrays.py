"""Arrays that a job is given from Python in place of a path."""

from __future__ import annotations

import mmap
import os
from typing import Any, NamedTuple

import numpy as np

_URL_SCHEMES = {"s3", "gs", "gcs", "http", "https"}


class Location(NamedTuple):
    """A path or a URL, with the options that its store is opened with."""

    path: str
    storage_options: dict[str, Any]


def library_of(value: object) -> str:
    """The package that a value's type, or the type that it derives from, belongs to. Nothing is imported."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    return next((name for name in packages if name in ("zarr", "xarray", "dask")), packages[0])


def is_array(value: object) -> bool:
    """Tell whether a value is an array that can be sliced, an xarray Dataset or a Zarr group."""
    is_sliced = all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__"))
    return is_sliced or library_of(value) == "xarray" or (library_of(value) == "zarr" and hasattr(value, "store_path"))


def mapped_file(values: object) -> str | None:
    """The file that a NumPy array maps into memory, also if the array is only a view of that map."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and values.filename:
            return str(values.filename)
        if isinstance(values.base, mmap.mmap):
            return _file_mapped_at(values.ctypes.data)
        values = values.base
    return None


def _file_mapped_at(address: int) -> str | None:
    """The file that the system has mapped at an address. astropy maps files with `mmap`, which keeps no path."""
    import psutil

    for region in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(edge, 16) for edge in region.addr.split("-"))
        if start <= address < stop:
            return region.path if os.path.isfile(region.path) else None
    return None


def zarr_location(node: Any) -> Location | None:
    """The location of a Zarr array or group, or None if it has no path or URL."""
    return location_in(node.store_path.store, node.store_path.path)


def location_in(store: Any, key: str) -> Location | None:
    """The location of a key in one of zarr-python's stores, or None if the store has no path or URL."""
    from zarr.storage import FsspecStore, LocalStore, ZipStore

    if isinstance(store, LocalStore):
        return Location(os.path.abspath(store.root / key), {})
    if isinstance(store, ZipStore) and store.path is not None:
        return Location(os.path.abspath(store.path / key), {})
    if not isinstance(store, FsspecStore):
        return None
    path = f"{store.path}/{key}".rstrip("/")
    schemes = {store.fs.protocol} if isinstance(store.fs.protocol, str) else set(store.fs.protocol)
    if "file" in schemes:
        return Location(os.path.abspath(path), {})
    options = {name: value for name, value in store.fs.storage_options.items() if name != "asynchronous"}
    return Location(store.fs.unstrip_protocol(path), options) if schemes & _URL_SCHEMES else None


class GivenArray:
    """A wrapper that keeps an array from being copied, compared or printed with the rest of a job."""

    def __init__(self, values: Any) -> None:
        self.library = library_of(values)
        # A shallow copy stays lazy when the caller later loads the original.
        self.values = values.copy(deep=False) if self.library == "xarray" else values

    def __repr__(self) -> str:
        return f"<{self.library} {type(self.values).__name__}>"
