"""A Zarr array: its metadata, and the encoded bytes of its chunks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import operator
import socket
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from haloconv.array_io.array import StoredArray, cells_in, changed_during_run, gone_during_run
from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.array_io.sampling import ObjectSampler, spread_over_grid
from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.chunk_keys import GridKeys, KeyEncoding
from haloconv.array_io.zarr.shards import ABSENT, Sharding
from haloconv.stores.archive import Archive
from haloconv.stores.folder import Folder
from haloconv.stores.remote import Remote
from haloconv.stores.store import Store, join
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.errors import DamageError, HaloconvError, InputError, JobError, cause_of
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Region, Shape, ceil_div

_SAMPLED_OBJECTS = 64
_SAMPLER = ObjectSampler(head_bytes=128 << 10, tail_bytes=128 << 10)


def in_memory(metadata: Mapping[str, Any], objects: Mapping[str, bytes]) -> Any:
    """zarr-python's view of an array with this metadata and these objects."""
    import zarr
    from zarr.core.buffer.cpu import Buffer

    contents = {"zarr.json" if metadata["zarr_format"] == 3 else ".zarray": json.dumps(metadata).encode(), **objects}
    store = zarr.storage.MemoryStore({key: Buffer.from_bytes(content) for key, content in contents.items()})
    return zarr.open_array(store, mode="r", zarr_format=metadata["zarr_format"])


def _tidied(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Without attributes, and with the slips of early writers put right."""
    tidy = {key: value for key, value in metadata.items() if key != "attributes"}
    fill = tidy.get("fill_value")
    if isinstance(fill, str) and fill.removeprefix("-").replace(".", "", 1).isdecimal():
        tidy["fill_value"] = json.loads(fill.lstrip("0") or "0") if fill.isdecimal() else float(fill)
    return {"filters": None, "fill_value": None, **tidy} if tidy.get("zarr_format") == 2 else tidy


@dataclass(frozen=True)
class ZarrArray(StoredArray):
    store: Store
    key: str
    metadata: dict[str, Any]
    sharding: Sharding | None

    @classmethod
    def of(cls, store: Store, key: str, metadata: Mapping[str, Any], numeric: bool = True) -> ZarrArray:
        name = store.label(key)
        metadata = _tidied(metadata)
        if "pickle" in json.dumps([metadata.get(key) for key in ("compressor", "filters", "codecs")]).lower():
            raise JobError(f"{name} is encoded with pickle, which could run any code.", "Save it with another codec.")
        try:
            if unknown := codecs.first_unknown(metadata):
                raise JobError(
                    f"{name} is encoded with the codec {unknown}, which isn't installed.",
                    "Install the package that provides it, here and on the workers, or save the array with another "
                    "codec.",
                )
            with warnings.catch_warnings(action="ignore"):
                view = in_memory(metadata, {})
            shape = tuple(view.shape)
            dtype = view.dtype
            chunks = tuple(view.shards or view.chunks)
            sharding = None
            if numeric and dtype.kind not in "biufc":
                raise JobError(
                    f"{name} holds {metadata.get('data_type') or dtype}, not numbers.", "Choose a numeric array."
                )
            first, settings = codecs.named(metadata["codecs"][0]) if "codecs" in metadata else ("", {})
            if first == "sharding_indexed" and len(metadata["codecs"]) == 1:
                sharding = Sharding.of(chunks, settings)
                chunks = tuple(settings["chunk_shape"]) if sharding else chunks
            if 0 in chunks:
                raise ValueError("a chunk has length 0")
        except HaloconvError:
            raise
        except Exception as error:
            raise JobError(f"{name}: its Zarr metadata can't be used ({error}).", "Check what wrote it.") from None
        fill = 0 if view.fill_value is None or not numeric else view.fill_value.item()
        return cls(
            name, shape, np.dtype(dtype.name) if numeric else dtype, chunks, fill, store, key, metadata, sharding
        )

    def viewed_as(self, dtype: DType) -> Self:
        fill = np.array(self.fill, self.dtype).view(dtype).item()
        metadata = {**self.metadata, "fill_value": None if self.metadata["fill_value"] is None else fill}
        if self.zarr_format == 3:
            metadata["data_type"] = dtype.name
        else:
            metadata["dtype"] = dtype.newbyteorder(np.dtype(metadata["dtype"]).byteorder).str
        return replace(self, dtype=dtype, fill=fill, metadata=metadata)

    @property
    def zarr_format(self) -> int:
        return int(self.metadata["zarr_format"])

    @property
    def objects(self) -> Shape:
        """The shape of a stored object: a shard, or a chunk."""
        return tuple(n * k for n, k in zip(self.chunks, self.sharding.counts)) if self.sharding else self.chunks

    @property
    def chunk_codecs(self) -> list[Any]:
        """Format 3's codecs for one chunk."""
        chain: list[Any] = self.metadata["codecs"]
        return list(codecs.named(chain[0])[1]["codecs"]) if self.sharding else chain

    @property
    def common(self) -> codecs.Compression | None:
        """The whole encoding of a chunk, if it is a common one."""
        return codecs.common_v2(self.metadata) if self.zarr_format == 2 else codecs.common_v3(self.chunk_codecs)

    def codec_list(self) -> list[tuple[str, Mapping[str, Any]]]:
        if self.zarr_format == 3:
            return [codecs.named(codec) for codec in self.chunk_codecs]
        return [(c["id"], c) for c in (*(self.metadata["filters"] or ()), self.metadata.get("compressor")) if c]

    def encoding(self) -> str:
        names = self.common or ", ".join(name for name, _ in self.codec_list()) or "uncompressed"
        return f"Zarr {self.zarr_format}, {names}"

    def paths(self) -> list[str]:
        return [getattr(self.store, "file", self.name)]

    @functools.cached_property
    def key_encoding(self) -> KeyEncoding:
        return KeyEncoding.of(self.metadata)

    def object_key(self, index: Shape) -> str:
        return join(self.key, self.key_encoding.key(index))

    def object_of(self, chunk: Shape) -> Shape:
        """The index of the object that holds a chunk."""
        return tuple(map(operator.floordiv, chunk, self.sharding.counts)) if self.sharding else chunk

    def key_and_position(self, chunk: Shape) -> tuple[str, Shape]:
        """A chunk's object, and its index within a shard."""
        if not self.sharding:
            return self.object_key(chunk), ()
        shard, inner = zip(*map(divmod, chunk, self.sharding.counts))
        return self.object_key(shard), inner

    def chunk_name(self, chunk: Shape) -> str:
        key, inner = self.key_and_position(chunk)
        return f"chunk {list(inner)} of shard {self.store.label(key)}" if inner else f"chunk {self.store.label(key)}"

    def keys_in(self, region: Region) -> list[str]:
        """The keys of the objects that a region touches."""
        return list(map(self.object_key, cells_in(region, self.objects)))

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        grid = ObjectGrid.holding(indices, self.objects)
        entries = self.store.walk(self.key, GridKeys(self.key_encoding, grid))
        return Listing.of(grid, ((self.key_encoding.parse(entry.key) or (), entry) for entry in entries))

    def _check_metadata(self) -> None:
        if self.store.size(join(self.key, "zarr.json" if self.zarr_format == 3 else ".zarray")) is None:
            raise InputError(
                f"A worker on {socket.gethostname()} doesn't find {self.name}.",
                "Keep the input in place, on a file system that all workers share.",
            )

    def check_absent(self, index: Shape) -> None:
        """Raise unless an object that wasn't found may be read as the fill value."""
        key = self.object_key(index)
        self.store.check_absent(key)
        if self.listing is None or not self.listing.has(index):
            return
        if self.listing.newest is not None:
            self._check_metadata()
        raise gone_during_run(self.store.label(key))

    def check_stored_size(self, key: str) -> None:
        """Raise JobError if an object in a zip file would inflate to far more than its values can take."""
        if isinstance(self.store, Archive):
            self.store.check_inflated_size(key, math.prod(self.objects))

    def check_unchanged(self, region: Region) -> None:
        # An object store is not asked again. Its reader notices an object that is gone, and the listing before
        # publishing notices one that was written again.
        if not isinstance(self.store, Folder):
            if self.listing is None and isinstance(self.store, Remote):
                with Chunks(self).blaming(next(self.chunks_in(region))):
                    self._check_metadata()
            return
        listing = self.listing
        chunks = Chunks(self)
        for index, chunk in {self.object_of(chunk): chunk for chunk in self.chunks_in(region)}.items():
            key = self.object_key(index)
            with chunks.blaming(chunk):
                if (entry := self.store.entry(key)) is None:
                    self.check_absent(index)
                elif (
                    listing
                    and listing.newest is not None
                    and (entry.version > listing.newest or not listing.has(index))
                ):
                    raise changed_during_run(self.store.label(key))

    def is_absent(self, region: Region) -> bool:
        return not any(map(Chunks(self).exists, self.chunks_in(region)))

    def first_missing(self, region: Region) -> str | None:
        return next(map(self.chunk_name, itertools.filterfalse(Chunks(self).exists, self.chunks_in(region))), None)

    @property
    def _object_counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.objects))

    def _sampled_keys(self) -> list[str]:
        # Stored fingerprints were made with one object fewer where the array has too many to sample them all.
        has_few = math.prod(self._object_counts) <= _SAMPLED_OBJECTS
        most = _SAMPLED_OBJECTS if has_few else _SAMPLED_OBJECTS - 1
        return [self.object_key(index) for index in spread_over_grid(self._object_counts, most)]

    def identity(self) -> Any:
        keys = self._sampled_keys()
        for key in keys:
            self.check_stored_size(key)
        sample = _SAMPLER.sample(self.store, keys)
        # Sparse arrays may all look alike, so the name must tell them apart.
        is_sparse = 2 * sample.count(None) > len(sample) and math.prod(self._object_counts) > len(sample)
        name = self.name.rpartition("/")[2] if is_sparse else None
        return {"metadata": self.metadata, "sample": sample, "name": name}

    def is_sampled_whole(self) -> bool:
        has_few = math.prod(self._object_counts) <= _SAMPLED_OBJECTS
        return has_few and _SAMPLER.reads_whole(self.store, self._sampled_keys())


class Chunks:
    """Fetches an array's encoded chunks, remembering the indices of recent shards."""

    def __init__(self, array: ZarrArray) -> None:
        self.array = array
        self._indices: Cache[Any] = Cache(16 << 20, lambda table: 200 + getattr(table, "nbytes", 0))

    @contextlib.contextmanager
    def blaming(self, chunk: Shape) -> Iterator[None]:
        """Turn a failure to fetch or decode into an error that names the chunk."""
        try:
            yield
        except (HaloconvError, MemoryError):
            raise
        except Exception as error:
            name = self.array.chunk_name(chunk)
            if isinstance(error, OSError) and error.errno:
                raise InputError(f"Can't read {name}: {error.strerror}.", "Restore access to it.") from error
            raise DamageError(f"The {name} is damaged: {cause_of(error)}", "Restore it from its source.") from error

    def locate(self, chunk: Shape) -> tuple[str, int, int | None] | None:
        """The key and byte range. None if a shard is known to lack the chunk."""
        (key, inner) = self.array.key_and_position(chunk)
        self.array.check_stored_size(key)
        sharding = self.array.sharding
        if not sharding:
            return key, 0, None

        def table() -> Any:
            index = self.array.store.read(key, *sharding.index_range)
            if index is None:
                self.array.check_absent(self.array.object_of(chunk))
                return None
            return sharding.parse(index)

        rows = self._indices.get(key, table)
        offset, length = (ABSENT, 0) if rows is None else rows[inner].tolist()
        return None if offset == ABSENT else (key, offset, offset + length)

    def exists(self, chunk: Shape) -> bool:
        listing = self.array.listing
        if listing and not listing.has(self.array.object_of(chunk)):
            return False
        if listing and not self.array.sharding:
            return True
        with self.blaming(chunk):
            location = self.locate(chunk)
            return location is not None and (location[2] is not None or self.array.store.size(location[0]) is not None)

    def fetch(self, chunk: Shape) -> bytes | None:
        """Call it within `blaming`."""
        if (location := self.locate(chunk)) is None:
            return None
        content = self.array.store.read(*location)
        (_, start, stop) = location
        if stop is not None and len(content or b"") != stop - start:
            raise ValueError("the shard ends before the chunk does")
        if content is None:
            self.array.check_absent(chunk)
        return content
