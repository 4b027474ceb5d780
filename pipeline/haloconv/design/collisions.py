"""Refuses outputs of one job that would get in each other's way."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.product import Publication
from haloconv_workers.core.errors import JobError


def _real_paths(publication: Publication) -> Iterator[str]:
    """The path of an output and those of its possible sidecars, with links resolved."""
    suffixes = publication.format.sidecar_suffixes if isinstance(publication.format, FileFormat) else ()
    real = os.path.realpath(publication.path)
    return (real + suffix for suffix in ("", *suffixes))


def check_outputs_apart(publications: Sequence[Publication], hidden_store: str) -> None:
    """Refuse two outputs at one path, and an output that lies inside another or inside the job's hidden store."""
    owners: dict[str, Publication] = {}
    for publication in publications:
        for path in _real_paths(publication):
            if (other := owners.setdefault(path, publication)) is not publication:
                cause = f"{publication.path} collides with {other.path}, which {other.key} writes."
                raise JobError(cause, "Give each output a path of its own.", publication.where)
    hidden = os.path.realpath(hidden_store)
    for publication in publications:
        real = PurePath(os.path.realpath(publication.path))
        for folder in map(str, real.parents):
            if folder in owners:
                cause = f"{publication.path} lies inside {owners[folder].path}, which {owners[folder].key} writes."
                raise JobError(cause, "Put the two side by side.", publication.where)
        if real.is_relative_to(hidden):
            cause = f"{publication.path} lies in {hidden_store}, where the job keeps its unfinished blocks."
            raise JobError(cause, "Choose another path.", publication.where)
