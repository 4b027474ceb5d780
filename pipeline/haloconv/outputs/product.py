"""Everything that a job writes: its arrays, and the files or Zarr stores that are published once those are complete."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.array_io.listing import Listing
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.base.urls import is_url
from haloconv.inputs.model.image import Dataset
from haloconv.job.model import Job
from haloconv.outputs.formats.protocol import OutputFormat, ZarrFormat
from haloconv.outputs.image import OutputImage
from haloconv.outputs.provenance import PROVENANCE
from haloconv.outputs.tables import Batch, Column
from haloconv.settings.output import Output
from haloconv.stores.opening import open_writable
from haloconv.stores.store import WritableStore, join
from haloconv.stores.stored_file import StoredFile


class StoredTable(NamedTuple):
    """A table whose rows lie in the hidden store, as the objects of one array."""

    array: ZarrArray
    columns: tuple[Column, ...]
    batches: Callable[[Listing], Iterator[Batch]]
    """Reads the rows in their order, given a listing of the array."""


@dataclass(frozen=True)
class Publication:
    """One file or Zarr store."""

    job: Job
    """The job that would write this output alone."""
    folder: str
    """The folder of its arrays in the hidden store. It is empty if they are written in place."""
    dataset: Dataset
    format: OutputFormat
    images: tuple[OutputImage, ...]
    table: StoredTable | None = None
    """Set if the output is a table. It then has no images."""

    @property
    def spec(self) -> Output:
        return self.job.first_output

    @property
    def path(self) -> str:
        return self.spec.path

    @property
    def is_local(self) -> bool:
        """False for an output in a bucket."""
        return not is_url(self.path)

    @property
    def file(self) -> StoredFile:
        """The output's path, taken as a file."""
        return StoredFile.at(self.path, self.spec.storage_options)

    @property
    def store(self) -> WritableStore:
        """The output's path, taken as a Zarr store."""
        return open_writable(self.path, self.spec.storage_options)

    @property
    def key(self) -> str:
        """The output's key in the job, such as `output[1]`."""
        return self.job.output_key

    @property
    def where(self) -> str:
        """The text by which messages name the output's key."""
        return self.job.where("output")

    @property
    def kind(self) -> str:
        return self.format.name(self.images)

    @property
    def arrays(self) -> set[tuple[str, int]]:
        """The publication's arrays in the job's store, by key and number of dimensions."""
        if self.table:
            return {(self.table.array.key, len(self.table.array.shape))}
        levels = {(level.array.key, len(level.layout.shape)) for output in self.images for level in output.levels}
        others = self.format.other_arrays(self.dataset, self.images) if isinstance(self.format, ZarrFormat) else ()
        return levels | {(join(self.folder, key), ndim) for key, ndim in others}

    def objects(self, provenance: dict[str, Any]) -> dict[str, bytes]:
        """The objects that a Zarr store lacks once the chunks are there, in order. The last object makes it open."""
        assert isinstance(self.format, ZarrFormat)
        objects = self.format.finish(self.dataset, self.images, {PROVENANCE: provenance})
        return {join(self.folder, key): content for key, content in objects.items()}


@dataclass(frozen=True)
class Product:
    """All the publications of a job, and the store in which they are made."""

    store: WritableStore
    """The store for the blocks and the ledger: the output itself, or a hidden store from which it is exported."""
    dataset: Dataset
    publications: tuple[Publication, ...]
    """One publication for each output of the job, or with `{name}` for each output and name."""

    @functools.cached_property
    def images(self) -> tuple[OutputImage, ...]:
        return tuple(output for publication in self.publications for output in publication.images)

    @property
    def is_exported(self) -> bool:
        return bool(self.publications[0].folder)

    @property
    def kind(self) -> str:
        return ", ".join(dict.fromkeys(publication.kind for publication in self.publications))

    @property
    def arrays(self) -> frozenset[tuple[str, int]]:
        return frozenset(array for publication in self.publications for array in publication.arrays)
