"""A netCDF-4 file. Each image is a variable."""

from __future__ import annotations

import contextlib
import json
import math
import re
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from haloconv.array_io.in_place.raw_layout import RawLayout
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.base.extras import require
from haloconv.inputs.conventions import cf
from haloconv.inputs.conventions.packing import DEFAULT_FILLS
from haloconv.inputs.formats.netcdf import NETCDF_LOCK
from haloconv.inputs.model.description import Selected
from haloconv.outputs.formats.cf_variables import (
    CONVENTIONS,
    cf_variable,
    check_one_grid,
    held_in_cf,
    shared_coordinates,
    variable_attributes,
    variable_of,
)
from haloconv.outputs.formats.file_format import FileContent, FileFormat
from haloconv.outputs.formats.netcdf_chunks import (
    add_deflated,
    add_uncompressed,
    hdf5_library,
    planned_layouts,
    uncompressed_chunks,
)
from haloconv.outputs.image import ImageRequest, Level, OutputImage
from haloconv.outputs.provenance import PROVENANCE, extended_history, provenance_text
from haloconv.outputs.tiling import file_chunks
from haloconv.settings.output import Output
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.steps.unpack import storable

_CLASSIC_MAGIC = b"CDF"
"""The first bytes of the formats before netCDF-4, which haloconv reads and doesn't write."""
_RESERVED = re.compile(r"_(?!FillValue$|Unsigned$).*|CLASS|NAME|DIMENSION_LIST|REFERENCE_LIST|")
"""Names of attributes that netCDF and HDF5 keep for themselves."""
_TYPED_AS_VARIABLE = (
    "missing_value",
    "valid_range",
    "valid_min",
    "valid_max",
    "actual_range",
    "flag_values",
    "flag_masks",
)
"""The attributes that CF wants in the dtype of their variable."""
_NOT_IN_NAMES = re.compile(r"^\W|[/\x00-\x1f\x7f]|\s$")


def _is_number(value: Any) -> bool:
    return isinstance(value, float | np.number) or (type(value) is int and abs(value) <= np.iinfo(np.int64).max)


def _attribute(value: Any) -> Any:
    """An attribute's value for netCDF, which holds numbers, text, and lists of either. All else becomes JSON."""
    items = value if isinstance(value, list | tuple) else [value]
    if items and (all(map(_is_number, items)) or all(isinstance(item, str) for item in items)):
        return value
    return json.dumps(value, default=str)


def _attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in attributes.items() if not _RESERVED.fullmatch(key)}
    return {_NOT_IN_NAMES.sub("-", key).lstrip("-"): _attribute(value) for key, value in kept.items()}


def _typed(attributes: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """A variable's attributes for netCDF. An attribute such as `valid_range` gets the variable's dtype, if it fits."""
    typed = _attributes(attributes)
    for key in typed.keys() & _TYPED_AS_VARIABLE if dtype.kind in "iuf" else ():
        values = np.ravel(typed[key]).tolist()
        if all(isinstance(value, int | float) and storable(value, dtype) is not None for value in values):
            typed[key] = np.array(values, dtype)
    return typed


def _unlimited(images: Sequence[OutputImage]) -> set[str]:
    """The names of the dimensions that were unlimited in the input. A bank's new axis stands before the input's."""
    return {
        variable_of(output).dimensions[axis - len(output.image.axes)]
        for output in images
        for axis in output.selected.description.extras.get(cf.UNLIMITED, ())
    }


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Raise JobError if the netCDF library refuses `what`, which it does with errors of many kinds."""
    try:
        yield
    except Exception as error:
        remedy = "Correct it in the input, or end the path in .zarr."
        raise JobError(f"netCDF can't hold {what} ({error}).", remedy) from None


def _try_attributes(holder: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in _attributes(attributes).items():
        if name != "_FillValue":
            with _refusing(f"the attribute {name!a}"):
                holder.setncatts({name: value})


def _add_coordinates(path: str, content: FileContent) -> None:
    """Add the coordinates and the global attributes to a file. xarray knows how netCDF keeps dates and text."""
    xarray = require("xarray", "netcdf", "Writing netCDF")
    variables = {}
    for coordinate in shared_coordinates(content.images):
        values = coordinate.read()
        attributes = _typed(coordinate.attributes, values.dtype)
        encoding = {"_FillValue": attributes.pop("_FillValue", None)}
        values = values.astype(object) if values.dtype.kind == "T" else values
        variables[coordinate.name] = xarray.Variable(coordinate.dimensions, values, attributes, encoding)
    attributes = CONVENTIONS | content.images[0].selected.description.file_attributes
    attributes["history"] = extended_history(attributes.get("history"), content.provenance)
    attributes[PROVENANCE] = provenance_text(content.provenance)
    with NETCDF_LOCK, warnings.catch_warnings(action="ignore"):
        dataset = xarray.Dataset(variables, attrs=_attributes(attributes))
        dataset.to_netcdf(path, "a", engine="netcdf4", unlimited_dims=_unlimited(content.images) & set(dataset.dims))


class Netcdf(FileFormat):
    title = "netCDF"
    suffixes = (".nc", ".nc4")
    library = ("netCDF4", "netcdf")
    dtypes = ("float32", "float64", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
    compressors = MappingProxyType({"gzip": "zlib"})
    implied_nodata = DEFAULT_FILLS
    holds_several = True
    readers_mask_holes = True
    keeps_results_apart = True
    needs_utf8_path = True

    def recognises(self, head: bytes) -> bool:
        return head.startswith((_CLASSIC_MAGIC, b"\x89HDF"))

    def held(self, request: ImageRequest) -> Selected:
        return held_in_cf(request)

    def arrange_in_file(self, request: ImageRequest) -> OutputImage:
        hdf5_library()
        request.refuse_attributes(_RESERVED.fullmatch, self.title)
        variable = cf_variable(request)
        for name in (variable.name, *variable.dimensions):
            if _NOT_IN_NAMES.search(name):
                raise JobError(f'netCDF has no names such as "{name}".', "Rename it, or end the path in .zarr.")
        return request.for_export(range(len(variable.dimensions)), {"variable": variable})

    def check_together(self, images: Sequence[OutputImage]) -> None:
        check_one_grid(images)
        self._try_header(images)

    def _try_header(self, images: Sequence[OutputImage]) -> None:
        """Give the library every name and attribute in memory, so that it refuses one before any work is done."""
        variables = {own.name: dict(own.attributes) for own in shared_coordinates(images)}
        variables |= {variable_of(output).name: own for output, own in zip(images, variable_attributes(images))}
        dimensions = {name for output in images for name in variable_of(output).dimensions}
        with NETCDF_LOCK, self.module().Dataset(f"{uuid.uuid4().hex}.nc", "w", diskless=True) as file:
            for name in dimensions:
                with _refusing(f"the name {name!a}"):
                    file.createDimension(name, 1)
            _try_attributes(file, images[0].selected.description.file_attributes)
            for name, attributes in variables.items():
                with _refusing(f"the name {name!a}"):
                    variable = file.createVariable(name, "f8", (name,) if name in dimensions else ())
                _try_attributes(variable, attributes)

    def compression(self, spec: Output) -> str | None:
        """netCDF takes the level 0 for no compression."""
        return super().compression(spec) if spec.compressor and spec.compressor.level else None

    def raw_layouts(self, spec: Output, images: Sequence[OutputImage]) -> list[RawLayout]:
        return [] if self.compression(spec) else planned_layouts(images)

    def tile_encoding(self, spec: Output, level: Level) -> TileEncoding | None:
        if not spec.compressor or not self.compression(spec):
            return None
        return TileEncoding(file_chunks(level.layout.shape), "gzip", spec.compressor.level, "shuffle")

    def _define(self, file: Any, output: OutputImage, content: FileContent) -> None:
        """Add a variable that has no values yet, and its dimensions."""
        variable = variable_of(output)
        layout = output.layout
        for name, length in zip(variable.dimensions, layout.shape):
            if name not in file.dimensions:
                file.createDimension(name, None if name in _unlimited(content.images) else length)
        options: dict[str, Any] = {"chunksizes": uncompressed_chunks(layout.shape)}
        if encoding := self.tile_encoding(content.spec, output.levels[0]):
            options = {"chunksizes": encoding.tile, "compression": "zlib", "complevel": encoding.level, "shuffle": True}
        # False tells the library to declare no fill value.
        integer_fill = False if output.hole is None else output.hole
        fill = math.nan if layout.dtype.kind == "f" else integer_fill
        dtype = layout.dtype.newbyteorder("<")
        file.createVariable(variable.name, dtype, variable.dimensions, fill_value=fill, endian="little", **options)

    def write(self, path: str, content: FileContent) -> None:
        is_compressed = self.compression(content.spec)
        with NETCDF_LOCK, self.module().Dataset(path, "w") as file:
            if not is_compressed:
                file.set_fill_off()
            for output in content.images:
                self._define(file, output, content)
        (add_deflated if is_compressed else add_uncompressed)(path, content)
        _add_coordinates(path, content)
        with NETCDF_LOCK, self.module().Dataset(path, "a") as file:
            for output, attributes in zip(content.images, variable_attributes(content.images)):
                typed = _typed(attributes, output.layout.dtype)
                typed.pop("_FillValue", None)
                file[variable_of(output).name].setncatts(typed)

    def check_whole(self, stored: StoredFile) -> None:
        """HDF5 records where a file ends, and refuses to open one that is shorter."""
        with stored.open() as file:
            if file.read(len(_CLASSIC_MAGIC)) != _CLASSIC_MAGIC:
                hdf5_library().File(file).close()

    def read_provenance(self, stored: StoredFile) -> str | None:
        with stored.open() as opened, hdf5_library().File(opened) as file:
            text: bytes | str | None = file.attrs.get(PROVENANCE)
        return text.decode() if isinstance(text, bytes) else text

    def input_keys(self, images: Sequence[OutputImage], image: int, level: int) -> dict[str, Any]:
        return {"variable": variable_of(images[image]).name}
