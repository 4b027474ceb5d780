"""Proves what in an output is Zarr data, and removes nothing else. All that deletes an earlier output is here."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from haloconv.array_io.in_place.values_file import VALUES_NAME
from haloconv.array_io.tiles.tile_index import TILES_NAME
from haloconv.array_io.zarr.nodes import read_node
from haloconv.base import limits
from haloconv.base.ordered import ordered_map
from haloconv.publishing import migration
from haloconv.publishing.ledger import DRAFT_SUFFIX, KEYS_PER_REQUEST, Arrays, Claim, not_removed
from haloconv.stores.store import LEDGER, METADATA, REQUESTS, Entry, Store, WritableStore, batched, join
from haloconv_workers.core.errors import JobError

CLUTTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.*|\.nfs\w+")
"""The names of the files that file managers and NFS leave in any folder. They are neither in the way nor removed."""
_FILES_A_THREAD = 32
_CHUNK_KEY = re.compile(r"(?:c[./])?([0-9]+(?:[./][0-9]+)*)")
_OME_XML = re.compile(r"(.*/)?OME/METADATA\.ome\.xml")


class Survey(NamedTuple):
    """What a listing of an output has found."""

    arrays: Arrays
    """The arrays that have metadata or chunks in the output."""
    foreign_key: str | None
    """The key of something that is neither Zarr data nor part of the ledger."""


def _holders(key: str) -> Iterator[tuple[str, int]]:
    """The arrays that could have a chunk with this key."""
    parts = key.split("/")
    for depth in range(len(parts)):
        folder = "/".join(parts[:depth])
        name = "/".join(parts[depth:])
        if name in ("c", "0"):
            yield folder, 0
        if match := _CHUNK_KEY.fullmatch(name):
            yield folder, len(re.split("[./]", match[1]))


def _is_metadata(key: str) -> bool:
    return key.rpartition("/")[2] in METADATA


def _is_values_file(key: str, arrays: Arrays) -> bool:
    """True for the file that takes the values of one of these arrays: in place, or as their moved tiles."""
    folder, _, name = key.rpartition("/")
    if TILES_NAME.fullmatch(name):
        return any(array.startswith(f"{folder}/") for array, _ in arrays)
    return bool(VALUES_NAME.fullmatch(name)) and any((folder, ndim) in arrays for ndim in range(limits.AXES + 2))


def _is_zarr_data(entry: Entry, arrays: Arrays) -> bool:
    """True for metadata and for a chunk of these arrays. False for a link, whose target lies outside the output."""
    key = DRAFT_SUFFIX.sub("", entry.key)
    is_known = _is_metadata(key) or _OME_XML.fullmatch(key) or not arrays.isdisjoint(_holders(key))
    return bool(is_known or _is_values_file(key, arrays)) and not entry.is_link


def _objects(store: Store) -> Iterator[Entry]:
    """The objects of a store, without the ledger and clutter."""
    for entry in store.walk():
        if not entry.key.startswith(f"{LEDGER}/") and not CLUTTER.fullmatch(entry.key.rpartition("/")[2]):
            yield entry


def clutter(store: Store) -> list[str]:
    """The keys of what file managers have left in a store, at any depth."""
    return [entry.key for entry in store.walk() if CLUTTER.fullmatch(entry.key.rpartition("/")[2])]


def first_object(store: Store, folder: str = "") -> str | None:
    """The key of any object but the ledger and clutter, without listing a whole bucket. Empty folders don't count."""
    if store.local_path():
        return next((entry.key for entry in _objects(store)), None)
    for name in store.names(folder):
        key = join(folder, name)
        if key != LEDGER and not CLUTTER.fullmatch(name):
            found = key if store.size(key) is not None else first_object(store, key)
            if found:
                return found
    return None


def survey(store: Store, claim: Claim | None, most: int | None) -> Survey:
    """Find the arrays and any foreign object in an output. With `most`, no more objects than that are looked at."""
    claimed = (claim and claim.arrays) or ()
    arrays = {(key, ndim) for key, ndim in claimed if not key.startswith(f"{LEDGER}/")}
    for entry in itertools.islice(_objects(store), most):
        if _is_metadata(entry.key):
            try:
                node = None if entry.is_link else read_node(store, entry.key.rpartition("/")[0])
            except JobError:
                return Survey(frozenset(), entry.key)
            if node and isinstance(node.metadata.get("shape"), list):
                arrays.add((node.key, len(node.metadata["shape"])))
        elif claim and claim.arrays is None:
            arrays.update(_claimable(entry.key, claim))
    known = frozenset(arrays)
    for entry in itertools.islice(_objects(store), most):
        # A listing that was cut short may have missed the array's metadata.
        if not _is_zarr_data(entry, known) and not (most and _has_metadata(store, entry)):
            return Survey(known, entry.key)
    return Survey(known, None)


def _has_metadata(store: Store, entry: Entry) -> bool:
    folders = () if entry.is_link else _holders(DRAFT_SUFFIX.sub("", entry.key))
    return any(
        (node := read_node(store, folder)) and node.is_array and len(node.metadata["shape"]) == ndim
        for folder, ndim in folders
    )


def _claimable(key: str, claim: Claim) -> list[tuple[str, int]]:
    """The arrays that an object may be a chunk of, under a claim that doesn't name its arrays."""
    holders = _holders(DRAFT_SUFFIX.sub("", key))
    return [(folder, ndim) for folder, ndim in holders if migration.could_be_claimed(ndim, claim.grids)]


def clear(store: WritableStore, arrays: Arrays) -> None:
    """Remove the Zarr data, and check that it is gone. Raises RunError or OSError.

    All metadata goes before any chunk, the root's first, so that nothing opens with chunks missing.
    """

    def zarr_data() -> Iterator[str]:
        return (entry.key for entry in _objects(store) if _is_zarr_data(entry, arrays))

    def check_gone(keys: Iterator[str]) -> None:
        if (left := next(keys, None)) is not None:
            raise not_removed(store, left)

    metadata = sorted(filter(_is_metadata, zarr_data()), key=len)
    for keys in batched(metadata, KEYS_PER_REQUEST):
        store.remove(keys)
        check_gone(key for key in keys if store.size(key) is not None)
    # A file system removes one file for each request, and may wait for its disk or its server each time.
    batches = batched(zarr_data(), _FILES_A_THREAD if store.local_path() else KEYS_PER_REQUEST)
    with ThreadPoolExecutor(REQUESTS) as pool:
        for _ in ordered_map(pool, REQUESTS if store.local_path() else 0, store.remove, batches):
            pass
    check_gone(zarr_data())
    store.remove_empty_folders()
