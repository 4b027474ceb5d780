"""Refuses an output that overlaps anything that its job reads."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from haloconv.base import patterns
from haloconv.base.urls import is_url
from haloconv.inputs.model.reads import Read
from haloconv.job.model import Job
from haloconv.stores.store import Store
from haloconv_workers.core.errors import JobError


def _identity(path: str) -> Hashable | None:
    """A key for the file or folder at a path, or None if nothing is there.

    All its paths have the same key, also through links and bind mounts, and where a file system ignores case.
    """
    if is_url(path):
        return re.sub("/+", "/", path).replace("gcs:", "gs:", 1).rstrip("/")
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _enclosing(path: str) -> set[Hashable]:
    """The identities of a path and of every folder above it."""
    if is_url(path):
        url = Path(str(_identity(path)))
        return set(map(str, (url, *url.parents)))
    real = Path(os.path.realpath(path))
    return {_identity(str(folder)) for folder in (real, *real.parents, *Path(path).parents)} - {None}


def _roles(reads: Iterable[Read]) -> dict[str, str]:
    """Each path that a job reads, with words for what it is to the job, such as "the input"."""
    roles: dict[str, str] = {}
    for read in reads:
        for path in read.paths:
            roles.setdefault(path, read.role)
    return roles


def check_paths_apart(job: Job, outputs: Iterable[str], reads: Iterable[Read]) -> None:
    """Refuse an output that is, holds or lies in a source, or that a source's pattern would match.

    The time grows with the number of outputs plus that of sources.
    """
    outputs = list(outputs)
    output_at = {identity: output for output in outputs if (identity := _identity(output))}
    output_within = {identity: output for output in outputs for identity in _enclosing(output)}
    enclosing_folder = functools.cache(_enclosing)
    for path, role in _roles(reads).items():
        around = _enclosing(path) if is_url(path) or os.path.islink(path) else enclosing_folder(os.path.dirname(path))
        overlapping = [output_within.get(_identity(path)), *map(output_at.get, around)]
        if output := next(filter(None, overlapping), None):
            raise JobError(f"{output} overlaps {role}, {path}.", "Choose a path apart from it.", job.where("output"))
        if patterns.is_pattern(path):
            _check_unmatched(job, outputs, role, path)


def _check_unmatched(job: Job, outputs: Iterable[str], role: str, pattern: str) -> None:
    for output in outputs:
        if not is_url(output) and patterns.would_match(pattern, output):
            raise JobError(
                f"{output} would become part of {role}, {pattern}.", "Write to another folder.", job.where("output")
            )


def check_replaceable(job: Job, output: str, reads: Iterable[Read]) -> None:
    """Refuse to replace a readable output while the job has an array whose sources can't be seen."""
    for read in reads:
        if read.unseen and not read.is_code:
            remedy = f"list all that it reads in {read.key}.reads" if read.image else "give it as a NumPy array"
            raise JobError(
                f"{output} exists, and {read.role} may read it, since {read.unseen}.",
                f"Even overwrite won't replace it: choose another path, remove it yourself, or {remedy}.",
                job.where("output"),
            )


def _links(root: str, most: int | None) -> Iterator[str]:
    """The symbolic links at any depth in a folder, also those behind other links, in about `most` entries."""
    seen = {os.path.realpath(root)}
    pending = [root]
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


def check_links(job: Job, store: Store, reads: Iterable[Read], most: int | None) -> None:
    """Refuse an output that a link inside a source leads into. Call this before anything is removed."""
    if store.local_path() is None:
        return
    roles = {path: role for path, role in _roles(reads).items() if not is_url(path) and os.path.isdir(path)}
    for path, role in roles.items():
        if roles.keys().isdisjoint(map(str, Path(path).parents)):
            links = Read("", f"{role}, through a link", tuple(_links(path, most)))
            check_paths_apart(job, [store.name], [links])
