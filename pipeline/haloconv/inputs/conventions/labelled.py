"""What an xarray DataArray says of itself, read as a netCDF file's attributes and coordinates are."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from haloconv.array_io.array import StoredArray
from haloconv.axes.axis import Axes, Axis, sure_where_single
from haloconv.base.extras import require
from haloconv.inputs.conventions import packing
from haloconv.inputs.conventions.cf_axes import mapped_axes, plain_attributes, with_coordinates, with_scale_checked
from haloconv.inputs.model.description import Coordinate, Description
from haloconv.inputs.model.image import Image
from haloconv_workers.steps.unpack import Unpack

_RANGE = ("valid_range", "valid_min", "valid_max")
DOUBTFUL_RANGE = (
    "The DataArray has a valid range, but is no longer as a file gave it, so the range is not applied. If it still "
    "holds, mask the values outside it with where()."
)


def _coordinate(name: object, variable: Any, attributes: dict[str, Any]) -> Coordinate:
    dimensions = tuple(map(str, variable.dims))
    return Coordinate(str(name), dimensions, variable.shape, attributes, functools.partial(np.asarray, variable))


def _encoded(name: object, variable: Any) -> Coordinate:
    """With dates as numbers."""
    if variable.dtype.kind in "MmO":
        variable = require("xarray", "xarray", "A DataArray").conventions.encode_cf_variable(
            variable.to_base_variable()
        )
    return _coordinate(name, variable, plain_attributes(variable.attrs))


def _declared_axes(x: Any) -> Axes:
    return tuple(
        Axis.named(dim).along(x[dim].values, x[dim].attrs) if dim in x.coords else Axis.named(dim) for dim in x.dims
    )


def _grid_mapping(x: Any) -> dict[str, Any]:
    return {"grid_mapping": x.encoding["grid_mapping"]} if "grid_mapping" in x.encoding else {}


def mapped(x: Any) -> tuple[Axes, Description]:
    """The axes of a DataArray, and its coordinates with the map that they mean. Raises JobError."""
    coordinates = tuple(_coordinate(name, variable, variable.attrs) for name, variable in x.coords.variables.items())
    description = Description(None, tuple(map(str, x.dims)), coordinates)
    axes, georeference = mapped_axes(_declared_axes(x), x.shape, description, _grid_mapping(x) | x.attrs)
    return sure_where_single(axes, x.shape), dataclasses.replace(description, georeference=georeference)


def axes_of(x: Any) -> Axes:
    """The axes for filtering all of a DataArray. Raises JobError."""
    axes, description = mapped(x)
    return (
        with_scale_checked(axes, description, _grid_mapping(x) | x.attrs, list(map(range, x.shape))) if x.size else axes
    )


def has_doubtful_range(x: Any) -> bool:
    """Whether it has a valid range, but is not as a file gave it. Arithmetic keeps attributes that it makes untrue."""
    is_as_stored = "dtype" in x.encoding or packing.is_packed(x.attrs)
    return not is_as_stored and any(key in x.attrs for key in _RANGE)


def value_attributes(x: Any) -> dict[str, Any]:
    """Its attributes, with a valid range in the terms of the values that it holds. xarray unpacks only the values."""
    attributes = plain_attributes(x.attrs)
    others = {key: value for key, value in attributes.items() if key not in _RANGE}
    if has_doubtful_range(x):
        return others
    stored = attributes | plain_attributes(x.encoding)
    if len(others) == len(attributes) or not {"scale_factor", "add_offset", "_Unsigned"} & x.encoding.keys():
        return attributes
    dtype = packing.meant_dtype(stored, np.dtype(x.encoding.get("dtype", x.dtype)))
    unpack = packing.packing(stored, dtype)
    if (ends := packing.valid_range(stored, dtype, unpack)) is None:
        return others
    # Half a step more on each side allows for the rounding of the unpacked values.
    margin = 0.5 if dtype.kind in "iu" else 0
    widened = sorted(end * unpack.scale + unpack.offset for end in (ends[0] - margin, ends[1] + margin))
    return others | {key: end for key, end in zip(_RANGE[1:], widened) if np.isfinite(end)}


def _has_default_fill(x: Any) -> bool:
    """Whether it has the stored values of a netCDF variable without `_FillValue`. xarray leaves the default as data."""
    is_from_netcdf = "source" in x.encoding and x.dtype == x.encoding.get("dtype")
    is_declared = any(key in x.encoding for key in ("_FillValue", "scale_factor", "add_offset", "_Unsigned"))
    return is_from_netcdf and not is_declared and "_FillValue" not in x.attrs and "_Unsigned" not in x.attrs


def unpack_of(x: Any) -> tuple[np.dtype[Any], Unpack]:
    """The dtype that its values are meant to have, and what turns them into those to filter. Raises JobError."""
    attributes = value_attributes(x) if any(key in x.attrs for key in packing.PACKING) else {}
    if _has_default_fill(x) and x.dtype.name in packing.DEFAULT_FILLS:
        attributes["_FillValue"] = packing.DEFAULT_FILLS[x.dtype.name]
    return packing.declared_packing(attributes, x.dtype)


def image_of(x: Any, array: StoredArray) -> Image:
    """`array` has the values of the DataArray `x`. Raises JobError."""
    coordinates = []
    for name, variable in x.coords.variables.items():
        # A MultiIndex can't be stored, though its levels can.
        with contextlib.suppress(NotImplementedError):
            coordinates.append(_encoded(name, variable))
    description = Description(None if x.name is None else str(x.name), tuple(map(str, x.dims)), tuple(coordinates))
    image = Image(array, mapped(x)[0], _grid_mapping(x) | value_attributes(x), description=description)
    image = packing.with_packing(image, has_default_fill=_has_default_fill(x))
    if has_doubtful_range(x):
        image = dataclasses.replace(image, hole_notes=(DOUBTFUL_RANGE,))
    return with_coordinates(image)
