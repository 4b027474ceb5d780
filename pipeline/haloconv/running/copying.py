"""Copies a finished Zarr store from the hidden store to its path, if either lies in a bucket.

A bucket can't rename. So the copy is written as a job would write that store alone: under a claim, after any old store
has been removed, and with the metadata last. Its claim has no blocks, so a copy that was stopped begins again.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from haloconv.array_io.listing import Listing
from haloconv.array_io.zarr.chunk_keys import GridKeys
from haloconv.base.ordered import ordered_map
from haloconv.outputs.image import Level
from haloconv.outputs.product import Publication
from haloconv.publishing.destination import Destination
from haloconv.publishing.fence import Fence
from haloconv.publishing.lease import Lease
from haloconv.publishing.ledger import Claim
from haloconv.publishing.ranges import Ranges
from haloconv.stores.remote import Remote
from haloconv.stores.store import REQUESTS, WritableStore, join
from haloconv_workers.core.errors import RunError

_BYTES_UNDER_WAY = 256 << 20


class _NoBlocks:
    """The blocks of a copy, for its lease."""

    def grids(self) -> tuple[list[dict[str, Any]], int]:
        return [], 0

    def stale(self, claim: Claim, done: Ranges, changed: frozenset[int]) -> Ranges:
        return Ranges()


def _copy_level(level: Level, listing: Listing, target: WritableStore, durable: bool, tick: Callable[[], None]) -> None:
    """Copy an array's chunks or shards, and check that the copy has those of the audited `listing`."""
    array = level.array
    source = array.store

    def copy(key: str) -> None:
        old, new = join(array.key, key), join(level.node.key, key)
        if isinstance(target, Remote) and target.shares_server_with(source):
            target.copy_object(source.label(old), new)
        elif (content := source.read(old)) is not None:
            target.write(new, content, durable)

    keys = (entry.key for entry in source.walk(array.key, GridKeys(array.key_encoding, listing.grid)))
    threads = min(REQUESTS, max(1, _BYTES_UNDER_WAY * listing.stored // max(1, listing.nbytes)))
    with ThreadPoolExecutor(threads) as pool, contextlib.closing(ordered_map(pool, threads, copy, keys)) as copies:
        for _ in copies:
            tick()
    copied = dataclasses.replace(array, store=target, key=level.node.key).list_objects(list(map(range, array.shape)))
    if copied.stored != listing.stored:
        raise RunError(f"{listing.stored - copied.stored:,} chunks vanished while {target.name} was copied.")


def copy_store(
    publication: Publication,
    target: Destination,
    provenance: dict[str, Any],
    listings: Mapping[str, Listing],
    tick: Callable[[], None],
) -> None:
    """Copy a publication's store to its path, where it replaces any old one. Raises JobError, RunError or OSError."""
    if (lease := Lease.take(target, _NoBlocks(), publication.spec.overwrite, tick)) is None:
        return
    try:
        with Fence(target.store, lease.claim.token).writing():
            for level in (level for output in publication.images for level in output.levels):
                _copy_level(level, listings[level.array.name], target.store, publication.job.run.fsync, tick)
        objects = publication.objects(provenance)
        lease.publish({key.removeprefix(f"{publication.folder}/"): content for key, content in objects.items()})
    finally:
        lease.end()
