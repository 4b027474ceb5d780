"""How an output array is stored. What the job leaves open follows the input, where that is sensible."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.codecs import Compression
from haloconv.array_io.zarr.shards import Sharding
from haloconv.axes.axis import Axes, spatial
from haloconv.axes.per_axis import line_up
from haloconv.axes.units import format_bytes, format_shape
from haloconv.inputs.model.image import Image
from haloconv.settings.output import Output
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape, ceil_div, round_up

_GOOD_CHUNK = 4 << 20
_TINY_CHUNK = 32 << 10
_MANY_OBJECTS = 100_000
_LARGE_CHUNK = 128 << 20
_LARGE_SHARD = 256 << 20
_ENCODABLE = 2**31 - 32


def _json_number(value: float) -> float | str:
    return value if math.isfinite(value) else {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[repr(value)]


class StorageLayout(NamedTuple):
    shape: Shape
    dtype: DType
    chunks: Shape
    shards: Shape | None
    compression: Compression
    zarr_format: int
    fill: float | None
    separator: str

    def permuted(self, order: Sequence[int]) -> StorageLayout:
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
    """Double the shortest of the last three spatial axes, and then the others, until a chunk is of a good size."""
    grown = list(chunks)
    space = spatial(axes)[-3:]
    for group, goal in ((space, _GOOD_CHUNK), (range(len(shape)), _TINY_CHUNK)):
        while 2 * math.prod(grown) * itemsize <= goal and (room := [a for a in group if grown[a] < shape[a]]):
            axis = min(reversed(room), key=lambda a: grown[a])
            grown[axis] = min(shape[axis], 2 * grown[axis])
    return tuple(grown)


def _shrunk(sizes: Shape, unit: Shape, itemsize: int, limit: int) -> Shape:
    """Halve the longest axis, keeping to multiples of `unit`, until the box fits `limit`."""
    shrunk = list(sizes)
    while math.prod(shrunk) * itemsize > limit and (room := [a for a, n in enumerate(shrunk) if n > unit[a]]):
        axis = max(room, key=lambda a: shrunk[a])
        shrunk[axis] = round_up(ceil_div(shrunk[axis], 2), unit[axis])
    return tuple(shrunk)


def _inherited(image: Image, shape: Shape, axes: Axes, itemsize: int) -> tuple[Shape, Shape | None]:
    array = image.array
    ones = (1,) * len(shape)
    if not isinstance(array, ZarrArray):
        return grown_chunks(ones, shape, axes, itemsize), None
    new_axes = ones[len(array.shape) :]
    stored = new_axes + array.chunks
    objects = new_axes + array.objects
    chunks = tuple(c if n >= full else min(c, n) for c, n, full in zip(stored, shape, new_axes + array.shape))
    if math.prod(chunks) * itemsize > _LARGE_CHUNK:
        chunks = _shrunk(tuple(map(min, chunks, shape)), ones, itemsize, 4 * _GOOD_CHUNK)
    if array.sharding:
        return chunks, objects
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
    chosen = (
        codecs.UNCOMPRESSED if chosen.name == "none" else chosen if chosen.is_blosc else chosen._replace(shuffle="none")
    )
    return chosen._replace(checksum=spec.checksum and zarr_format == 3)


def _zarr_format(spec: Output, image: Image, where: Callable[[str], str]) -> int:
    if spec.shards and spec.zarr_format == 2:
        raise JobError(
            f"{where('output.shards')}: Zarr format 2 has no shards. Use zarr_format 3, or leave shards out."
        )
    return spec.zarr_format or (
        image.array.zarr_format if isinstance(image.array, ZarrArray) and not spec.shards else 3
    )


def choose_layout(
    spec: Output,
    image: Image,
    shape: Shape,
    axes: Axes,
    dtype: DType,
    fill: float | None,
    where: Callable[[str], str],
) -> StorageLayout:
    # Chunks extend along every axis that a later job may filter.
    axes = tuple(axis.taken_as("space") if axis.may_be_space else axis for axis in axes)

    def asked(key: str, default: Shape) -> Shape:
        try:
            given = getattr(spec, key)
            # A list may leave out the axis that a bank adds.
            given = (None, *given) if isinstance(given, tuple) and len(given) == len(image.axes) < len(axes) else given
            sizes = line_up(axes, range(len(axes)), given, None)
        except ValueError as error:
            raise JobError(f"{where(f'output.{key}')}: {error}") from None
        # One number is meant for the spatial axes.
        single = isinstance(getattr(spec, key), int) and bool(spatial(axes))
        return tuple(d if n is None or (single and a.kind != "space") else n for n, d, a in zip(sizes, default, axes))

    zarr_format = _zarr_format(spec, image, where)
    chunks, shards = _inherited(image, shape, axes, dtype.itemsize)
    chunks = asked("chunks", chunks)
    if spec.shards:
        shards = asked("shards", chunks)
        if spec.chunks is None:
            chunks = tuple(next(c for c in range(min(most, s), 0, -1) if s % c == 0) for most, s in zip(chunks, shards))
        if any(s % c for s, c in zip(shards, chunks)):
            raise JobError(
                f"{where('output.shards')}: {format_shape(shards)} is not a whole number of chunks of "
                f"{format_shape(chunks)}. Give a multiple on every axis."
            )
    elif shards and spec.shards is None and zarr_format == 3:
        rounded = tuple(round_up(min(s, n) if n < s // 2 else s, c) for s, c, n in zip(shards, chunks, shape))
        shards = _shrunk(rounded, chunks, dtype.itemsize, _LARGE_SHARD)
    else:
        shards = None
    if (size := math.prod(chunks) * dtype.itemsize) > _ENCODABLE:
        raise JobError(f"{where('output.chunks')}: a chunk of {format_bytes(size)} can't be encoded. Stay under 2 GB.")
    separator = getattr(image.array, "metadata", {}).get("dimension_separator") or "."
    return StorageLayout(
        shape, dtype, chunks, shards, _compression(spec, image, zarr_format), zarr_format, fill, separator
    )
