"""An xarray store: the variable, its coordinates and consolidated metadata."""

from __future__ import annotations

import base64
import json
import math
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloconv.array_io.nodes import Node, encode
from haloconv.array_io.zarr_array import in_memory
from haloconv.base.axes import bank_axis_name
from haloconv.inputs.image import Dataset, Image, XarrayStore
from haloconv.inputs.packing import numbers
from haloconv.inputs.xarray_stores import read_coordinate
from haloconv.outputs.formats.protocol import OutputFormat, documents_of
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.settings.output import Output
from haloconv.stores.store import METADATA, join
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array


def _fill_attribute(fill: float, dtype_kind: str) -> Any:
    """`_FillValue` as xarray keeps it in format 3."""
    return base64.b64encode(struct.pack("<d", fill)).decode() if dtype_kind == "f" else int(fill)


def _small_array(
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


def _copied_coordinate(
    source: XarrayStore, node: Node, image: Image, zarr_format: int
) -> tuple[Node, dict[str, bytes]]:
    """One coordinate, cut to the selection."""
    values = read_coordinate(source.store, node)
    dims = node.dimension_names or []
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
        declared = numbers(node.attributes, "_FillValue")
        fill = in_memory(node.metadata, {}).fill_value.item() if masked else declared[0] if declared else None
        if fill is not None and zarr_format == 3 and not math.isnan(fill):
            attributes["_FillValue"] = _fill_attribute(fill, values.dtype.kind)
    return _small_array(node.key.rpartition("/")[2], values, dims, attributes, zarr_format, fill)


def _consolidated(root: Node, members: Sequence[Node]) -> dict[str, Any]:
    """The root's documents, with a copy of all metadata so that xarray opens the store in one read."""
    if root.zarr_format == 2:
        everything = {key: value for node in (*members, root) for key, value in node.documents().items()}
        return {".zmetadata": {"zarr_consolidated_format": 1, "metadata": everything}, **root.documents()}
    inline = {node.key: {**node.metadata, "attributes": node.attributes} for node in members}
    summary = {"kind": "inline", "must_understand": False, "metadata": inline}
    return root._replace(metadata={**root.metadata, "consolidated_metadata": summary}).documents()


def _results_dimension(output: OutputImage) -> str:
    return bank_axis_name([axis.name for axis in output.image.axes])


class XarrayZarr(OutputFormat):
    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return dataset.xarray is not None

    def name(self, images: Sequence[OutputImage]) -> str:
        return "xarray store"

    def arrange(self, request: ImageRequest) -> OutputImage:
        if request.spec.pyramid:
            raise JobError(f"{request.place('output.pyramid')}: an xarray store has no pyramid. Leave the key out.")
        return request.as_one_array()

    def other_arrays(self, dataset: Dataset, images: Sequence[OutputImage]) -> set[tuple[str, int]]:
        assert dataset.xarray is not None
        arrays = {(node.key.rpartition("/")[2], len(node.metadata["shape"])) for node in dataset.xarray.coordinates}
        return arrays | {(_results_dimension(images[0]), 1)} if images[0].names else arrays

    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        source = dataset.xarray
        assert source is not None
        output = images[0]
        zarr_format = output.levels[0].layout.zarr_format
        coordinates = [_copied_coordinate(source, node, output.image, zarr_format) for node in source.coordinates]
        if output.names:
            dimension = _results_dimension(output)
            coordinates.append(_small_array(dimension, np.array(output.names, object), [dimension], {}, zarr_format))
        members = [output.levels[0].node, *(node for node, _ in coordinates)]
        root = Node.group("", zarr_format, source.group.attributes | attributes)
        chunks = {key: content for _, objects in coordinates for key, content in objects.items()}
        return (
            chunks
            | documents_of(members)
            | {key: encode(document) for key, document in _consolidated(root, members).items()}
        )
