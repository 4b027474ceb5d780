"""The coordinates and consolidated metadata that make an output open in xarray."""

from __future__ import annotations

import base64
import json
import math
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloconv.inputs import cf
from haloconv.inputs.image import Image, XarrayStore
from haloconv.storage.nodes import Node
from haloconv.storage.store import METADATA, join
from haloconv.storage.zarr_array import in_memory
from haloconv_workers.layout import Array


def fill_attribute(fill: float, dtype_kind: str) -> Any:
    """`_FillValue` as xarray keeps it in format 3."""
    return base64.b64encode(struct.pack("<d", fill)).decode() if dtype_kind == "f" else int(fill)


def stored(
    name: str, values: Array, dims: Sequence[str], attributes: dict[str, Any], zarr_format: int, fill: Any = None
) -> tuple[Node, dict[str, bytes]]:
    """A small array's node, and its chunks by key."""
    import zarr

    objects: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore"):
        array = zarr.create_array(
            zarr.storage.MemoryStore(objects),
            shape=values.shape,
            chunks=tuple(max(1, min(n, 1 << (22 // values.ndim))) for n in values.shape),
            dtype=str if values.dtype.kind in "OT" else values.dtype,
            zarr_format=2 if zarr_format == 2 else 3,
            fill_value=fill,
            dimension_names=dims if zarr_format == 3 else None,
            config={"write_empty_chunks": True},
        )
        array[...] = values
    if zarr_format == 2:
        attributes = {**attributes, "_ARRAY_DIMENSIONS": list(dims)}
    metadata = json.loads(objects["zarr.json" if zarr_format == 3 else ".zarray"].to_bytes())
    metadata.pop("attributes", None)
    return Node(name, metadata, attributes), {
        join(name, k): v.to_bytes() for k, v in objects.items() if k not in METADATA
    }


def copy_coordinate(source: XarrayStore, node: Node, image: Image, zarr_format: int) -> tuple[Node, dict[str, bytes]]:
    """One coordinate, cut to the selection."""
    values, dims = cf.read_coordinate(source.store, node), node.dimension_names or []
    names = [axis.name for axis in image.axes]
    for axis, dim in enumerate(dims):
        if dim in names and names.index(dim) in image.selected:
            values = np.take(values, image.indices(names.index(dim)), axis)
    attributes = {
        key: value for key, value in node.attributes.items() if key not in ("_ARRAY_DIMENSIONS", "_FillValue")
    }
    fill = None
    if values.dtype.kind in "iuf":
        masked = node.zarr_format == 2 and node.metadata.get("fill_value") is not None
        declared = cf.numbers(node.attributes, "_FillValue")
        fill = in_memory(node.metadata, {}).fill_value.item() if masked else declared[0] if declared else None
        if fill is not None and zarr_format == 3 and not math.isnan(fill):
            attributes["_FillValue"] = fill_attribute(fill, values.dtype.kind)
    return stored(node.key.rpartition("/")[2], values, dims, attributes, zarr_format, fill)


def consolidated(root: Node, members: Sequence[Node]) -> dict[str, Any]:
    """The root's documents, with a copy of all metadata so that xarray opens the store in one read."""
    if root.zarr_format == 2:
        everything = {key: value for node in (*members, root) for key, value in node.documents().items()}
        return {".zmetadata": {"zarr_consolidated_format": 1, "metadata": everything}, **root.documents()}
    inline = {node.key: {**node.metadata, "attributes": node.attributes} for node in members}
    summary = {"kind": "inline", "must_understand": False, "metadata": inline}
    return root._replace(metadata={**root.metadata, "consolidated_metadata": summary}).documents()
