"""Several images in one job: variables, series, or the files that a pattern matches. Raises JobError."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from haloconv.base import limits, patterns
from haloconv.base.urls import redacted
from haloconv.inputs.model.image import Dataset
from haloconv.stores.store import join
from haloconv_workers.core.errors import JobError

NamedBy = Literal["file", "variable", "series"]


@dataclass(frozen=True)
class Collection(Dataset):
    """Its images are those of its members, in order.

    An image's key is its member's name. Where a member has several images, their own keys follow after a slash.
    """

    members: Mapping[str, Dataset] = field(default_factory=dict)
    """By name, each as a job that asked for it alone would have opened it."""
    named_by: NamedBy = "file"


def collect(members: Mapping[str, Dataset], named_by: NamedBy, root: str) -> Collection:
    datasets = list(members.values())
    images = tuple(
        dataclasses.replace(image, key=join(name, image.key) if len(member.images) > 1 else name)
        for name, member in members.items()
        for image in member.images
    )
    return Collection(
        ", ".join(dict.fromkeys(member.kind for member in datasets)),
        images,
        root,
        is_xarray_store=named_by == "variable" and all(member.is_xarray_store for member in datasets),
        notes=tuple(dict.fromkeys(note for member in datasets for note in member.notes)),
        chosen_by=datasets[0].chosen_by,
        members=members,
        named_by=named_by,
    )


def files_by_stem(path: str) -> dict[str, str]:
    """What a pattern matches, or else the path itself."""
    paths = patterns.expand(path) if patterns.is_pattern(path) else [path]
    if len(paths) > limits.IMAGES:
        raise JobError(f"{path} matches {len(paths):,} files, over the limit of {limits.IMAGES:,}.", "Match fewer.")
    by_stem: dict[str, str] = {}
    # Some file systems ignore case.
    by_folded_stem: dict[str, str] = {}
    for found in paths:
        stem = patterns.stem(redacted(found))
        if (other := by_folded_stem.setdefault(stem.casefold(), found)) != found:
            raise JobError(
                f'{other} and {found} would both be written as "{stem}".', "Rename one, or match them in separate jobs."
            )
        by_stem[stem] = found
    return by_stem


def variables_by_name(variables: Sequence[str]) -> dict[str, str]:
    """A variable in a group is named without the group, unless that would give two the same name."""
    paths = [variable.strip("/") for variable in variables]
    for names in ([path.rpartition("/")[2] for path in paths], [path.replace("/", "_") for path in paths]):
        if len(set(names)) == len(paths):
            return dict(zip(names, paths))
    raise JobError("two of these variables have the same name.", "List each once.")
