"""Finds the files and stores that an array from Python reads, or says why they can't all be seen.

Pickle walks through all that the array holds. A well-known library reads only the paths that it is given, so each text
that names a file is a source. Any other code may put a path together as it runs. The sources are then unseen, unless
that code is a plain function that only computes.
"""

from __future__ import annotations

import contextlib
import dis
import hashlib
import os
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import zarr

from haloconv.base import patterns
from haloconv.base.compiled_code import nested_code
from haloconv.base.python_arrays import Location, mapped_file, zarr_location
from haloconv.base.urls import is_url, redacted

_MARKS_OF_A_STORE = ("zarr.json", ".zarray", ".zgroup", "attributes.json")
_LONGEST_PATH = 4096

_COMPUTING_PACKAGES = frozenset(
    {"builtins", "collections", "copyreg", "functools", "itertools", "math", "operator", "_operator", "types"}
    | {"cupy", "cupyx", "numpy", "scipy", "skimage"}
)
"""A user's function may call these packages, apart from their readers, and still count as one that only computes."""
_KNOWN_PACKAGES = _COMPUTING_PACKAGES | frozenset(
    {"cftime", "cytoolz", "datetime", "enum", "pandas", "toolz", "uuid", "haloconv", "haloconv_workers"}
    | {"dask", "dask_image", "distributed", "numcodecs", "xarray", "zarr"}
    | {"astropy", "h5netcdf", "h5py", "imagecodecs", "imageio", "mrcfile", "netCDF4", "pims", "tifffile"}
)
"""These packages read only the files that they are given."""

_READER = re.compile(r"load|(?<![hp])read|open(?!ing)|(?<!pro)file|memmap|genfrom|fromregex|DataSource|^io$")
"""It matches the names of the functions with which the known packages read files."""
_REFLECTION = re.compile(r"^(eval|exec|getattr|attrgetter|methodcaller|globals|vars|ctypeslib|__\w+__)$")
"""It matches the names with which a function can reach a reader without naming it."""


class PythonSources(NamedTuple):
    """What an array from Python reads."""

    locations: tuple[Location, ...]
    """The files, folders and stores, in the order of their paths."""
    mentioned: tuple[str, ...]
    """The patterns and URLs that the array names. No output may overlap them, but they are not listed."""
    unseen: str | None
    """Why the array may read more than this, as a clause."""
    unguarded: str | None
    """Why a missing chunk might go unnoticed, as a clause. Only reads through zarr-python's arrays can be watched."""
    held: str | None
    """A digest of the values in memory and of the user's functions, which the name of a Dask array may not cover."""
    named_files: frozenset[str]
    """The paths among the locations that the array holds as text, and that are files."""
    zarr_paths: frozenset[str]
    """The paths among the locations that it reads only through zarr-python's arrays."""


def is_store(path: str) -> bool:
    return os.path.isdir(path) and any(os.path.isfile(os.path.join(path, mark)) for mark in _MARKS_OF_A_STORE)


def _captured(function: types.FunctionType) -> list[Any]:
    """The values that a function carries along: its defaults, and the variables of enclosing functions."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        # A variable that has no value yet raises JobError.
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def _module_of(code: Any) -> str:
    if isinstance(code, types.ModuleType):
        return code.__name__
    # A decorator may have copied another function's __module__.
    return str(code.__globals__.get("__name__") if isinstance(code, types.FunctionType) else code.__module__)


def _is_named_callable(value: Any) -> bool:
    """Whether a value is a compiled or a cached function, which pickle saves by its name without showing its class."""
    names = (getattr(value, name, None) for name in ("__module__", "__qualname__", "__name__"))
    return callable(value) and all(isinstance(name, str) for name in names)


class Discard:
    """A file that keeps nothing."""

    def write(self, content: bytes) -> None:
        """Only the walk is wanted, not the pickle."""


class _Walk(cloudpickle.Pickler):  # type: ignore[misc]
    """Collects the texts, the Zarr arrays and the code that a value holds."""

    def __init__(self) -> None:
        super().__init__(Discard())
        self.texts: set[str] = set()
        self.zarr_arrays: dict[str, Location] = {}
        self.digests: set[bytes] = set()
        self.unseen: str | None = None
        self.unguarded: str | None = None
        self.reader: str | None = None
        """The name of a library's function that reads files, if the value holds one."""
        self._visited: dict[tuple[int, bool], Any] = {}
        self._pending: list[tuple[Any, bool]] = []
        self._in_users_code = False

    def through(self, root: Any) -> None:
        self._follow(root)
        while self._pending:
            value, self._in_users_code = self._pending.pop()
            self.clear_memo()
            try:
                self.dump(value)
            except Exception as error:  # each class raises what it likes when it can't be pickled
                self._hide(f"part of it can't be looked into ({error})")

    def persistent_id(self, value: Any) -> bool | None:
        """Pickle shows each object to this method, and looks inside it only if the answer is None."""
        if isinstance(value, str | bytes | os.PathLike):
            self._note_text(value)
            return True
        note: Callable[[Any], None]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            note = self._note_values
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
            note = self._note_code
        elif isinstance(value, zarr.AsyncArray):
            return self._note_zarr_array(value)
        elif type(value).__module__ == "tensorstore":
            note = self._note_tensorstore
        else:
            if _is_named_callable(value):
                self._note_code(value)
            return None
        if (id(value), self._in_users_code) not in self._visited:
            self._visited[id(value), self._in_users_code] = value
            note(value)
        return True

    def _follow(self, value: Any) -> None:
        self._pending.append((value, self._in_users_code))

    def _hide(self, reason: str) -> None:
        self.unseen = self.unseen or reason

    def _note_text(self, value: Any) -> None:
        text = os.fspath(value)
        if len(text) < _LONGEST_PATH:
            self.texts.add(os.path.abspath(os.fsdecode(text)) if isinstance(value, os.PathLike) else os.fsdecode(text))

    def _note_values(self, values: Any) -> None:
        if values.dtype.kind in "SU" or values.dtype.names:
            self._follow(values.tolist())
        elif values.size > 1:
            # Dask's smaller arrays only stand for a type, and are not initialised.
            self.digests.add(hashlib.sha256(np.ascontiguousarray(values).view(np.uint8).data).digest())
        if path := mapped_file(values):
            self.texts.add(path)

    def _note_zarr_array(self, array: Any) -> bool | None:
        if location := zarr_location(array):
            self.zarr_arrays[location.path] = location
            return True
        if array.shards:
            self.unguarded = "it reads shards from a store that has no path"
        return None

    def _note_tensorstore(self, value: Any) -> None:
        if not hasattr(value, "kvstore"):
            return
        if value.kvstore is not None and value.kvstore.url.startswith("file://"):
            self.texts.add(os.path.abspath(value.kvstore.path))
        else:
            self._hide("it has a TensorStore that is not one local folder")

    def _note_code(self, code: Any) -> None:
        module = _module_of(code)
        package = module.partition(".")[0]
        name = code.__name__.rpartition(".")[2]
        if isinstance(code, types.BuiltinFunctionType) and not isinstance(code.__self__, types.ModuleType | None):
            # It is a method of a built-in object, such as a text's `format`.
            self._follow(code.__self__)
        elif package in _KNOWN_PACKAGES:
            if _READER.search(name):
                self.reader = name
            if self._in_users_code and (package not in _COMPUTING_PACKAGES or _READER.search(name)):
                self._hide(f"a function in it uses {name}, which may read any file")
            if isinstance(code, types.FunctionType):
                self._follow(_captured(code))
        elif isinstance(code, types.FunctionType):
            self._note_users_function(code)
        else:
            self._hide(f"it uses {name}, which may read any file")

    def _note_users_function(self, function: types.FunctionType) -> None:
        used = _captured(function)
        for code in nested_code(function.__code__):
            imports = any(instruction.opname == "IMPORT_NAME" for instruction in dis.get_instructions(code))
            if imports or any(_READER.search(name) or _REFLECTION.match(name) for name in code.co_names):
                self._hide(f"its function {function.__name__} may read any file")
            used += [constant for constant in code.co_consts if not isinstance(constant, types.CodeType)]
            used += [function.__globals__[name] for name in code.co_names if name in function.__globals__]
            self.digests.add(hashlib.sha256(repr((code.co_code, code.co_names)).encode()).digest())
        settings = [value for value in used if isinstance(value, int | float | complex | str | np.generic)]
        self.digests.add(hashlib.sha256(repr(settings).encode()).digest())
        self._pending.append((used, True))


def _matches(text: str) -> list[str]:
    """The files that a text matches, if it is a pattern. A bare wildcard is more likely an operator."""
    path = os.path.abspath(text)
    if re.search(r"\w", text) and ("." in text or os.sep in text) and "\n" not in text:
        with contextlib.suppress(ValueError, OSError):
            return patterns.expand(path) if patterns.is_pattern(path) else []
    return []


def _declared(location: Location) -> list[Location]:
    if is_url(location.path) or os.path.exists(location.path):
        return [location]
    return [Location(path, {}) for path in patterns.expand(location.path)]


def find_sources(values: Any, declared: Sequence[Location] | None = None) -> PythonSources:
    """Find what an array reads. `declared` is the user's word for all that its own code reads.

    Raises JobError if a declared path does not exist.
    """
    walk = _Walk()
    walk.through(values)
    unseen = walk.unseen
    paths = set()
    mentioned = set()
    for text in sorted(walk.texts):
        if is_url(text):
            mentioned.add(redacted(text))
            unseen = unseen or f"it names {redacted(text)}, which is not listed"
        elif os.path.isfile(text) or is_store(text):
            paths.add(os.path.abspath(text))
        elif os.path.isdir(text):
            # A bare word may be the name of a folder by chance.
            if os.sep in text and text.strip(f"{os.sep}."):
                unseen = unseen or f"it names the folder {text}, and may read any file there"
        elif matches := _matches(text):
            mentioned.add(os.path.abspath(text))
            paths.update(matches)
    found = {path: Location(path, {}) for path in paths} | walk.zarr_arrays
    if walk.reader and not found:
        unseen = unseen or f"it calls {walk.reader}, and names no file"
    stores = sorted(filter(is_store, paths - walk.zarr_arrays.keys()))
    unguarded = walk.unguarded or unseen or (f"it opens {stores[0]} by its path" if stores else None)
    if declared is not None:
        unseen = None
        found = {match.path: match for location in declared for match in _declared(location)} | found
        mentioned.update(location.path for location in declared if patterns.is_pattern(location.path))
    held = hashlib.sha256(b"".join(sorted(walk.digests))).hexdigest() if walk.digests else None
    locations = tuple(found[path] for path in sorted(found))
    named_files = frozenset(os.path.abspath(text) for text in walk.texts if os.path.isfile(text))
    zarr_paths = frozenset(walk.zarr_arrays.keys() - paths)
    return PythonSources(locations, tuple(sorted(mentioned)), unseen, unguarded, held, named_files, zarr_paths)
