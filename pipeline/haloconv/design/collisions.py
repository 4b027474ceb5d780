"""Refuses outputs of one job that would get in each other's way."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.product import Publication
from haloconv_workers.core.errors import JobError


def _real_paths(publication: Publication) -> Iterator[str]:
    """The path of an output and those of its possible sidecars, with links resolved."""
    suffixes = publication.format.sidecar_suffixes if isinstance(publication.format, FileFormat) else ()
    real = os.path.realpath(publication.path)
    return (real + suffix for suffix in ("", *suffixes))


def check_outputs_apart(publications: Sequence[Publication], hidden_stores: Iterable[str]) -> None:
    """Refuse two outputs at one path, and an output that lies inside another or inside a hidden store of the job."""
    owners: dict[str, Publication] = {}
    for publication in publications:
        for path in _real_paths(publication):
            if (other := owners.setdefault(path, publication)) is not publication:
                cause = f"{publication.path} collides with {other.path}, which {other.key} writes."
                raise JobError(cause, "Give each output a path of its own.", publication.where)
    hidden = {os.path.realpath(store): store for store in hidden_stores}
    for publication in publications:
        real = PurePath(os.path.realpath(publication.path))
        for folder in map(str, real.parents):
            if folder in owners:
                cause = f"{publication.path} lies inside {owners[folder].path}, which {owners[folder].key} writes."
                raise JobError(cause, "Put the two side by side.", publication.where)
        if store := next(filter(None, map(hidden.get, map(str, (real, *real.parents)))), None):
            cause = f"{publication.path} lies in {store}, where the job keeps its unfinished blocks."
            raise JobError(cause, "Choose another path.", publication.where)
