"""What every output format provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from haloconv.array_io.zarr.nodes import ZarrNode, encode
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Dataset
from haloconv.outputs.image import ImageRequest, OutputImage
from haloconv.outputs.losses import holding
from haloconv.settings.output import Output
from haloconv_workers.core.errors import JobError


class OutputFormat(ABC):
    """A format says which Zarr arrays the blocks are written to, and how those arrays become the output."""

    declares_nodata = True
    """True if the format can state which integer stands for a hole."""
    readers_mask_holes = False
    """True if the format's usual readers leave holes out. What lies outside an output's `where` is then a hole."""
    keeps_results_apart = False
    """True if each of several results gets an array of its own. In other formats, results become channels."""
    implied_nodata: Mapping[str, float] = MappingProxyType({})
    """By dtype, the value that the format's readers take as a hole where none is declared."""

    def held(self, request: ImageRequest) -> Selected:
        """The part of `request.selected` that the output holds. A plan warns that the rest is dropped.

        This method never raises or warns, because a plan also asks other formats in order to suggest a better one.
        """
        return holding(request.selected)

    @abstractmethod
    def is_chosen(self, spec: Output, dataset: Dataset) -> bool:
        """Tell if this format takes a job whose path suits it. Formats that are listed earlier are asked first."""

    @abstractmethod
    def name(self, images: Sequence[OutputImage]) -> str:
        """The name of the output's kind, as a plan shows it."""

    @abstractmethod
    def arrange(self, request: ImageRequest) -> OutputImage:
        """Give a result its arrays and its metadata. Raises JobError for what the format can't hold."""

    def check_together(self, images: Sequence[OutputImage]) -> None:  # noqa: B027
        """Raise JobError if one output can't hold all these images."""


class ZarrFormat(OutputFormat):
    """A format whose output is the chunks themselves. Readers can open it once its metadata is added."""

    def other_arrays(self, dataset: Dataset, images: Sequence[OutputImage]) -> set[tuple[str, int]]:
        """The key and number of dimensions of each array that `finish` adds."""
        return set()

    def other_chunk_sizes(self, images: Sequence[OutputImage]) -> dict[str, list[int]]:
        """The bytes of each chunk of the arrays that `finish` adds, by the array's key. Scalars are left out."""
        return {}

    def check_together(self, images: Sequence[OutputImage]) -> None:
        for output in images:
            for name, value in output.levels[0].node.attributes.items():
                try:
                    encode({name: value})
                except (TypeError, ValueError) as error:
                    raise JobError(f"Zarr can't hold the attribute {name!r}: {error}.", "Remove it.") from None

    @abstractmethod
    def finish(self, dataset: Dataset, images: Sequence[OutputImage], attributes: dict[str, Any]) -> dict[str, bytes]:
        """The objects to write once the chunks are there, in order. Readers can open the output after the last.

        `attributes` are added to those of the root.
        """


def documents_of(nodes: Iterable[ZarrNode]) -> dict[str, bytes]:
    """The metadata files of Zarr arrays and groups, by key."""
    return {key: encode(document) for node in nodes for key, document in node.documents().items()}
