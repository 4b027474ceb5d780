"""A plain Zarr array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from haloconv.inputs.image import Dataset
from haloconv.outputs.formats.protocol import OutputFormat, documents_of
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.settings.output import Output


class PlainZarr(OutputFormat):
    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        return True

    def name(self, images: Sequence[OutputImage]) -> str:
        return "Zarr array"

    def arrange(self, request: ImageRequest) -> OutputImage:
        return request.as_one_array()

    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        return documents_of([images[0].levels[0].node.with_attributes(attributes)])
