"""What every output format provides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from haloconv.array_io.nodes import Node, encode
from haloconv.inputs.image import Dataset
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.settings.output import Output


class OutputFormat(Protocol):
    """Blocks are always written as Zarr chunks. A format says into which arrays, and what else makes them open."""

    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        """Whether a job gets this format, unless one before it in the table is chosen."""

    def name(self, images: Sequence[OutputImage]) -> str:
        """What plans call the output."""

    def arrange(self, request: ImageRequest) -> OutputImage:
        """Raises JobError for what the format can't hold."""

    def other_arrays(self, dataset: Dataset, images: Sequence[OutputImage]) -> set[tuple[str, int]]:
        """The key and number of dimensions of each array that `finish` adds."""
        return set()

    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        """All that is left to write once the chunks are there, in order. The last object makes the output open.

        `attributes` are added to the root's.
        """


def documents_of(nodes: Iterable[Node]) -> dict[str, bytes]:
    return {key: encode(document) for node in nodes for key, document in node.documents().items()}
