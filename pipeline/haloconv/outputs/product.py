"""Everything that a job writes: its arrays, and the metadata that is published once they are complete."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from haloconv.inputs.image import Dataset
from haloconv.outputs.formats.protocol import OutputFormat
from haloconv.outputs.image import OutputImage
from haloconv.outputs.provenance import PROVENANCE
from haloconv.stores.store import WritableStore


@dataclass(frozen=True)
class Product:
    store: WritableStore
    dataset: Dataset
    format: OutputFormat
    images: tuple[OutputImage, ...]

    @property
    def kind(self) -> str:
        return self.format.name(self.images)

    @property
    def arrays(self) -> frozenset[tuple[str, int]]:
        """Every array that it has, by key and number of dimensions."""
        levels = {(level.node.key, len(level.layout.shape)) for output in self.images for level in output.levels}
        return frozenset(levels | self.format.other_arrays(self.dataset, self.images))

    def objects(self, provenance: dict[str, Any]) -> dict[str, bytes]:
        """All that is left to write once the chunks are there, in order. The last object makes the output open."""
        return self.format.finish(self.dataset, self.images, {PROVENANCE: provenance})
