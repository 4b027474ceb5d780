"""Tells one state of a job's inputs from another, by the sizes and versions of their objects."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.array_io.array import StoredArray
from haloconv.array_io.files.chunk_files import ChunkFiles
from haloconv.array_io.listing import DIGEST_MODULUS, Listing, ObjectGrid
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.base.json_checks import whole_numbers
from haloconv.inputs.model.reads import Needed, Read
from haloconv.stores.store import REQUESTS, Unlistable
from haloconv_workers.core.region import Region

_DIGESTS = 1024
_MOST_PROBED = 4096
"""A store that can't be listed is asked about each object, if the job reads at most this many of an array."""
_DISTRUSTED = -1


def digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _folded(digests: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(sum(digests[i::count]) % DIGEST_MODULUS for i in range(min(count, len(digests))))


class InputState(NamedTuple):
    """What a ledger or a provenance records of the inputs' objects. docs/ledger.md has the format."""

    path: str
    sizes: tuple[int, ...]
    """Digests of the listing. Group `g`, counted through all images, is summed into entry `g % len(sizes)`."""
    versions: tuple[int, ...]
    unchecked: str | None = None
    """Set if the digests miss part of what the job reads. It is random, so that only the same run can match it."""

    @classmethod
    def from_json(cls, document: Any) -> InputState:
        """Raises LookupError, TypeError or ValueError for a damaged document."""
        sizes, versions = (whole_numbers(document[key], _DISTRUSTED, DIGEST_MODULUS) for key in ("sizes", "versions"))
        if not 0 < len(sizes) == len(versions) <= _DIGESTS or not isinstance(document["path"], str):
            raise ValueError("the state of the input is damaged")
        return cls(document["path"], sizes, versions, document["unchecked"])

    def folded(self, count: int) -> InputState:
        """The same state with at most `count` digests. `count` divides 1024."""
        return self._replace(sizes=_folded(self.sizes, count), versions=_folded(self.versions, count))

    def could_be_copied_to(self, now: InputState) -> bool:
        """Whether the objects have the same sizes and all have other dates, as a plain copy gives them."""
        rewritten = _differing(self.versions, now.versions)
        is_all_rewritten = all(i in rewritten for i, size in enumerate(self.sizes) if size)
        return is_all_rewritten and not _differing(self.sizes, now.sizes)

    def changes(self, now: InputState) -> frozenset[int]:
        """The entries in which an object has been written in any way."""
        return _differing(self.sizes, now.sizes) | _differing(self.versions, now.versions)

    @property
    def distrusted(self) -> frozenset[int]:
        return frozenset(i for i, size in enumerate(self.sizes) if size == _DISTRUSTED)

    def distrusting(self, entries: Set[int]) -> InputState:
        """A state in which these entries match no listing."""
        return self._replace(sizes=tuple(_DISTRUSTED if i in entries else size for i, size in enumerate(self.sizes)))


def _differing(before: Sequence[int], now: Sequence[int]) -> frozenset[int]:
    pairs = itertools.zip_longest(before, _folded(now, len(before)))
    return frozenset(i for i, (old, new) in enumerate(pairs) if old != new)


def _probe(array: StoredArray, needed: Needed) -> Listing | None:
    """A listing that is made by asking for each object's size and ETag or date. None if the store can't give one."""
    grid = ObjectGrid.holding(needed, array.objects)
    if not isinstance(array, ZarrArray | ChunkFiles) or grid.size > _MOST_PROBED:
        return None
    indices = list(itertools.product(*grid.indices))
    keys = list(map(array.object_key if isinstance(array, ZarrArray) else array.key, indices))
    with contextlib.suppress(Unlistable), ThreadPoolExecutor(REQUESTS) as pool:
        entries = pool.map(array.store.describe, keys)
        return Listing.of(grid, ((index, entry) for index, entry in zip(indices, entries) if entry))
    return None


class Evidence:
    """What shows whether one image has changed. Gathering it raises OSError."""

    def __init__(self, read: Read, is_sampled: bool) -> None:
        assert read.image is not None
        self._array = array = read.image.array
        self._is_sampled = is_sampled
        self.listing: Listing | None = None
        """The store's own listing, which readers go by."""
        with contextlib.suppress(Unlistable):
            self.listing = array.list_objects(read.needed)
        self.objects = self.listing or (None if self.is_sampled_whole else _probe(array, read.needed))
        """The store's listing, or else the answers to a request for each object."""
        unlisted = f"{array.name} can't be listed, and has over {_MOST_PROBED:,} objects or no ETags or dates"
        gap = read.unseen if self.objects else unlisted
        self.gap = gap if gap and not self.is_sampled_whole else None
        """Why a change to the image could go unnoticed, as a clause."""

    @functools.cached_property
    def is_sampled_whole(self) -> bool:
        return self._is_sampled and self._array.is_sampled_whole()


@dataclass(frozen=True)
class Inventory:
    """The listing of every image that a job reads."""

    state: InputState
    evidence: tuple[Evidence, ...]
    first_groups: tuple[int, ...]

    @classmethod
    def take(cls, path: str, reads: Sequence[Read], sampled: Sequence[bool], run: str) -> Inventory:
        """`sampled` says which images have a sample, and `run` is this run's random name. Raises OSError."""
        evidence = tuple(map(Evidence, reads, sampled))
        sizes = [found.objects.sizes if found.objects else (0,) for found in evidence]
        versions = [found.objects.versions if found.objects else (0,) for found in evidence]
        unchecked = run if any(found.gap for found in evidence) else None
        state = InputState(path, tuple(itertools.chain(*sizes)), tuple(itertools.chain(*versions)), unchecked)
        return cls(state.folded(_DIGESTS), evidence, (0, *itertools.accumulate(map(len, sizes))))

    @property
    def listings(self) -> tuple[Listing | None, ...]:
        """The listing of each image, or None if its store can't be listed."""
        return tuple(found.listing for found in self.evidence)

    @property
    def is_sampled_whole(self) -> bool:
        """Whether the inputs are so small that the fingerprint covers every byte."""
        return all(found.is_sampled_whole for found in self.evidence)

    @property
    def absent(self) -> int | None:
        """How many of the objects that the job reads are not stored, if that is known."""
        return None if None in self.listings else sum(listing.absent for listing in self.listings if listing)

    def entries_of(self, image: int, region: Region) -> set[int]:
        """The entries of the state that cover a region of an image's stored array."""
        listing = self.evidence[image].objects
        groups = [listing.grid.locate(index)[1] for index in listing.grid.objects_in(region)] if listing else [0]
        return {(self.first_groups[image] + group) % _DIGESTS for group in groups}
