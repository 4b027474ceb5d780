"""Refuses an output that overlaps anything that its job reads."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from haloconv.base.urls import is_url
from haloconv.job.model import Job
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError

Source = tuple[str, str]
"""Something that a job reads: its role in words, and its path."""


def _contains(outer: str, inner: str) -> bool:
    if is_url(outer) or is_url(inner):
        outer, inner = (re.sub("/+", "/", url).replace("gcs:", "gs:", 1).rstrip("/") for url in (outer, inner))
        return f"{inner}/".startswith(f"{outer}/")
    # Comparing the folders themselves also sees through bind mounts, and file systems that ignore case.
    real = Path(os.path.realpath(inner))
    above = filter(os.path.exists, (real, *real.parents, *Path(inner).parents))
    return os.path.exists(outer) and any(os.path.samefile(outer, path) for path in above)


def _check(job: Job, store: Store, role: str, path: str) -> None:
    if _contains(store.name, path) or _contains(path, store.name):
        raise JobError(f"{job.place('output')}: {store.name} overlaps {role}, {path}. Choose a path apart from it.")


def check_apart(job: Job, store: Store, sources: Iterable[Source]) -> None:
    """Refuse an output that is, holds or lies in a source."""
    for role, path in sources:
        _check(job, store, role, path)


def _links(root: str, most: int | None) -> Iterator[str]:
    """The symbolic links at any depth in a folder, also those behind other links."""
    seen = {os.path.realpath(root)}
    pending = [root] if os.path.isdir(root) else []
    looked_at = 0
    while pending and (most is None or looked_at < most):
        with os.scandir(pending.pop()) as items:
            for item in items:
                looked_at += 1
                if item.is_symlink():
                    yield item.path
                    if item.is_dir() and (target := os.path.realpath(item.path)) not in seen:
                        seen.add(target)
                        pending.append(item.path)
                elif item.is_dir() and os.access(item.path, os.R_OK):
                    pending.append(item.path)


def check_links(job: Job, store: Store, sources: Iterable[Source], most: int | None) -> None:
    """Before anything is removed: refuse an output that a link inside a source leads into."""
    if store.local_path() is None:
        return
    roles = {path: role for role, path in sources if not is_url(path)}
    for path, role in roles.items():
        if roles.keys().isdisjoint(map(str, Path(path).parents)):
            for link in _links(path, most):
                _check(job, store, f"{role}, through a link", link)
