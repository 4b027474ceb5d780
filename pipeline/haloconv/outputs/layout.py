"""Chooses the chunks, shards and compression of a Zarr output. What the job leaves open follows the input."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.codecs import Compression
from haloconv.array_io.zarr.shards import Sharding
from haloconv.axes.axis import Axes, spatial
from haloconv.axes.per_axis import line_up
from haloconv.base.amounts import format_bytes, format_shape
from haloconv.inputs.model.image import Image
from haloconv.settings.output import Output
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape, ceil_div, round_up

_GOOD_CHUNK = 4 << 20
"""Chunks grow up to this many bytes, if the input has none to inherit."""
_TINY_CHUNK = 32 << 10
_MANY_OBJECTS = 100_000
"""Inherited chunks grow if they have fewer bytes than `_TINY_CHUNK`, and if there would be more than this many."""
_PROJECTED_CHUNK = 1 << 18
"""The chunks of a projection grow until they have as many voxels as the input's, or this many."""
_LARGE_CHUNK = 128 << 20
_SHRUNK_CHUNK = 16 << 20
"""An inherited chunk of more bytes than `_LARGE_CHUNK` is cut down to this many."""
_LARGE_SHARD = 256 << 20
"""An inherited shard is cut down to this many bytes."""
_MOST_SPANNED = 1 << 24
"""The most voxels of the input that one chunk or shard of a coarser result spans by default."""
_ENCODABLE = 2**31 - 32
"""The most bytes that the codecs take at once."""


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[repr(value)]


class StorageLayout(NamedTuple):
    """All that a Zarr array's metadata says of how its values are stored."""

    shape: Shape
    dtype: DType
    chunks: Shape
    shards: Shape | None
    compression: Compression
    zarr_format: int
    fill: float | None
    separator: str
    """The character between the indices in a chunk's key, in format 2."""

    def permuted(self, order: Sequence[int]) -> StorageLayout:
        """This layout with its axes in another order."""

        def reorder(values: Shape) -> Shape:
            return tuple(values[axis] for axis in order)

        return self._replace(
            shape=reorder(self.shape), chunks=reorder(self.chunks), shards=self.shards and reorder(self.shards)
        )

    def resized(self, shape: Shape) -> StorageLayout:
        """This layout for a smaller array, with no chunk larger than the array needs."""
        chunks = tuple(map(min, self.chunks, shape))
        shards = self.shards and tuple(round_up(min(s, n), c) for s, n, c in zip(self.shards, shape, chunks))
        return self._replace(shape=shape, chunks=chunks, shards=shards)

    def array(self, store: Store, key: str, names: Sequence[str | None]) -> ZarrArray:
        """The array with this layout at a key of a store. `names` has the names of its axes."""
        sharding = Sharding(tuple(a // b for a, b in zip(self.shards, self.chunks))) if self.shards else None
        parts = self.shape, self.dtype, self.chunks, self.fill or 0
        return ZarrArray(store.label(key), *parts, store, key, self.metadata(names), sharding)

    def _json_fill(self) -> Any:
        if self.fill is None and self.zarr_format == 2:
            return None
        fill = self.fill or 0
        if self.dtype.kind == "c":
            return [_json_number(fill.real), _json_number(fill.imag or 0)]
        return _json_number(fill)

    def metadata(self, names: Sequence[str | None]) -> dict[str, Any]:
        """The array's Zarr metadata, without attributes. `names` has the names of its axes."""
        common = {"zarr_format": self.zarr_format, "shape": list(self.shape), "fill_value": self._json_fill()}
        if self.zarr_format == 2:
            return {
                **common,
                "chunks": list(self.chunks),
                "dtype": self.dtype.str,
                "order": "C",
                "filters": None,
                "compressor": self.compression.v2(),
                "dimension_separator": self.separator,
            }
        chain = self.compression.v3(self.dtype.itemsize)
        if self.shards:
            inner = {"chunk_shape": list(self.chunks), "codecs": chain, "index_codecs": codecs.INDEX_CODECS}
            chain = [{"name": "sharding_indexed", "configuration": {**inner, "index_location": "end"}}]
        return {
            **common,
            "node_type": "array",
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(self.shards or self.chunks)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "codecs": chain,
            **({"dimension_names": list(names)} if any(names) else {}),
        }


def grown_chunks(chunks: Shape, shape: Shape, axes: Axes, itemsize: int) -> Shape:
    """Chunks that have been doubled to a good size along the last three spatial axes, the shortest side first.

    A chunk that is still tiny then grows along the other axes too.
    """
    grown = list(chunks)
    space = spatial(axes)[-3:]
    for group, goal in ((space, _GOOD_CHUNK), (range(len(shape)), _TINY_CHUNK)):
        while 2 * math.prod(grown) * itemsize <= goal and (movable := [a for a in group if grown[a] < shape[a]]):
            axis = min(reversed(movable), key=lambda a: grown[a])
            grown[axis] = min(shape[axis], 2 * grown[axis])
    return tuple(grown)


def _shrunk(sizes: Shape, unit: Shape, itemsize: int, limit: int) -> Shape:
    """Halve the longest axis, keeping to multiples of `unit`, until the box has at most `limit` bytes."""
    shrunk = list(sizes)
    while math.prod(shrunk) * itemsize > limit and (movable := [a for a, n in enumerate(shrunk) if n > unit[a]]):
        axis = max(movable, key=lambda a: shrunk[a])
        shrunk[axis] = round_up(ceil_div(shrunk[axis], 2), unit[axis])
    return tuple(shrunk)


def limited_span(box: Shape, coarseness: Shape) -> Shape:
    """A chunk or shard of a binned result, cut down until one block can read all the input under it.

    `coarseness` has, for each axis, the number of the input's voxels that one of the result's spans.
    """
    if math.prod(coarseness) == 1:
        return box
    spanned = _shrunk(tuple(map(operator.mul, box, coarseness)), coarseness, 1, _MOST_SPANNED)
    return tuple(map(operator.floordiv, spanned, coarseness))


def _of_projection(chunks: Shape, shape: Shape, axes: Axes, voxels: int) -> Shape:
    """Chunks that have lost an axis, doubled along the spatial ones while they have at most this many voxels."""
    grown = list(chunks)
    while 2 * math.prod(grown) <= voxels and (short := [axis for axis in spatial(axes) if grown[axis] < shape[axis]]):
        axis = min(reversed(short), key=grown.__getitem__)
        grown[axis] = min(shape[axis], 2 * grown[axis])
    return tuple(grown)


def _inherited(image: Image, shape: Shape, axes: Axes, itemsize: int) -> tuple[Shape, Shape | None]:
    """The chunks and the shards that an output takes from its input."""
    array = image.array
    ones = (1,) * len(shape)
    if not isinstance(array, ZarrArray):
        return grown_chunks(ones, shape, axes, itemsize), None
    new_axes = ones[len(array.shape) :]
    stored = new_axes + array.chunks
    objects = new_axes + array.objects
    chunks = tuple(c if n >= full else min(c, n) for c, n, full in zip(stored, shape, new_axes + array.shape))
    if math.prod(chunks) * itemsize > _LARGE_CHUNK:
        chunks = _shrunk(tuple(map(min, chunks, shape)), ones, itemsize, _SHRUNK_CHUNK)
    if array.sharding:
        return chunks, objects
    if any(n == 1 < selected for n, selected in zip(shape, new_axes + image.window.shape)):
        chunks = _of_projection(chunks, shape, axes, min(math.prod(stored), _PROJECTED_CHUNK))
    if math.prod(chunks) * itemsize < _TINY_CHUNK and math.prod(map(ceil_div, shape, chunks)) > _MANY_OBJECTS:
        chunks = grown_chunks(chunks, shape, axes, itemsize)
    return chunks, None


def _compression(spec: Output, image: Image, zarr_format: int) -> Compression:
    if spec.compressor:
        chosen = Compression(spec.compressor.name, spec.compressor.level, spec.compressor.shuffle)
    elif isinstance(image.array, ZarrArray):
        known = [Compression.of(name, settings) for name, settings in image.array.codec_list()]
        chosen = image.array.common or next(filter(None, known), Compression())
    else:
        chosen = Compression()
    if chosen.name in ("zlib", "gzip"):
        chosen = Compression("gzip" if zarr_format == 3 else chosen.name, chosen.level if chosen.level >= 0 else 6)
    if chosen.name == "none":
        chosen = codecs.UNCOMPRESSED
    elif not chosen.is_blosc:
        chosen = chosen._replace(shuffle="none")
    return chosen._replace(checksum=spec.checksum and zarr_format == 3)


def _zarr_format(spec: Output, image: Image, where: Callable[[str], str]) -> int:
    if spec.shards and spec.zarr_format == 2:
        raise JobError(
            "Zarr format 2 has no shards.", "Use zarr_format 3, or leave shards out.", where("output.shards")
        )
    if spec.zarr_format:
        return spec.zarr_format
    return image.array.zarr_format if isinstance(image.array, ZarrArray) and not spec.shards else 3


def _asked(given: Any, default: Shape, axes: Axes, image: Image) -> Shape:
    """The chunks or shards that a job gives, with the `default` along the axes that it leaves open."""
    # A list may leave out the axis that a bank adds.
    if isinstance(given, tuple) and len(given) == len(image.axes) < len(axes):
        given = (None, *given)
    sizes = list(line_up(axes, range(len(axes)), given, None))
    # One number is meant for the spatial axes.
    if isinstance(given, int) and spatial(axes):
        sizes = [size if axis.kind == "space" else None for size, axis in zip(sizes, axes)]
    return tuple(usual if size is None else size for size, usual in zip(sizes, default))


def _largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(min(most, number), 0, -1) if number % divisor == 0)


def _fitted_shards(shards: Shape, chunks: Shape, shape: Shape, itemsize: int) -> Shape:
    """An input's shards as whole numbers of the output's chunks. They are cut where the output fills under half."""
    cut = (length if length < size // 2 else size for size, length in zip(shards, shape))
    return _shrunk(tuple(map(round_up, cut, chunks)), chunks, itemsize, _LARGE_SHARD)


def choose_layout(
    spec: Output,
    image: Image,
    shape: Shape,
    axes: Axes,
    dtype: DType,
    fill: float | None,
    where: Callable[[str], str],
    coarseness: Shape = (),
) -> StorageLayout:
    """The layout of a Zarr output of this shape, from the job's keys and the input. Raises JobError."""
    # Chunks extend along every axis that a later job may filter.
    axes = tuple(axis.taken_as("space") if axis.may_be_space else axis for axis in axes)
    zarr_format = _zarr_format(spec, image, where)
    chunks, shards = _inherited(image, shape, axes, dtype.itemsize)
    chunks = limited_span(chunks, coarseness)
    shards = shards and limited_span(shards, coarseness)
    with located(where("output.chunks")):
        chunks = _asked(spec.chunks, chunks, axes, image)
    if spec.shards:
        with located(where("output.shards")):
            shards = _asked(spec.shards, chunks, axes, image)
        if spec.chunks is None:
            chunks = tuple(map(_largest_divisor, shards, chunks))
        if any(shard % chunk for shard, chunk in zip(shards, chunks)):
            cause = f"{format_shape(shards)} is not a whole number of chunks of {format_shape(chunks)}."
            raise JobError(cause, "Give a multiple on every axis.", where("output.shards"))
    elif shards and spec.shards is None and zarr_format == 3:
        shards = _fitted_shards(shards, chunks, shape, dtype.itemsize)
    else:
        shards = None
    if (size := math.prod(chunks) * dtype.itemsize) > _ENCODABLE:
        raise JobError(f"a chunk of {format_bytes(size)} can't be encoded.", "Stay under 2 GB.", where("output.chunks"))
    compression = _compression(spec, image, zarr_format)
    separator = getattr(image.array, "metadata", {}).get("dimension_separator") or "."
    return StorageLayout(shape, dtype, chunks, shards, compression, zarr_format, fill, separator)
