"""Finds the user's own modules, reads their source, and imports exactly that source in any process."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import importlib.abc
import importlib.util
import modulefinder
import os
import pkgutil
import site
import sys
import sysconfig
import threading
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

from haloconv.base.compiled_code import nested_code

_OUR_PACKAGES = ("haloconv", "haloconv_workers")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LOADERS_BY_VALUE = {"import_module", "__import__", "exec", "run_path", "run_module", "spec_from_file_location"}
"""The functions that run code which is chosen while the program runs."""


def _top_level(name: str) -> str:
    return name.partition(".")[0]


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def _is_installed_path(path: str) -> bool:
    return path.startswith(_library_folders()) or bool(_PACKAGE_FOLDERS & set(Path(path).parts))


def _is_installed(spec: ModuleSpec) -> bool:
    """Tell if a module is part of Python or of an installed package. An editable install is the user's own."""
    paths = [spec.origin] if spec.has_location and spec.origin else list(spec.submodule_search_locations or ())
    return all(map(_is_installed_path, paths))


def _find_in(folders: Iterable[str], name: str) -> ModuleSpec | None:
    finders = filter(None, map(pkgutil.get_importer, folders))
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)


def imported_names(code: types.CodeType, package: str) -> set[str]:
    """What the import statements in some code may load, with the packages above. `package` is the code's own."""
    names = set()
    for inner in nested_code(code):
        details: Any
        for kind, details in modulefinder.ModuleFinder().scan_opcodes(inner):
            if kind != "store":
                level = details[0] if kind == "relative_import" else 0
                members, name = details[-2:]
                with contextlib.suppress(ImportError):
                    module = importlib.util.resolve_name("." * level + name, package)
                    names |= {module, *(f"{module}.{member}" for member in members or ())}
    return {parent for name in names for parent in with_packages(name)}


def with_packages(name: str) -> list[str]:
    """A module's name, and the names of the packages that hold it."""
    return [name.rsplit(".", count)[0] for count in range(name.count(".") + 1)]


def chooses_code_as_it_runs(code: types.CodeType) -> bool:
    """Tell if a function may load code that its import statements don't name."""
    names = {name for inner in nested_code(code) for name in inner.co_names}
    changes_search_path = {"sys", "path"} <= names and bool({"insert", "append"} & names)
    return changes_search_path or bool(_LOADERS_BY_VALUE & names)


class Module(NamedTuple):
    """One of the user's modules, as it was when it was read."""

    name: str
    file: str | None
    """The module's file. None for a package without `__init__.py`."""
    content: bytes
    folders: tuple[str, ...] | None
    """Where a package's modules lie. None for a plain module."""

    @property
    def is_source(self) -> bool:
        return self.file is None or self.file.endswith(".py")

    @property
    def package(self) -> str:
        return self.name.rpartition(".")[0] if self.folders is None else self.name


class Analysis(NamedTuple):
    digest: str
    """A digest of the module's syntax, so that comments and layout don't count."""
    imports: frozenset[str]
    chooses_code: bool


@functools.lru_cache(maxsize=1024)
def analysed(module: Module) -> Analysis:
    """What a module's source says. An extension module, or source that doesn't compile, counts by its bytes."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        if module.is_source:
            tree = ast.parse(module.content)
            code = compile(tree, module.name, "exec", dont_inherit=True)
            digest = hashlib.sha256(ast.dump(tree).encode()).hexdigest()
            return Analysis(digest, frozenset(imported_names(code, module.package)), chooses_code_as_it_runs(code))
    return Analysis(hashlib.sha256(module.content).hexdigest(), frozenset(), False)


class UserModules:
    """Looks for the user's modules without importing any, first in the job's folder. It reads each file once."""

    def __init__(self, job_folder: str | None) -> None:
        self._job_folders = [job_folder] if job_folder else []
        self._found: dict[str, Module | None] = {}
        importlib.invalidate_caches()

    def is_beside_job(self, name: str) -> bool:
        spec = _find_in(self._job_folders, _top_level(name))
        # As in Python, a folder without __init__.py gives way to a module of its name anywhere else.
        return spec is not None and (spec.has_location or not getattr(self._elsewhere(spec.name), "has_location", 0))

    @staticmethod
    def _elsewhere(name: str) -> ModuleSpec | None:
        with contextlib.suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)
        return None

    def _spec(self, name: str) -> ModuleSpec | None:
        if package_name := name.rpartition(".")[0]:
            package = self.find(package_name)
            return _find_in(package.folders or (), name) if package else None
        if name in (*_OUR_PACKAGES, "__main__", ""):
            return None
        return _find_in(self._job_folders, name) if self.is_beside_job(name) else self._elsewhere(name)

    def _read(self, name: str) -> Module | None:
        spec = self._spec(name)
        if spec is None or _is_installed(spec):
            return None
        file = spec.origin if spec.has_location else None
        # The loader also reads from a zip file.
        read = getattr(spec.loader, "get_data", lambda path: Path(path).read_bytes())
        folders = spec.submodule_search_locations
        return Module(name, file, read(file) if file else b"", None if folders is None else tuple(folders))

    def find(self, name: str) -> Module | None:
        """The user's module of this name, or None if the name is a library's or unknown. Raises OSError."""
        if name not in self._found:
            self._found[name] = self._read(name)
        return self._found[name]

    def is_users(self, name: str) -> bool:
        """Tell if a module is the user's. A script or a notebook is, although no import would find it."""
        if name == "__main__" or name not in sys.modules or self.find(name):
            return True
        if _top_level(name) in _OUR_PACKAGES:
            return False
        if isinstance(file := getattr(sys.modules[name], "__file__", None), str) and os.path.isabs(file):
            return not _is_installed_path(file)
        return "." not in name and getattr(sys.modules[name], "__spec__", None) is None

    def with_imports(self, names: Iterable[str]) -> dict[str, Module]:
        """The user's modules among these names, and all of the user's that those import in turn."""
        modules: dict[str, Module] = {}
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in modules and (module := self.find(name)):
                modules[name] = module
                waiting += [*with_packages(name), *analysed(module).imports]
        return modules


class Importer(importlib.abc.MetaPathFinder):
    """Makes `import` give these modules for a while, whatever else has their names in this process or on its disk."""

    _turn = threading.Condition()
    _active: Importer | None = None
    _users = 0

    def __init__(self, modules: Mapping[str, Module], loaded: Mapping[str, types.ModuleType]) -> None:
        self._modules = dict(modules)
        self.loaded = dict(loaded)
        """The modules that have been imported so far."""
        self._hidden: dict[str, types.ModuleType] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = self._modules.get(name)
        if module is None:
            return None
        if module.file and not module.is_source:
            return importlib.util.spec_from_file_location(name, module.file)
        spec = ModuleSpec(name, _SourceLoader(module), origin=module.file)
        spec.has_location = module.file is not None
        spec.submodule_search_locations = None if module.folders is None else list(module.folders)
        return spec

    def _exchange(self, incoming: Mapping[str, types.ModuleType]) -> dict[str, types.ModuleType]:
        """Put modules in `sys.modules`, and return those of the same packages that were there."""
        packages = set(map(_top_level, self._modules))
        outgoing = {name: sys.modules.pop(name) for name in list(sys.modules) if _top_level(name) in packages}
        sys.modules.update(incoming)
        return outgoing

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Threads share one importer, and wait while another is active, since a process has one `sys.modules`."""
        with Importer._turn:
            Importer._turn.wait_for(lambda: Importer._active in (None, self))
            if Importer._active is None:
                Importer._active = self
                self._hidden = self._exchange(self.loaded)
                sys.meta_path.insert(0, self)
            Importer._users += 1
        try:
            yield
        finally:
            with Importer._turn:
                Importer._users -= 1
                if not Importer._users:
                    sys.meta_path.remove(self)
                    self.loaded = self._exchange(self._hidden)
                    Importer._active = None
                    Importer._turn.notify_all()


class _SourceLoader(importlib.abc.Loader):
    """Runs the source that was read. Cached bytecode would hide an edit within the same second."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def exec_module(self, module: types.ModuleType) -> None:
        file = self._module.file or self._module.name
        exec(compile(self._module.content, file, "exec", dont_inherit=True), vars(module))
