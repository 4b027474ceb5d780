"""HDF5 files, netCDF-4 among them."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from haloconv.array_io.files.array import FileArray, RawArray
from haloconv.array_io.files.hdf5_chunks import Hdf5Array, chunks_of
from haloconv.array_io.files.hdf5_file import load_filters, shared_hdf5
from haloconv.array_io.files.sharing import shared
from haloconv.axes.axis import Axes, Axis, named_axes
from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.base.extras import require
from haloconv.base.regular_files import open_regular
from haloconv.base.version import Correction
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.axis_tags import tagged_axes
from haloconv.inputs.conventions.cf import choose_variable
from haloconv.inputs.conventions.cf_axes import with_coordinates
from haloconv.inputs.conventions.packing import with_packing
from haloconv.inputs.formats import netcdf4
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512
_SPARE_BITS = Correction("0.3.0", "the spare bits of an HDF5 data set's numbers were read as part of them")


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


def _axes(dataset: Any, names: list[str | None], attributes: dict[str, Any]) -> Axes:
    axes = named_axes(names, dataset.ndim) if all(names) else tagged_axes(attributes, named_axes(None, dataset.ndim))
    sizes = np.ravel(attributes.get("element_size_um", ())).tolist()
    if not all(isinstance(size, int | float) and 0 < size < math.inf for size in sizes):
        return axes
    spacings = [Quantity(size, "micrometer") for size in sizes]
    if len(sizes) == len(axes) and (len(sizes) != 3 or not {axis.name for axis in axes} & {"t", "c"}):
        return tuple(axis.with_spacing(spacing) for axis, spacing in zip(axes, spacings))
    if len(sizes) != 3:
        return axes
    # Fiji gives z, y and x, whatever other axes there are.
    if any(axis.name for axis in axes):
        by_name = dict(zip("zyx", spacings))
        return tuple(axis.with_spacing(by_name.get(str(axis.name))) for axis in axes)
    outer = Axis().taken_as("channel")._replace(assumed="element_size_um has sizes for the last three axes alone")
    return (outer,) * (len(axes) - 3) + tuple(Axis(spacing=spacing) for spacing in spacings[-len(axes) :])


def _has_spare_bits(dataset: Any) -> bool:
    """Whether a data set's numbers use only some bits of their bytes, which only HDF5 itself can pick out."""
    stored = dataset.id.get_type()
    return hasattr(stored, "get_precision") and bool(stored.get_precision() != 8 * stored.get_size())


def _is_contiguous(dataset: Any) -> bool:
    is_whole = dataset.chunks is None and dataset.id.get_storage_size() == dataset.nbytes
    return is_whole and dataset.id.get_offset() is not None and not dataset.file.userblock_size


def _array(path: str, member: str, dataset: Any) -> FileArray:
    if dataset.external or dataset.is_virtual:
        raise JobError(f"{path} keeps {member} in other files, which haloconv doesn't follow.", "Run h5repack on it.")
    shape = dataset.shape
    dtype = dataset.dtype
    if _is_contiguous(dataset) and not _has_spare_bits(dataset):
        return RawArray.at(path, member, "HDF5", shape, dtype, dataset.id.get_offset())
    load_filters(dataset)
    kind = f"HDF5, {dataset.compression or 'uncompressed'}"
    return Hdf5Array(path, shape, dtype.newbyteorder("="), chunks_of(dataset, shape), 0, member, kind)


def _datasets(file: Any) -> dict[str, Any]:
    """Each data set by its first name. Only hard links are followed, so none leads to another file.

    HDF5's own traversal has no limit on depth, and overflows the stack. Raises JobError.
    """
    hard_link = require("h5py", "hdf5", "An HDF5 file").h5l.TYPE_HARD
    found = {}
    seen = {file["/"].id}

    def search(group: Any, parents: tuple[str, ...]) -> None:
        if len(parents) > limits.METADATA_NESTING:
            raise JobError(
                f"{file.filename} nests groups more than {limits.METADATA_NESTING} levels deep.",
                "Copy the data set to a file of its own, for example with h5copy.",
            )
        for name in sorted(group.id):
            if group.id.links.get_info(name).type != hard_link or (item := group[name]).id in seen:
                continue
            seen.add(item.id)
            names = (*parents, name.decode(errors="replace"))
            if hasattr(item, "dims"):
                found["/".join(names)] = item
            elif hasattr(item, "keys"):
                search(item, names)

    search(file["/"], ())
    return found


class _Contents(NamedTuple):
    """An open file, and the data sets that a job can choose from."""

    file: Any
    datasets: dict[str, Any]
    candidates: dict[str, str]
    describing: Callable[[], set[str]]
    """Finds the data sets that are the coordinates or the bounds of others."""


def _describing(datasets: dict[str, Any]) -> set[str]:
    return {
        posixpath.join(posixpath.dirname(name), other)
        for name, item in datasets.items()
        for other in cf.referenced((), netcdf4.attributes_of(item, cf.REFERRING))
    }


@contextlib.contextmanager
def _contents(path: str) -> Iterator[_Contents]:
    with shared_hdf5(path) as file:
        datasets = _datasets(file)
        candidates = {
            name: f"{format_shape(item.shape)} {item.dtype}"
            for name, item in datasets.items()
            if item.shape and item.dtype.kind in "biufc" and not item.is_scale
        }
        yield _Contents(file, datasets, candidates, functools.cache(lambda: _describing(datasets)))


def _open_dataset(spec: Input) -> Dataset:
    with shared(("HDF5 contents", spec.path), lambda: _contents(spec.path)) as contents:
        file, datasets, candidates, describing = contents
        asked = spec.variable and spec.variable.strip("/")
        member = asked if asked in candidates else choose_variable(spec.path, candidates, describing(), asked)
        dataset = datasets[member]
        is_netcdf = netcdf4.is_netcdf(file, dataset)
        attributes = netcdf4.attributes_of(dataset) if is_netcdf else _attributes(dataset)
        corrections = (_SPARE_BITS,) if _is_contiguous(dataset) and _has_spare_bits(dataset) else ()
        array = _array(spec.path, member, dataset)
        dimensions = netcdf4.dimensions_of(dataset)
        image = Image(array, _axes(dataset, dimensions, attributes), attributes, corrections=corrections)
        image = with_packing(image, has_default_fill=is_netcdf and "_FillValue" not in dataset.attrs)
        notes: tuple[str, ...] = ()
        if all(dimensions):
            image, notes = netcdf4.described(image, file, datasets, member)
            # Joined files get their axes once, from the joined coordinates.
            image = image if spec.join else with_coordinates(image)
    return Dataset("netCDF" if is_netcdf else "HDF5", (image,), spec.path, notes=notes)


def _recognises(path: str, head: bytes) -> bool:
    """Whether a file is HDF5. A block of its writer's own may come first, as in MATLAB's files."""
    if head.startswith(_SIGNATURE):
        return True
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        offsets = (1 << power for power in range(_SMALLEST_USER_BLOCK.bit_length() - 1, size.bit_length()))
        return any(os.pread(file.fileno(), len(_SIGNATURE), offset) == _SIGNATURE for offset in offsets)


HDF5 = InputFormat("HDF5", _recognises, _open_dataset)
