"""Reads a finished output's values back, in the shape of the arrays that its blocks were written to."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv.array_io.array import IoResources, Reader
from haloconv.array_io.readers import open_reader
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.nodes import read_node
from haloconv.array_io.zarr.reader import careful_reader
from haloconv.base.amounts import format_shape
from haloconv.inputs.model.image import Image
from haloconv.inputs.opening import find_images
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.image import Level
from haloconv.outputs.product import Product, Publication
from haloconv.settings.input import Input
from haloconv.stores.scratch import scratch_folder
from haloconv_workers.core.errors import cause_of
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

_REMEDY = "Run the job again with overwrite."


class InStore(NamedTuple):
    array: ZarrArray

    def reader(self, io: IoResources) -> Reader:
        return careful_reader(self.array, io)

    def blame(self, position: Shape) -> str:
        chunk = tuple(i // n for i, n in zip(position, self.array.chunks))
        missing = self.array.first_missing(Region(position, tuple(i + 1 for i in position)))
        return f"The {self.array.chunk_name(chunk)} is {'missing' if missing else 'wrong'}"


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length > 1]


@dataclass(frozen=True)
class InFile:
    """A file may leave out axes of length 1, add some, and merge those before its planes."""

    image: Image
    level: Level
    name: str

    def _in_file(self, part: Region, inner: int) -> Region:
        """`part` has one index along all but the last `inner` long axes, which the file has too."""
        shape = self.level.layout.shape
        found = self.image.array.shape
        own_axes = _long_axes(shape)
        file_axes = _long_axes(found)
        own_outer = own_axes[: len(own_axes) - inner]
        file_outer = file_axes[: len(file_axes) - inner]
        plane = np.ravel_multi_index([0, *(part.start[a] for a in own_outer)], [1, *(shape[a] for a in own_outer)])
        _, *index = np.unravel_index(plane, [1, *(found[a] for a in file_outer)])
        spans = {axis: (int(i), int(i) + 1) for axis, i in zip(file_outer, index)}
        spans |= {axis: part.spans[own] for axis, own in zip(file_axes[len(file_outer) :], own_axes[len(own_outer) :])}
        return Region.of([spans.get(axis, (0, 1)) for axis in range(len(found))])

    def reader(self, io: IoResources) -> Reader:
        array = self.image.array
        shape = self.level.layout.shape
        read = open_reader(array, io)
        pairs = list(zip(reversed(_long_axes(shape)), reversed(_long_axes(array.shape))))
        inner = next((i for i, (own, other) in enumerate(pairs) if shape[own] != array.shape[other]), len(pairs))
        shared = [own for own, _ in pairs[:inner]]
        cell = [length if axis in shared else 1 for axis, length in enumerate(shape)]

        def read_back(region: Region, out: Array) -> None:
            for part in region.split(cell):
                stored = self._in_file(part, inner)
                read(stored, values := np.empty(stored.shape, array.dtype))
                out[part.slices(region)] = values.reshape(part.shape).astype(out.dtype)
            # FITS keeps unsigned numbers as signed ones with an offset.
            if offset := self.image.unpack.offset:
                out += out.dtype.type(offset)

        return read_back

    def blame(self, position: Shape) -> str:
        return f"{self.name} is wrong"


Published = InStore | InFile


def _in_file(publication: Publication, file_format: FileFormat, path: str) -> Iterator[tuple[Level, Published | str]]:
    for index, output in enumerate(publication.images):
        for number, level in enumerate(output.levels):
            keys = {"path": path, **file_format.input_keys(publication.images, index, number)}
            try:
                image = find_images(Input.parse(keys, str)).images[0]
            except ValueError as error:
                yield level, f"{cause_of(error)} {_REMEDY}"
                continue
            if math.prod(image.array.shape) == math.prod(level.layout.shape):
                yield level, InFile(image, level, image.array.name.replace(path, publication.path))
            else:
                shapes = format_shape(image.array.shape), format_shape(level.layout.shape)
                yield level, f"{publication.path} holds {shapes[0]} values, not {shapes[1]}. {_REMEDY}"


def _in_store(publication: Publication) -> Iterator[tuple[Level, Published | str]]:
    store = publication.store
    for level in (level for output in publication.images for level in output.levels):
        key = level.node.key
        array = dataclasses.replace(level.array, name=store.label(key), store=store, key=key)
        node = read_node(store, key)
        if not node or any(node.metadata.get(name) != value for name, value in array.metadata.items()):
            yield level, f"The metadata of {array.name} is missing or changed. {_REMEDY}"
        yield level, InStore(array)


@contextlib.contextmanager
def local_files(product: Product) -> Iterator[dict[str, str]]:
    """The path on this machine of each output that is a file. One in a bucket is downloaded. Raises OSError."""
    files = [own for own in product.publications if isinstance(own.format, FileFormat)]
    paths = {own.path: own.path for own in files}
    with contextlib.nullcontext("") if all(own.is_local for own in files) else scratch_folder() as folder:
        for number, own in enumerate(files):
            if isinstance(own.format, FileFormat) and not own.is_local:
                paths[own.path] = os.path.join(folder, f"{number}{own.format.suffixes[0]}")
                own.file.download(paths[own.path])
        yield paths


def published_arrays(product: Product, paths: Mapping[str, str]) -> tuple[dict[str, Published], list[str]]:
    """Each array that can be read, by the key that its blocks were written to, and any problems.

    `paths` are the `local_files`.
    """
    arrays: dict[str, Published] = {}
    problems = []
    for publication in product.publications:
        own = publication.format
        for level, found in (
            _in_file(publication, own, paths[publication.path])
            if isinstance(own, FileFormat)
            else _in_store(publication)
        ):
            if isinstance(found, str):
                problems.append(found)
            else:
                arrays[level.array.key] = found
    return arrays, list(dict.fromkeys(problems))
