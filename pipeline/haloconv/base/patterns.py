"""Paths with `*`, `?`, `[...]` or `**`, which stand for several files."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from haloconv.base import limits
from haloconv.base.urls import is_url
from haloconv_workers.core.errors import JobError

_WRAPPERS = (".gz", ".bz2", ".fz", ".zip")
_STORES = (".zarr", ".n5")


def _split(path: str) -> tuple[str, str]:
    """Split an absolute path into its longest start that exists, and the rest. Only the rest can be a pattern."""
    folder = next(filter(os.path.lexists, (Path(path), *Path(path).parents)))
    return str(folder), path[len(str(folder)) :].lstrip(os.sep)


def is_pattern(path: str) -> bool:
    return not is_url(path) and glob.has_magic(path) and glob.has_magic(_split(path)[1])


def natural_key(name: str) -> tuple[list[str | int], str]:
    """A key for sorting names by the values of their numbers, so that z2 comes before z10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


class _FolderSearch:
    """Finds the folders that `**` stands for. It follows links, and raises JobError where they would never end."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self._seen: set[tuple[int, int]] = set()

    def add(self, root: str) -> None:
        """Add a folder, and every folder below it that isn't hidden."""
        pending: list[tuple[str, frozenset[tuple[int, int]]]] = [(root, frozenset())]
        while pending:
            folder, ancestors = pending.pop()
            if folder in self.found or not os.path.isdir(folder):
                continue
            status = os.stat(folder)
            inode = status.st_dev, status.st_ino
            if inode in ancestors:
                raise JobError(
                    f"{folder} leads back to a folder above it, so ** would never end.",
                    "Remove that link, or write * for each level of folders.",
                )
            self.found.add(folder)
            self._seen.add(inode)
            if len(self.found) - len(self._seen) > limits.REPEATED_FOLDERS:
                raise JobError(
                    f"links below {root} lead to the same folders more than {limits.REPEATED_FOLDERS:,} times.",
                    "Remove them, or write * for each level of folders.",
                )
            inner_ancestors = ancestors | {inode}
            pending += [(os.path.join(folder, name[:-1]), inner_ancestors) for name in glob.glob("*/", root_dir=folder)]


def _matches(folder: str, parts: Sequence[str]) -> set[str]:
    paths = {folder}
    for part in (*parts, "*") if parts[-1] == "**" else parts:
        if part == "**":
            search = _FolderSearch()
            for path in sorted(paths):
                search.add(path)
            paths = search.found
        else:
            paths = {os.path.join(path, name) for path in paths for name in glob.glob(part, root_dir=path)}
    return paths


def expand(pattern: str) -> list[str]:
    """The paths that match a pattern, in natural order. As in a shell, no wildcard matches a hidden name.

    Raises JobError if nothing matches.
    """
    folder, rest = _split(pattern)
    if not (found := _matches(folder, Path(rest).parts)):
        raise JobError(
            f"{pattern} does not exist, and matches no file.",
            "Check the path. Those in a job file start at its folder.",
        )
    return sorted(found, key=natural_key)


def would_match(pattern: str, path: str) -> bool:
    """Tell whether `expand` would find a path, or a folder above it, once that exists."""
    folder, rest = _split(pattern)
    parent, name = os.path.split(path)
    names = Path(os.path.relpath(os.path.join(os.path.realpath(parent), name), os.path.realpath(folder))).parts
    parts = Path(rest).parts
    # Each count is a number of leading names that the pattern's parts so far can match.
    counts = {0}
    for part in (*parts, "*") if parts[-1:] == ("**",) else parts:
        if part == "**":
            for count in range(len(names)):
                if count in counts and not names[count].startswith("."):
                    counts.add(count + 1)
        else:
            counts = {count + 1 for count in counts if count < len(names) and _name_matches(names[count], part)}
    return any(counts)


def _name_matches(name: str, part: str) -> bool:
    is_hidden = name.startswith(".") and not part.startswith(".")
    return not is_hidden and fnmatch.fnmatchcase(name, part)


def stem(path: str) -> str:
    """A name without the suffixes of its format: `cells` for `cells.ome.tif`, `m31.r` for `m31.r.fits.gz`."""
    name = Path(path.rpartition("/")[2])
    if name.suffix.lower() in _WRAPPERS:
        name = Path(name.stem)
    if name.suffix.lower() in _STORES or os.path.isfile(path):
        name = Path(name.stem)
    return name.stem if name.suffix.lower() == ".ome" else name.name
