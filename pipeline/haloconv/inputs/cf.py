"""xarray stores and the CF conventions."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from haloconv.array_io import codecs
from haloconv.array_io.nodes import Node, read_node
from haloconv.array_io.zarr_array import Chunks, ZarrArray, in_memory
from haloconv.base.axes import Axis
from haloconv.inputs.image import Dataset, Image, XarrayStore
from haloconv.stores.store import Store, join
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import ceil_div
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
)
"""Attributes that describe the stored values, and so don't hold for a result."""

_COORDINATE_VALUES = 1 << 26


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
        raise ValueError(f"its attribute {key} is {value!r}, not a number. Correct it.") from None


def packing(attributes: Mapping[str, Any], dtype: DType, *more_nodata: float) -> Unpack:
    values = [*numbers(attributes, "_FillValue"), *numbers(attributes, "missing_value"), *more_nodata]
    nodata = [value for value in (storable(value, dtype) for value in values) if value is not None and value == value]
    scale = (*numbers(attributes, "scale_factor"), 1.0)[0]
    offset = (*numbers(attributes, "add_offset"), 0.0)[0]
    return Unpack(tuple(dict.fromkeys(nodata)), scale, offset)


def read_coordinate(store: Store, node: Node) -> Array:
    """All of a small array of any dtype, strings included."""
    array = ZarrArray.of(store, node.key, node.metadata, numeric=False)
    objects = {}
    for index in itertools.product(*(range(ceil_div(n, size)) for n, size in zip(array.shape, array.objects))):
        key = array.object_key(index) if index else join(node.key, "0" if node.zarr_format == 2 else "c")
        with Chunks(array).blaming(index):
            if (content := store.read(key)) is not None:
                is_blosc = not array.sharding and [name for name, _ in array.codec_list()][-1:] == ["blosc"]
                objects[key[len(node.key) + 1 :]] = codecs.whole_blosc(content) if is_blosc else content
    with Chunks(array).blaming((0,) * len(array.shape)):
        return np.asarray(in_memory(array.metadata, objects)[...])


def referenced(node: Node) -> list[str]:
    """The names of the arrays that describe a variable: coordinates, bounds and map projection."""
    texts = [node.attributes.get(key) for key in ("coordinates", "bounds", "grid_mapping")]
    named = [word.rstrip(":") for text in texts if isinstance(text, str) for word in text.split()]
    return [*(name for name in node.dimension_names or () if isinstance(name, str)), *named]


def coordinates(store: Store, group: Node, variable: Node) -> dict[str, Node]:
    found: dict[str, Node] = {}
    pending = referenced(variable)
    seen = {variable.key.rpartition("/")[2]}
    while pending:
        name = pending.pop(0)
        if name not in seen:
            seen.add(name)
            node = read_node(store, join(group.key, store.inside(name, variable.key)))
            if node and node.is_array and (node.dimension_names is not None or not node.metadata["shape"]):
                found[name] = node
                pending += referenced(node)
    return found


def _axis(store: Store, axis: Axis, node: Node | None, length: int) -> Axis:
    if node is None or list(node.metadata["shape"]) != [length]:
        return axis
    return axis.along(read_coordinate(store, node), node.attributes)


def variable(store: Store, group: Node, node: Node, image: Image) -> Dataset:
    """`image` as a variable of the xarray store `group`."""
    found = coordinates(store, group, node)
    small = {name: c for name, c in found.items() if math.prod(c.metadata["shape"]) <= _COORDINATE_VALUES}
    axes = tuple(_axis(store, axis, small.get(axis.name or ""), n) for axis, n in zip(image.axes, image.array.shape))
    # In format 2, xarray keeps _FillValue as the array's fill value.
    masked = node.zarr_format == 2 and node.metadata.get("fill_value") is not None
    unpack = packing(node.attributes, image.array.dtype, *([image.array.fill] if masked else []))
    image = dataclasses.replace(image, axes=axes, key=node.key.rpartition("/")[2], unpack=unpack)
    notes = tuple(
        f"The coordinate {name} has over {_COORDINATE_VALUES:,} values, and is not copied."
        for name in found
        if name not in small
    )
    source = XarrayStore(store, group, tuple(small.values()))
    return Dataset("xarray variable", (image,), store.label(group.key), xarray=source, notes=notes)
