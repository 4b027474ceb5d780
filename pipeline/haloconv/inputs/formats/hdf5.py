"""HDF5 files, netCDF-4 among them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.file_array import FileArray, RawArray, unchunked_shape
from haloconv.base.axes import Axes, named_axes
from haloconv.base.extras import require
from haloconv.base.units import Quantity, format_shape
from haloconv.inputs import cf
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.image import Dataset, Image, choose
from haloconv.settings.input import Input
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region


def _open(path: str) -> Any:
    return require("h5py", "hdf5", "An HDF5 file").File(path, "r", locking=False, rdcc_nbytes=0)


@dataclass(frozen=True)
class Hdf5Array(FileArray):
    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        dataset = files.enter_context(_open(self.name))[self.member]
        return lambda region: dataset[region.slices()]


def _attributes(dataset: Any) -> dict[str, Any]:
    """The attributes that JSON can hold."""
    found = {}
    for key in dataset.attrs:
        with contextlib.suppress(OSError, TypeError, UnicodeError):
            value = np.asarray(dataset.attrs[key])
            value = value.astype(str) if value.dtype.kind == "S" else value
            finite = value.dtype.kind != "f" or np.isfinite(value).all()
            if value.dtype.kind in "biufU" and finite and not key.startswith(("_Netcdf4", "DIMENSION_")):
                found[key] = value.tolist()
    return found


def _axes(dataset: Any, attributes: dict[str, Any]) -> Axes:
    names = [dim.label or (dim[0].name.rpartition("/")[2] if len(dim) else None) for dim in dataset.dims]
    axes = named_axes(names if all(names) else None, dataset.ndim)
    sizes = np.ravel(attributes.get("element_size_um", ())).tolist()
    if len(sizes) == len(axes) and all(isinstance(size, int | float) and 0 < size < math.inf for size in sizes):
        return tuple(axis._replace(spacing=Quantity(size, "micrometer")) for axis, size in zip(axes, sizes))
    return axes


def _open_dataset(spec: Input) -> Dataset:
    candidates = {}

    def note(name: str, item: Any) -> None:
        if getattr(item, "shape", None) and item.dtype.kind in "biufc" and not item.is_scale:
            candidates[name] = f"{format_shape(item.shape)} {item.dtype}"

    with _open(spec.path) as file:
        # This follows no link to another file.
        file.visititems(note)
        member = choose(spec.path, "variable", candidates, spec.variable and spec.variable.strip("/"))
        dataset = file[member]
        if dataset.external or dataset.is_virtual:
            raise ValueError(
                f"{spec.path} keeps {member} in other files, which haloconv doesn't follow. Run h5repack on it."
            )
        shape = dataset.shape
        dtype = dataset.dtype
        offset = dataset.id.get_offset()
        array: FileArray
        if (
            offset is not None
            and dataset.chunks is None
            and dataset.id.get_storage_size() == dataset.nbytes
            and not file.userblock_size
        ):
            array = RawArray.at(spec.path, member, "HDF5", shape, dtype, offset)
        else:
            chunks = dataset.chunks or unchunked_shape(shape, dtype.itemsize)
            kind = f"HDF5, {dataset.compression or 'uncompressed'}"
            array = Hdf5Array(spec.path, shape, dtype.newbyteorder("="), chunks, 0, member, kind)
        attributes = _attributes(dataset)
        image = Image(array, _axes(dataset, attributes), attributes, unpack=cf.packing(attributes, array.dtype))
    return Dataset("HDF5", (image,), spec.path, chosen_by=("variable",))


def _recognises(path: str, head: bytes) -> bool:
    # MATLAB puts 512 bytes of its own first.
    return b"\x89HDF\r\n\x1a\n" in (head[:8], head[512:])


HDF5 = InputFormat("HDF5", _recognises, _open_dataset)
