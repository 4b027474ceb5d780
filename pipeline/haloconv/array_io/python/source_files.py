"""Checks the files that an array from Python reads with other code than zarr-python's arrays.

Such reads can't be watched, and checking every file for every chunk would take time that grows with the square of the
input. So after each chunk, a worker checks the files that the chunk's tasks name, and a bounded number of the files
and folders that no task names. Folders come first among those, since a folder shows that any of its files has gone.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from haloconv.array_io.array import changed_during_run, gone_during_run
from haloconv.array_io.python.sources import Discard
from haloconv.array_io.sampling import spread

CHECKED_PATHS = 256
"""The most paths that are checked after one chunk, of those that it names, and again of those that no task names."""
_SEARCHED_OBJECTS = 10_000
"""The search for paths in one chunk's tasks gives up after this many Python objects."""


class _PathState(NamedTuple):
    size: int
    modified: int
    """The time of the last change, in nanoseconds."""
    names: int | None
    """A checksum of the names in a folder. It is None for a file."""


def _state_of(path: str) -> _PathState:
    status = os.stat(path)
    names = zlib.crc32(os.fsencode("/".join(sorted(os.listdir(path))))) if os.path.isdir(path) else None
    return _PathState(status.st_size, status.st_mtime_ns, names)


def _states_of(paths: Iterable[str]) -> dict[str, _PathState]:
    """The state of each path. A broken link has none."""
    states = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            states[path] = _state_of(path)
    return states


def _at_most(count: int, paths: Sequence[str]) -> list[str]:
    """All the paths, or else `count` of them, evenly spread."""
    if len(paths) <= count:
        return list(paths)
    return [paths[number] for number in spread(len(paths), count)] if count > 1 else list(paths[:count])


class SourceStates(NamedTuple):
    """The states that local files and folders had when the run began, by path."""

    named: Mapping[str, _PathState]
    """The files whose paths the array holds."""
    unnamed: Mapping[str, _PathState]
    """A bounded number of the others. They lie in a folder, match a pattern or were declared by the user."""

    @classmethod
    def of(cls, named: Iterable[str], unnamed: Iterable[str]) -> SourceStates:
        """Look at these paths. Each of `unnamed` is a file, or a folder that stands for all that it holds."""
        folders: list[str] = []
        files: list[str] = []
        for path in unnamed:
            if not os.path.isdir(path):
                files.append(path)
            for folder, _, names in os.walk(path):
                folders.append(folder)
                files += [os.path.join(folder, name) for name in names]
        chosen = _at_most(CHECKED_PATHS, sorted(folders))
        chosen += _at_most(CHECKED_PATHS - len(chosen), sorted(files))
        return cls(_states_of(named), _states_of(chosen))


class _TooManyObjects(Exception):
    """The tasks hold more objects than are searched."""


class _PathSearch(cloudpickle.Pickler):  # type: ignore[misc]
    """Collects the known paths that a value holds at any depth."""

    def __init__(self, known: Mapping[str, _PathState]) -> None:
        super().__init__(Discard())
        self.found: set[str] = set()
        self._known = known
        self._objects = 0

    def persistent_id(self, value: Any) -> bool | None:
        """Pickle shows each object to this method, and looks inside it only if the answer is None."""
        self._objects += 1
        if self._objects > _SEARCHED_OBJECTS:
            raise _TooManyObjects
        if isinstance(value, str | bytes | os.PathLike):
            if (path := os.path.abspath(os.fsdecode(value))) in self._known:
                self.found.add(path)
            return True
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            if value.dtype.kind in "SU":
                for text in value.flat:
                    self.persistent_id(text)
            return True
        return None


class SourceChecker:
    """Compares an array's files with their states at the start of the run. It is safe on several threads."""

    def __init__(self, states: SourceStates) -> None:
        self._named = states.named
        self._unnamed = dict(states.unnamed)
        self._sample_of_named = _at_most(CHECKED_PATHS, list(states.named))

    def _named_in(self, recipe: Any) -> list[str]:
        if len(self._named) <= 1:
            return self._sample_of_named
        search = _PathSearch(self._named)
        try:
            search.dump(recipe)
        except Exception:  # besides our own limit, each class raises what it likes when it can't be pickled
            return [*_at_most(CHECKED_PATHS, sorted(search.found)), *self._sample_of_named]
        return _at_most(CHECKED_PATHS, sorted(search.found))

    def _check_path(self, path: str, before: _PathState) -> None:
        try:
            status = os.stat(path)
            if (status.st_size, status.st_mtime_ns) == (before.size, before.modified):
                return
            now = _state_of(path)
        except (FileNotFoundError, NotADirectoryError):
            raise gone_during_run(path) from None
        if before.names is None or now.names != before.names:
            raise changed_during_run(path)
        # A folder's date changes with each lock file, and on a mounted bucket it differs from one host to the next.
        self._unnamed[path] = now

    def check(self, recipe: Any) -> None:
        """Raise InputError if a chunk's files have changed. `recipe` is the tasks or the object that computed it."""
        for path in self._named_in(recipe):
            self._check_path(path, self._named[path])
        for path, state in list(self._unnamed.items()):
            self._check_path(path, state)
