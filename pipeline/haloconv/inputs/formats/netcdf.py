"""netCDF files of the classic formats. netCDF-4 files are read as HDF5."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haloconv.array_io.files.array import FileArray, unchunked_shape
from haloconv.array_io.files.sharing import shared
from haloconv.axes.axis import named_axes
from haloconv.base.amounts import format_shape
from haloconv.base.extras import require
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.cf import choose_variable
from haloconv.inputs.conventions.cf_axes import plain_attributes, with_coordinates
from haloconv.inputs.conventions.packing import with_packing
from haloconv.inputs.formats.netcdf_header import check_header
from haloconv.inputs.formats.protocol import InputFormat
from haloconv.inputs.model.description import Coordinate
from haloconv.inputs.model.image import Dataset, Image
from haloconv.settings.input import Input
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

NETCDF_LOCK = threading.RLock()
"""The netCDF library is not safe on several threads, even with different files."""


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    with NETCDF_LOCK:
        file = require("netCDF4", "netcdf", "A netCDF-3 file").Dataset(os.path.abspath(path))
        file.set_auto_maskandscale(False)
        file.set_auto_chartostring(False)
    try:
        yield file
    finally:
        with NETCDF_LOCK:
            file.close()


@dataclass(frozen=True)
class NetcdfArray(FileArray):
    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        variable = files.enter_context(_open(self.name)).variables[self.member]

        def read(region: Region) -> Array:
            with NETCDF_LOCK:
                return variable[region.slices()]

        return read


def _read_coordinate(path: str, name: str) -> Array:
    with NETCDF_LOCK, shared(("netCDF", path), lambda: _open(path)) as file:
        values = np.asarray(file.variables[name][...])
    return cf.coordinate_values(values)


def _coordinate(path: str, file: Any, name: str) -> Coordinate | None:
    if (variable := file.variables.get(name)) is None:
        return None
    # The last dimension of text counts its characters.
    kept = slice(-1 if variable.dtype.kind == "S" else None)
    attributes = plain_attributes(variable.__dict__)
    attributes.pop("_Encoding", None)
    read = functools.partial(_read_coordinate, path, name)
    return Coordinate(name, variable.dimensions[kept], variable.shape[kept], attributes, read)


class _Variables(NamedTuple):
    """An open file, and the variables that a job can choose from."""

    file: Any
    candidates: dict[str, str]
    describing: set[str]
    """The variables that are the coordinates or the bounds of others."""


@contextlib.contextmanager
def _variables(path: str) -> Iterator[_Variables]:
    check_header(path)
    with _open(path) as file:
        numeric = {name: v for name, v in file.variables.items() if v.shape and v.dtype.kind in "iuf"}
        describing = {name for v in file.variables.values() for name in cf.referenced(v.dimensions, v.__dict__)}
        yield _Variables(file, {name: f"{format_shape(v.shape)} {v.dtype}" for name, v in numeric.items()}, describing)


def _open_dataset(spec: Input) -> Dataset:
    with NETCDF_LOCK, shared(("netCDF variables", spec.path), lambda: _variables(spec.path)) as variables:
        file, candidates, describing = variables
        name = choose_variable(spec.path, candidates, describing, spec.variable)
        variable = file.variables[name]
        dtype = variable.dtype.newbyteorder("=")
        chunks = unchunked_shape(variable.shape, dtype.itemsize)
        array = NetcdfArray(spec.path, variable.shape, dtype, chunks, 0, name, "netCDF-3, uncompressed")
        attributes = plain_attributes(variable.__dict__) | cf.nan_marker(variable.__dict__.get("_FillValue"))
        has_fill = "_FillValue" in variable.__dict__
        found = cf.coordinates_of(
            name, variable.dimensions, attributes, functools.partial(_coordinate, spec.path, file)
        )
        unlimited = tuple(axis for axis, dimension in enumerate(variable.get_dims()) if dimension.isunlimited())
        description, notes = cf.describe_variable(
            name, variable.dimensions, variable.shape, found, plain_attributes(file.__dict__), unlimited
        )
        image = Image(array, named_axes(variable.dimensions, variable.ndim), attributes, description=description)
    image = with_packing(image, has_default_fill=not has_fill)
    # Joined files get their axes once, from the joined coordinates.
    return Dataset("netCDF", (image if spec.join else with_coordinates(image),), spec.path, notes=notes)


def _recognises(path: str, head: bytes) -> bool:
    return head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05"))


NETCDF3 = InputFormat("netCDF", _recognises, _open_dataset)
