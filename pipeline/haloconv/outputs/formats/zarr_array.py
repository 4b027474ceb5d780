"""A plain Zarr array, or a group of them for several images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from haloconv.array_io.zarr.nodes import ZarrNode
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.formats.protocol import ZarrFormat, documents_of
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import gdal_warnings, has_map_in_attributes, holding
from haloconv.settings.output import Output


class PlainZarr(ZarrFormat):
    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return True

    def name(self, images: Sequence[OutputImage]) -> str:
        return "Zarr group" if images[0].image.key else "Zarr array"

    def held(self, request: ImageRequest) -> Selected:
        in_attributes = ["georeference"] if has_map_in_attributes(request.image) else []
        return holding(request.selected, "attributes", "fits", *in_attributes)

    def arrange(self, request: ImageRequest) -> OutputImage:
        output = request.as_one_array(request.image.key, [axis.name for axis in request.result_axes])
        if has_map_in_attributes(request.image):
            request.notes.warnings += gdal_warnings(output)
        return output

    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        arrays = [output.levels[0].node for output in images]
        if not arrays[0].key:
            return documents_of([arrays[0].with_attributes(attributes)])
        zarr_format = arrays[0].zarr_format
        parents = {node.key.rpartition("/")[0] for node in arrays} - {""}
        groups = [ZarrNode.group(key, zarr_format, {}) for key in sorted(parents)]
        return documents_of([*arrays, *groups, ZarrNode.group("", zarr_format, attributes)])
