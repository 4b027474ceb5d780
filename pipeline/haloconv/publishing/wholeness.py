"""Decides whether an output is whole, from its headers, sizes and listings. No value is read.

A file passes this check before it is put in place, and every output must pass it to count as finished.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.array_io.zarr.chunk_keys import GridKeys, KeyEncoding
from haloconv.array_io.zarr.nodes import ZarrNode, read_node
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.formats.protocol import ZarrFormat
from haloconv.outputs.product import Publication
from haloconv.publishing.ledger import Arrays
from haloconv.stores.store import Store, Unlistable
from haloconv.stores.stored_file import RequestError, StoredFile
from haloconv_workers.core.errors import JobError

STORED = "stored"
"""The key of a Zarr output's provenance that gives each array's number of stored objects, and their bytes."""


def file_damage(file: StoredFile, file_format: FileFormat) -> str | None:
    """The damage to a file, in words, or None if it holds all that its headers promise."""
    file_format.module()
    try:
        with warnings.catch_warnings(action="ignore"):
            file_format.check_whole(file)
    except (PermissionError, RequestError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        return str(getattr(error, "strerror", None) or error).rstrip(".")
    return None


def stored_objects(publication: Publication, listings: Mapping[str, Listing], with_sizes: bool) -> dict[str, Any]:
    """The provenance's record of a Zarr store that is about to be published. `listings` has its arrays by name."""
    assert isinstance(publication.format, ZarrFormat)
    stored: dict[str, Any] = {}
    for level in (level for output in publication.images for level in output.levels):
        listing = listings[level.array.name]
        stored[level.node.key] = [listing.stored, listing.nbytes if with_sizes else None]
    for key, sizes in publication.format.other_chunk_sizes(publication.images).items():
        stored[key] = [len(sizes), sum(sizes)]
    return stored


def _object_sizes(store: Store, array: ZarrNode) -> tuple[int, int]:
    """The number of an array's stored chunks or shards, and their bytes. Raises Unlistable."""
    metadata = array.metadata
    encoding = KeyEncoding.of(metadata)
    object_shape = metadata.get("chunks") or metadata["chunk_grid"]["configuration"]["chunk_shape"]
    grid = ObjectGrid.holding([range(length) for length in metadata["shape"]], tuple(object_shape))
    count = nbytes = 0
    for entry in store.walk(array.key, GridKeys(encoding, grid)):
        count += 1
        nbytes += entry.size
    return count, nbytes


def _array_damage(store: Store, key: str, count: int, nbytes: int | None) -> str | None:
    name = f"its array {key}" if key else "it"
    array = read_node(store, store.inside(key, "") if key else "")
    if array is None or not array.is_array:
        return f"{name} is missing"
    with contextlib.suppress(Unlistable):
        found_count, found_bytes = _object_sizes(store, array)
        if found_count != count:
            return f"{name} has {found_count:,} chunks or shards, and had {count:,} when it was finished"
        if nbytes is not None and found_bytes != nbytes:
            return f"{name} has {found_bytes:,} bytes of chunks, and had {nbytes:,} when it was finished"
    return None


def store_damage(store: Store, provenance: Mapping[str, Any]) -> str | None:
    """The damage to a published Zarr store, in words, or None if its listing is as its provenance records.

    A provenance before version 3 has no such record. An absent chunk may then be one that holds only the fill value.
    """
    try:
        for key, (count, nbytes) in provenance.get(STORED, {}).items():
            if damage := _array_damage(store, key, count, nbytes):
                return damage
    except (JobError, AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError):
        return "its metadata can't be read"
    return None


def added_arrays(provenance: Mapping[str, Any], arrays: Arrays) -> list[str]:
    """The keys of the arrays in a finished output that haloconv didn't write. It never writes label images."""
    keys = sorted(key for key, ndim in arrays if ndim) if provenance else []
    written = provenance.get(STORED)
    return [
        key for key in keys if (key not in written if isinstance(written, dict) else "labels" in key.split("/")[:-1])
    ]


def damage_refusal(output: str, damage: str, where: str) -> JobError:
    """The error for a damaged output. It is not replaced unasked, since a user's own edit looks the same."""
    return JobError(
        f"{output} is damaged, or was changed after it was written: {damage}.",
        "Remove it, or set output.overwrite to compute it again.",
        where,
    )
