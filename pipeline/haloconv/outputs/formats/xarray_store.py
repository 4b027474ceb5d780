"""An xarray store: the variables, their coordinates and consolidated metadata."""

from __future__ import annotations

import base64
import json
import math
import struct
import warnings
from collections.abc import Sequence
from typing import Any

from haloconv.array_io.zarr.nodes import ZarrNode, encode
from haloconv.inputs.model.description import Coordinate, Selected
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.formats.cf_variables import (
    CONVENTIONS,
    cf_variable,
    check_one_grid,
    held_in_cf,
    shared_coordinates,
    variable_attributes,
)
from haloconv.outputs.formats.protocol import ZarrFormat, documents_of
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import gdal_warnings
from haloconv.settings.output import Output
from haloconv.stores.store import METADATA, join
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import Array

_CHUNK_VALUES_LOG2 = 22
"""A coordinate's chunk holds at most 2 to this power values."""


def _fill_attribute(fill: float, dtype_kind: str) -> Any:
    """The attribute `_FillValue`, encoded as xarray keeps it in Zarr format 3."""
    return base64.b64encode(struct.pack("<d", fill)).decode() if dtype_kind == "f" else int(fill)


def _small_array(
    name: str, values: Array, dims: Sequence[str], attributes: dict[str, Any], zarr_format: int, fill: Any = None
) -> tuple[ZarrNode, dict[str, bytes]]:
    """A small array's node, and its chunks by key."""
    import zarr

    objects: dict[str, Any] = {}
    with warnings.catch_warnings(action="ignore"):
        array = zarr.create_array(
            zarr.storage.MemoryStore(objects),
            shape=values.shape,
            chunks=tuple(max(1, min(n, 1 << (_CHUNK_VALUES_LOG2 // values.ndim))) for n in values.shape),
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
    chunks = {join(name, key): content.to_bytes() for key, content in objects.items() if key not in METADATA}
    return ZarrNode(name, metadata, attributes), chunks


def _stored_coordinate(coordinate: Coordinate, zarr_format: int) -> tuple[ZarrNode, dict[str, bytes]]:
    values = coordinate.read()
    attributes = dict(coordinate.attributes)
    fill = attributes.pop("_FillValue", None)
    if values.dtype.kind not in "iuf":
        fill = None
    if fill is not None and zarr_format == 3 and not math.isnan(fill):
        attributes["_FillValue"] = _fill_attribute(fill, values.dtype.kind)
    return _small_array(coordinate.name, values, coordinate.dimensions, attributes, zarr_format, fill)


def _consolidated(root: ZarrNode, members: Sequence[ZarrNode]) -> dict[str, Any]:
    """The root's documents, with a copy of all metadata so that xarray opens the store in one read."""
    if root.zarr_format == 2:
        everything = {key: value for node in (*members, root) for key, value in node.documents().items()}
        return {".zmetadata": {"zarr_consolidated_format": 1, "metadata": everything}, **root.documents()}
    inline = {node.key: {**node.metadata, "attributes": node.attributes} for node in members}
    summary = {"kind": "inline", "must_understand": False, "metadata": inline}
    return root._replace(metadata={**root.metadata, "consolidated_metadata": summary}).documents()


class XarrayZarr(ZarrFormat):
    readers_mask_holes = True
    keeps_results_apart = True

    def held(self, request: ImageRequest) -> Selected:
        return held_in_cf(request)

    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return spec.format == "xarray" or (dataset.is_xarray_store and not spec.format)

    def name(self, images: Sequence[OutputImage]) -> str:
        return "xarray store"

    def arrange(self, request: ImageRequest) -> OutputImage:
        if request.spec.pyramid:
            raise JobError("an xarray store has no pyramid.", "Leave the key out.", request.where("output.pyramid"))
        with located(request.where("output")):
            variable = cf_variable(request, is_as_stored=request.dataset.is_xarray_store)
        output = request.as_one_array(variable.name, variable.dimensions)
        request.notes.warnings += gdal_warnings(output)
        return output._replace(metadata={"variable": variable})

    def check_together(self, images: Sequence[OutputImage]) -> None:
        super().check_together(images)
        check_one_grid(images)

    def other_arrays(self, dataset: Dataset, images: Sequence[OutputImage]) -> set[tuple[str, int]]:
        return {(coordinate.name, len(coordinate.shape)) for coordinate in shared_coordinates(images)}

    def other_chunk_sizes(self, images: Sequence[OutputImage]) -> dict[str, list[int]]:
        sizes = {}
        for coordinate in shared_coordinates(images):
            _, chunks = _stored_coordinate(coordinate, images[0].layout.zarr_format)
            if coordinate.shape and chunks:
                sizes[coordinate.name] = [len(chunk) for chunk in chunks.values()]
        return sizes

    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        zarr_format = images[0].layout.zarr_format
        coordinates = [_stored_coordinate(coordinate, zarr_format) for coordinate in shared_coordinates(images)]
        variables = [
            output.levels[0].node._replace(attributes=own) for output, own in zip(images, variable_attributes(images))
        ]
        members = [*variables, *(node for node, _ in coordinates)]
        conventions = {} if dataset.is_xarray_store else CONVENTIONS
        root = ZarrNode.group(
            "", zarr_format, conventions | images[0].selected.description.file_attributes | attributes
        )
        chunks = {key: content for _, objects in coordinates for key, content in objects.items()}
        return (
            chunks
            | documents_of(members)
            | {key: encode(document) for key, document in _consolidated(root, members).items()}
        )
