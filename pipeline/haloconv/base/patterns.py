"""Paths with `*`, `?`, `[...]` or `**`, which stand for several files."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from haloconv.base.urls import is_url

_WRAPPERS = (".gz", ".fz", ".zip")
_STORES = (".zarr", ".n5")


def _split(path: str) -> tuple[str, str]:
    """The longest start of an absolute path that exists, and the rest. What exists is never read as a pattern."""
    folder = next(filter(os.path.lexists, (Path(path), *Path(path).parents)))
    return str(folder), path[len(str(folder)) :].lstrip(os.sep)


def is_pattern(path: str) -> bool:
    return not is_url(path) and glob.has_magic(path) and glob.has_magic(_split(path)[1])


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts z2 before z10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def expand(pattern: str) -> list[str]:
    """The matches, in natural order. As in a shell, a wildcard doesn't match a hidden name. Raises ValueError."""
    folder, rest = _split(pattern)
    found = sorted(set(glob.glob(rest, root_dir=folder, recursive=True)), key=natural_key)
    if not found:
        raise ValueError(
            f"{pattern} does not exist, and matches no file. Check the path, which is relative to the job file."
        )
    return [os.path.join(folder, name).rstrip(os.sep) for name in found]


def _names_match(wanted: Sequence[str], names: Sequence[str]) -> bool:
    if not wanted or not names:
        return not wanted and not names
    is_hidden = names[0].startswith(".") and not wanted[0].startswith(".")
    if wanted[0] == "**":
        return _names_match(wanted[1:] or ["*"], names) or (not is_hidden and _names_match(wanted, names[1:]))
    return not is_hidden and fnmatch.fnmatchcase(names[0], wanted[0]) and _names_match(wanted[1:], names[1:])


def would_match(pattern: str, path: str) -> bool:
    """Whether `expand` would find a path, or a folder above it, once that exists."""
    folder, rest = _split(pattern)
    parent, name = os.path.split(path)
    names = Path(os.path.relpath(os.path.join(os.path.realpath(parent), name), os.path.realpath(folder))).parts
    return any(_names_match(Path(rest).parts, names[:count]) for count in range(1, len(names) + 1))


def stem(path: str) -> str:
    """A name without the suffixes of its format: `cells` for `cells.ome.tif`, `m31.r` for `m31.r.fits.gz`."""
    name = Path(path.rpartition("/")[2])
    if name.suffix.lower() in _WRAPPERS:
        name = Path(name.stem)
    if name.suffix.lower() in _STORES or os.path.isfile(path):
        name = Path(name.stem)
    return name.stem if name.suffix.lower() == ".ome" else name.name
