"""Tells one state of an input from another: by a sample of its content, and by a listing of its objects."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from haloconv.array_io.listing import DIGEST_MODULUS, Listing
from haloconv.base.axes import Axis
from haloconv.base.units import is_in_fingerprints
from haloconv.inputs.image import Dataset, Image
from haloconv.inputs.opening import Sources
from haloconv.stores.store import Unlistable
from haloconv_workers.core.region import Region

_DIGESTS = 1024
_SAMPLED_IMAGES = 8

Needed = Sequence[Sequence[int]]
"""Along each axis of a stored array, the indices that a job reads."""


def digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _recorded(axis: Axis) -> list[str | None]:
    spacing = axis.as_recorded.spacing
    return [axis.name, axis.as_recorded.kind, str(spacing) if spacing and is_in_fingerprints(spacing.unit) else None]


def _described(image: Image, array: Any) -> dict[str, Any]:
    unpack = image.unpack
    return {
        "array": array,
        "key": image.key,
        "axes": list(map(_recorded, image.axes)),
        "selected": [[axis, repr(indices)] for axis, indices in sorted(image.selected.items())],
        "unpack": [[_json_number(value) for value in unpack.nodata], float(unpack.scale), float(unpack.offset)],
        **({"valid": list(map(float, unpack.valid))} if unpack.valid else {}),
    }


def _json_number(value: complex) -> float | str:
    return repr(value) if value.imag else float(value.real)


def _sampling_stride(dataset: Dataset) -> int:
    return max(1, len(dataset.images) // _SAMPLED_IMAGES)


def fingerprint_of(sources: Sources) -> str:
    """The input's part of a job's fingerprint, so its form must not change. Raises OSError."""
    main = _sampled_digest(sources.main)
    return (
        digest([main, {name: _sampled_digest(extra) for name, extra in sources.extras.items()}])
        if sources.extras
        else main
    )


def _sampled_digest(dataset: Dataset) -> str:
    stride = _sampling_stride(dataset)
    return digest(
        [
            _described(image, [image.array.shape, image.array.dtype.name] if i % stride else image.array.identity())
            for i, image in enumerate(dataset.images)
        ]
    )


def is_sampled_whole(sources: Sources) -> bool:
    """Whether the input is so small that its fingerprint covers every byte."""
    return _sampling_stride(sources.main) == 1 and all(image.array.is_sampled_whole() for image in sources.images)


def form_of(sources: Sources) -> str:
    """A digest of all that the fingerprint covers but its sample."""
    arrays = (image.array for image in sources.images)
    forms = (
        [array.shape, array.dtype.name, getattr(array, "metadata", None), getattr(array, "member", None)]
        for array in arrays
    )
    return digest(list(map(_described, sources.images, forms)))


def _folded(digests: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(sum(digests[i::count]) % DIGEST_MODULUS for i in range(min(count, len(digests))))


class InputState(NamedTuple):
    """What a ledger or a provenance records of an input. docs/safety.md has the format."""

    path: str
    form: str
    sizes: tuple[int, ...]
    """Digests of the listing. Group `g`, counted through all images, is summed into entry `g % len(sizes)`."""
    versions: tuple[int, ...]

    @classmethod
    def from_json(cls, document: Any) -> InputState:
        return cls(document["path"], document["form"], tuple(document["sizes"]), tuple(document["versions"]))

    def folded(self, count: int) -> InputState:
        """The same state with at most `count` digests. `count` divides 1024."""
        return self._replace(sizes=_folded(self.sizes, count), versions=_folded(self.versions, count))

    def changes(self, now: InputState, moved: bool) -> set[int]:
        """The entries that differ. A move may have given every object a new time, which then says nothing."""
        now = now.folded(len(self.sizes))
        resized = {i for i, (old, new) in enumerate(zip(self.sizes, now.sizes)) if old != new}
        rewritten = {i for i, (old, new) in enumerate(zip(self.versions, now.versions)) if old != new}
        if moved and all(i in rewritten for i, size in enumerate(self.sizes) if size):
            return resized
        return resized | rewritten

    def distrusting(self, entries: Set[int]) -> InputState:
        """A state in which these entries match no listing."""
        return self._replace(sizes=tuple(-1 if i in entries else size for i, size in enumerate(self.sizes)))


@dataclass(frozen=True)
class Inventory:
    """The listing of all that a job reads."""

    state: InputState
    listings: tuple[Listing | None, ...]
    """The listing of each image, or None if its store can't be listed."""
    first_groups: tuple[int, ...]

    @classmethod
    def take(cls, path: str, sources: Sources, needed: Sequence[Needed]) -> Inventory:
        """Raises OSError."""
        listings: list[Listing | None] = []
        for image, indices in zip(sources.images, needed):
            try:
                listings.append(image.array.list_objects(indices))
            except Unlistable:
                listings.append(None)
        sizes = [listing.sizes if listing else (0,) for listing in listings]
        versions = [listing.versions if listing else (0,) for listing in listings]
        state = InputState(path, form_of(sources), tuple(itertools.chain(*sizes)), tuple(itertools.chain(*versions)))
        return cls(state.folded(_DIGESTS), tuple(listings), (0, *itertools.accumulate(map(len, sizes))))

    @property
    def absent(self) -> int | None:
        """How many of the objects that the job reads are not stored, if that is known."""
        return None if None in self.listings else sum(listing.absent for listing in self.listings if listing)

    def entries_of(self, image: int, region: Region) -> set[int]:
        """The entries of the state that cover a region of an image's stored array."""
        listing = self.listings[image]
        groups = [listing.grid.locate(index)[1] for index in listing.grid.objects_in(region)] if listing else [0]
        return {(self.first_groups[image] + group) % _DIGESTS for group in groups}
