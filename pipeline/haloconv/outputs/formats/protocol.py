"""What every output format provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from haloconv.array_io.zarr.nodes import Node, encode
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv.settings.output import Output


class OutputFormat(ABC):
    """Blocks are always written as Zarr chunks. A format says into which arrays, and what becomes of those."""

    declares_nodata = True
    """Whether it can state which integer stands for a hole."""
    implied_nodata: Mapping[str, float] = MappingProxyType({})
    """By dtype, the value that its readers take as a hole where none is declared."""

    def held(self, request: ImageRequest) -> Selected:
        """The part of `request.selected` that the output has. A plan names the rest.

        It is also asked of formats that the job didn't choose, to advise one, so it never raises or warns.
        """
        return holding(request.selected)

    @abstractmethod
    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        """Whether a job gets this format, if its path suits it and none before it in the table is chosen."""

    @abstractmethod
    def name(self, images: Sequence[OutputImage]) -> str:
        """What plans call the output."""

    @abstractmethod
    def arrange(self, request: ImageRequest) -> OutputImage:
        """Raises JobError for what the format can't hold."""

    def check_together(self, images: Sequence[OutputImage]) -> None:  # noqa: B027
        """Raise ValueError if one output can't hold all these images."""


class ZarrFormat(OutputFormat):
    """The chunks are the output, and metadata makes them open."""

    def other_arrays(self, dataset: Dataset, images: Sequence[OutputImage]) -> set[tuple[str, int]]:
        """The key and number of dimensions of each array that `finish` adds."""
        return set()

    def other_chunk_sizes(self, images: Sequence[OutputImage]) -> dict[str, list[int]]:
        """By the key of each array with dimensions that `finish` adds, the bytes of each of its chunks."""
        return {}

    def check_together(self, images: Sequence[OutputImage]) -> None:
        for output in images:
            for name, value in output.levels[0].node.attributes.items():
                try:
                    encode({name: value})
                except (TypeError, ValueError) as error:
                    raise ValueError(f"Zarr can't hold the attribute {name!r}: {error}. Remove it.") from None

    @abstractmethod
    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        """All that is left to write once the chunks are there, in order. The last object makes the output open.

        `attributes` are added to the root's.
        """


def documents_of(nodes: Iterable[Node]) -> dict[str, bytes]:
    return {key: encode(document) for node in nodes for key, document in node.documents().items()}
