"""How netCDF-4 keeps a variable's dimensions and coordinates in an HDF5 file. The arguments are h5py's objects."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import posixpath
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from haloconv.array_io.files.hdf5_file import load_filters, shared_hdf5
from haloconv.base.extras import require
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.cf_axes import plain_attributes
from haloconv.inputs.model.description import Coordinate
from haloconv.inputs.model.image import Image
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

_OWN_ATTRIBUTES = ("_Netcdf4", "_NCProperties", "_nc3_strict", "DIMENSION_", "REFERENCE_LIST")
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_KEPT_BYTES = 64 << 10
"""An axis's own coordinate is needed many times. Up to this size it is read once, and kept."""


def is_netcdf(file: Any, dataset: Any) -> bool:
    items = itertools.chain((file, dataset), (dim[0] for dim in dataset.dims if len(dim)))
    return "_NCProperties" in file.attrs or any(
        key.startswith(_OWN_ATTRIBUTES[:3]) for item in items for key in item.attrs
    )


def _plain_text(h5py: Any, item_id: Any, key: str) -> str | None:
    """An attribute's value if it is one string as netCDF stores it. Most are, and h5py takes four times as long."""
    attribute = h5py.h5a.open(item_id, key.encode())
    stored = attribute.get_type()
    if not isinstance(stored, h5py.h5t.TypeStringID) or stored.is_variable_str():
        return None
    if stored.get_strpad() != h5py.h5t.STR_NULLTERM or attribute.shape != ():
        return None
    attribute.read(text := np.empty((), f"S{stored.get_size()}"), stored)
    return text.tobytes().partition(b"\0")[0].decode(errors="replace")


def attributes_of(item: Any, only: Iterable[str] | None = None) -> dict[str, Any]:
    """The attributes of a data set or a group, without those that netCDF and HDF5 keep for themselves."""
    h5py = require("h5py", "hdf5", "An HDF5 file")
    hidden = ("CLASS", "NAME") if getattr(item, "is_scale", False) else ()
    stored, item_id = item.attrs, item.id
    found = {}
    for key in stored if only is None else filter(stored.__contains__, only):
        if not key.startswith(_OWN_ATTRIBUTES) and key not in hidden:
            with contextlib.suppress(OSError, TypeError):
                found[key] = _plain_text(h5py, item_id, key) or stored[key]
    return plain_attributes(found)


def dimensions_of(dataset: Any) -> list[str | None]:
    if dataset.ndim == 1 and dataset.is_scale:
        return [posixpath.basename(dataset.name)]
    names = [dim.label or (posixpath.basename(dim[0].name) if len(dim) else None) for dim in dataset.dims]
    return [posixpath.basename(dataset.name), *names[1:]] if names and dataset.is_scale else names


def _values_of(dataset: Any) -> Array:
    load_filters(dataset)
    if dataset.dtype.kind == "O" or (dataset.dtype.kind == "S" and dataset.dtype.itemsize > 1):
        return np.asarray(dataset.asstr(errors="replace")[()], str)
    return cf.coordinate_values(np.asarray(dataset[()]))


def _read_coordinate(path: str, member: str) -> Array:
    with shared_hdf5(path) as file:
        return _values_of(file[member])


def _coordinate(path: str, datasets: Mapping[str, Any], variable: str, name: str) -> Coordinate | None:
    """As in CF, a name is looked for in the variable's group and then in those that enclose it."""
    groups = variable.split("/")[:-1]
    candidates = (
        posixpath.normpath(posixpath.join("/", *groups[:depth], name)) for depth in range(len(groups), -1, -1)
    )
    dataset = next((datasets[candidate[1:]] for candidate in candidates if candidate[1:] in datasets), None)
    if dataset is None or dataset.shape is None or dataset.external or dataset.is_virtual:
        return None
    if dataset.dtype.kind not in "biufSO" or np.bytes_(dataset.attrs.get("NAME", b"")).startswith(_BARE_DIMENSION):
        return None
    # The last dimension of single characters counts them.
    kept = slice(-1 if dataset.dtype == "S1" else None)
    dimensions = dimensions_of(dataset)[kept]
    if None in dimensions:
        return None
    attributes = {key: value for key, value in attributes_of(dataset).items() if key != "_Encoding"}
    read = functools.partial(_read_coordinate, path, dataset.name)
    if dimensions == [name] and dataset.nbytes <= _KEPT_BYTES:
        read = _values_of(dataset).copy
    return Coordinate(posixpath.basename(name), tuple(map(str, dimensions)), dataset.shape[kept], attributes, read)


def _read_start(read: Callable[[], Array], shape: Shape) -> Array:
    return read()[Region.whole(shape).slices()]


def _up_to(coordinate: Coordinate, records: Mapping[str, int]) -> Coordinate:
    """Cut a coordinate to a variable's records. Other variables of the file may have been written further."""
    shape = tuple(min(n, records.get(name, n)) for name, n in zip(coordinate.dimensions, coordinate.shape))
    if shape == coordinate.shape:
        return coordinate
    return coordinate._replace(shape=shape, read=functools.partial(_read_start, coordinate.read, shape))


def described(image: Image, file: Any, datasets: Mapping[str, Any], member: str) -> tuple[Image, tuple[str, ...]]:
    """The image with its coordinates, and notes. `datasets` has all that the file holds, by path."""
    dimensions = tuple(str(axis.name) for axis in image.axes)
    name = posixpath.basename(member)
    find = functools.partial(_coordinate, image.array.name, datasets, member)
    unlimited = tuple(axis for axis, most in enumerate(datasets[member].maxshape) if most is None)
    records = {dimensions[axis]: image.array.shape[axis] for axis in unlimited}
    found = [_up_to(own, records) for own in cf.coordinates_of(name, dimensions, image.attributes, find)]
    file_attributes = attributes_of(file["/"]) | (attributes_of(datasets[member].parent) if "/" in member else {})
    description, notes = cf.describe_variable(name, dimensions, image.array.shape, found, file_attributes, unlimited)
    attributes = image.attributes | cf.nan_marker(datasets[member].attrs.get("_FillValue"))
    return dataclasses.replace(image, attributes=attributes, description=description), notes
