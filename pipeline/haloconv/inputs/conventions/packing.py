"""What the CF and netCDF attributes say of stored values: their sign, their scale and their holes.

Raises JobError.
"""

from __future__ import annotations

import base64
import dataclasses
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from haloconv.array_io.array import StoredArray
from haloconv.array_io.readers import read_region
from haloconv.inputs.model.image import Image
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, slab_shape
from haloconv_workers.steps.unpack import Unpack, storable

PACKING = (
    "_FillValue",
    "missing_value",
    "scale_factor",
    "add_offset",
    "valid_range",
    "valid_min",
    "valid_max",
    "actual_range",
    "_Unsigned",
)
"""Attributes that describe the stored values, and so don't hold for a result."""

DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}
"""What netCDF leaves where nothing was written. Its guide says not to take that of bytes as a hole."""
_LOOKED_AT_BYTES = 8 << 20
KEEP_ALL = "input.nodata: none keeps every value."


def _number(item: Any) -> float:
    # xarray stores a float's _FillValue in format 3 as base64.
    if isinstance(item, str) and len(item) == 12 and item.endswith("="):
        return float(struct.unpack("<d", base64.b64decode(item))[0])
    return item if isinstance(item, int) else float(item)


def numbers(attributes: Mapping[str, Any], key: str) -> list[float]:
    value = attributes.get(key)
    try:
        return [] if value is None else [_number(item) for item in np.ravel(value).tolist()]
    except (TypeError, ValueError, struct.error):
        raise JobError(f"its attribute {key} is {value!r}, not a number.", "Correct it.") from None


def is_packed(attributes: Mapping[str, Any]) -> bool:
    """Whether the values are still as stored. xarray takes these attributes away when it applies them."""
    return any(key in attributes for key in ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"))


def meant_dtype(attributes: Mapping[str, Any], stored: DType) -> DType:
    """netCDF-3 has only signed integers, and OPeNDAP only unsigned bytes, so `_Unsigned` says what is meant."""
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{stored.itemsize}") if kind and stored.kind in "iu" else stored


def _as_meant(values: list[float], attributes: Mapping[str, Any], dtype: DType) -> list[float]:
    """Attributes have the stored sign too."""
    if "_Unsigned" not in attributes or dtype.kind not in "iu":
        return values
    other = np.dtype(f"{'i' if dtype.kind == 'u' else 'u'}{dtype.itemsize}")
    return [value if storable(value, other) is None else np.array(value, other).view(dtype).item() for value in values]


def packing(attributes: Mapping[str, Any], dtype: DType, *more_nodata: float) -> Unpack:
    """Without the valid range. `dtype` is the one that is meant."""
    values = [*numbers(attributes, "_FillValue"), *numbers(attributes, "missing_value"), *more_nodata]
    held = (storable(value, dtype) for value in _as_meant(values, attributes, dtype))
    nodata = [value for value in held if value is not None and value == value]
    scale = (*numbers(attributes, "scale_factor"), 1.0)[0]
    offset = (*numbers(attributes, "add_offset"), 0.0)[0]
    return Unpack(tuple(dict.fromkeys(nodata)), scale, offset)


def valid_range(attributes: Mapping[str, Any], dtype: DType, unpack: Unpack) -> tuple[float, float] | None:
    """In stored values, which may be beyond `dtype`. None if there is none, or none that can be used."""
    try:
        ends = numbers(attributes, "valid_range")
        if len(ends) != 2:
            ends = [(*numbers(attributes, "valid_min"), -math.inf)[0], (*numbers(attributes, "valid_max"), math.inf)[0]]
    except ValueError:
        return None
    if dtype.kind not in "iuf" or not any(map(math.isfinite, ends)):
        return None
    # CF wants the range in stored values. One that has the type of the unpacked values is in those.
    is_scaled = dtype.kind in "iu" and unpack.scale and (unpack.scale, unpack.offset) != (1, 0)
    if is_scaled and all(isinstance(end, float) for end in ends):
        low, high = sorted(float(np.rint((end - unpack.offset) / unpack.scale)) for end in ends)
    else:
        low, high = _as_meant(ends, attributes, dtype)
    return (low, high) if low < high else None


def with_valid_range(unpack: Unpack, ends: tuple[float, float] | None, dtype: DType) -> Unpack:
    """It is unchanged if the range rules out nothing new. Otherwise it has a `nodata` value, for outputs to use."""
    if ends is None:
        return unpack
    if dtype.kind == "f":
        least, most = -math.inf, math.inf
        with np.errstate(over="ignore"):
            low, high = np.array(ends).astype(dtype).tolist()
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        low = math.ceil(min(max(ends[0], least), most))
        high = math.floor(max(min(ends[1], most), least))
        if (low - least) + (most - high) == sum(not low <= value <= high for value in unpack.nodata):
            return unpack
    return dataclasses.replace(unpack, nodata=unpack.nodata or (least if least < low else most,), valid=(low, high))


def declared_packing(attributes: Mapping[str, Any], stored: DType) -> tuple[DType, Unpack]:
    """The dtype that is meant, and all that the attributes say of its values."""
    dtype = meant_dtype(attributes, stored)
    if dtype.kind not in "iufc":
        return dtype, Unpack()
    unpack = packing(attributes, dtype)
    return dtype, with_valid_range(unpack, valid_range(attributes, dtype, unpack), dtype)


def unpacked(stored: Array, unpack: Unpack) -> Array:
    """In double precision, on the host."""
    values = np.empty(stored.shape, np.result_type(stored, np.float64))
    unpack.rescale(stored, values)
    values[unpack.holes(stored)] = np.nan
    return values


def decoded(stored: Array, attributes: Mapping[str, Any]) -> Array:
    """A coordinate's numbers, as xarray would give them."""
    if stored.dtype.kind not in "iuf":
        return stored
    stored = stored.astype(meant_dtype(attributes, stored.dtype), copy=False)
    unpack = packing(attributes, stored.dtype)
    return stored if unpack == Unpack() else unpacked(stored, unpack)


def _middle(array: StoredArray) -> Array:
    """All of a small array, or the middle of a large one."""
    most = _LOOKED_AT_BYTES // array.dtype.itemsize
    is_small = math.prod(array.shape) <= most
    shape = array.shape if is_small else slab_shape(tuple(map(min, array.chunks, array.shape)), most)
    corner = [0 if is_small else length // 2 // n * n for length, n in zip(array.shape, array.chunks)]
    return read_region(array, Region.whole(shape).moved(corner).intersection(Region.whole(array.shape)))


def with_packing(image: Image, *more_nodata: float, has_default_fill: bool = False) -> Image:
    """The image with the values that its attributes mean. `has_default_fill` is for netCDF without `_FillValue`.

    A valid range and netCDF's default fill count only if they may match a value. A small array is read to see that.
    """
    attributes = image.attributes
    dtype = meant_dtype(attributes, image.array.dtype)
    array = image.array if dtype == image.array.dtype else image.array.viewed_as(dtype)
    unpack = packing(attributes, dtype, *more_nodata)
    image = dataclasses.replace(image, array=array, unpack=unpack)
    ranged = with_valid_range(unpack, valid_range(attributes, dtype, unpack), dtype)
    has_default = has_default_fill and dtype.name in DEFAULT_FILLS and "_Unsigned" not in attributes
    if (ranged == unpack and not has_default) or not array.shape or 0 in array.shape:
        return image

    seen = _middle(array)
    may_have_more = seen.shape != array.shape
    seen = seen[~unpack.holes(seen) & (seen == seen)]
    notes = []
    if has_default and (may_have_more or (seen == DEFAULT_FILLS[dtype.name]).any()):
        fill = DEFAULT_FILLS[dtype.name]
        seen = seen[seen != fill]
        unpack = packing(attributes, dtype, *more_nodata, fill)
        ranged = with_valid_range(unpack, ranged.valid, dtype)
        if dtype.kind != "f":
            notes.append(f"{array.name} has no _FillValue, so netCDF's default, {fill}, is taken as a hole. {KEEP_ALL}")
    if ranged.valid:
        outside = int(ranged.holes(seen).sum())
        said = f"{array.name} has a valid range of {ranged.valid[0]:g} to {ranged.valid[1]:g} in stored values"
        if outside and 2 * outside > seen.size:
            notes.append(f"{said}. Most values that were looked at lie outside it, and are holes. {KEEP_ALL}")
        if outside or may_have_more:
            unpack = ranged
    return dataclasses.replace(image, unpack=unpack, hole_notes=tuple(notes))
