"""Everything that a job writes: its arrays, and the files or Zarr stores that are published once those are complete."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from haloconv.inputs.model.image import Dataset
from haloconv.outputs.formats.protocol import OutputFormat, ZarrFormat
from haloconv.outputs.image import OutputImage
from haloconv.outputs.provenance import PROVENANCE
from haloconv.stores.store import WritableStore, join


@dataclass(frozen=True)
class Publication:
    """One file or Zarr store."""

    path: str
    folder: str
    """Where its arrays lie in the hidden store. Empty if they are written in place."""
    dataset: Dataset
    format: OutputFormat
    images: tuple[OutputImage, ...]

    @property
    def kind(self) -> str:
        return self.format.name(self.images)

    @property
    def arrays(self) -> set[tuple[str, int]]:
        """Every array that it has in the job's store, by key and number of dimensions."""
        levels = {(level.array.key, len(level.layout.shape)) for output in self.images for level in output.levels}
        others = self.format.other_arrays(self.dataset, self.images) if isinstance(self.format, ZarrFormat) else ()
        return levels | {(join(self.folder, key), ndim) for key, ndim in others}

    def objects(self, provenance: dict[str, Any]) -> dict[str, bytes]:
        """All that a Zarr store lacks once the chunks are there, in order. The last object makes it open."""
        assert isinstance(self.format, ZarrFormat)
        objects = self.format.finish(self.dataset, self.images, {PROVENANCE: provenance})
        return {join(self.folder, key): content for key, content in objects.items()}


@dataclass(frozen=True)
class Product:
    store: WritableStore
    """Where blocks and the ledger are written: the output itself, or a hidden store from which it is exported."""
    dataset: Dataset
    publications: tuple[Publication, ...]
    """One, unless the output's path has `{name}`."""

    @functools.cached_property
    def images(self) -> tuple[OutputImage, ...]:
        return tuple(output for publication in self.publications for output in publication.images)

    @functools.cached_property
    def first_images(self) -> list[int]:
        """For each publication, where its images begin among all."""
        return [0, *itertools.accumulate(len(publication.images) for publication in self.publications[:-1])]

    @property
    def is_exported(self) -> bool:
        return bool(self.publications[0].folder)

    @property
    def kind(self) -> str:
        return ", ".join(dict.fromkeys(publication.kind for publication in self.publications))

    @property
    def arrays(self) -> frozenset[tuple[str, int]]:
        return frozenset(array for publication in self.publications for array in publication.arrays)
