"""Imports a user's function, says what its code is, and sends it to workers as it is here."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import pickle
import re
import sys
import traceback
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from haloconv.base.urls import with_urls_redacted
from haloconv.inputs.inventory import digest
from haloconv.steps.user_modules import Importer, Module, UserModules, analysed
from haloconv.steps.user_pickles import ValueSurvey, pickled
from haloconv.stores.store import Unlistable
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_SHORTEST_SECRET = 4
"""Shorter text in a function's arguments stays in messages, where hiding it would garble ordinary words."""


class NamedFunction(NamedTuple):
    text: str
    """The function's name, as `module:name`."""
    folder: str
    """The folder in which the function's module is looked for first."""

    def __str__(self) -> str:
        return self.text


def callable_name(function: Any) -> str:
    named = function.func if isinstance(function, functools.partial) else function
    return str(getattr(named, "__name__", type(named).__name__))


@contextlib.contextmanager
def _searching(folder: str) -> Iterator[None]:
    """Let imports by a computed name find the modules in a folder, and forget those modules afterwards."""
    before = set(sys.modules)
    wrote_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        sys.dont_write_bytecode = wrote_bytecode
        for name in set(sys.modules) - before:
            stem = os.path.join(folder, name.partition(".")[0])
            if (getattr(sys.modules[name], "__file__", None) or "").startswith((f"{stem}.py", f"{stem}{os.sep}")):
                del sys.modules[name]


def _import(named: NamedFunction, modules: UserModules) -> tuple[Callable[..., Any], dict[str, types.ModuleType]]:
    """The function, and the modules beside the job that were loaded for it. Those are read anew each time."""
    module_name, _, name = named.text.partition(":")
    try:
        needed = modules.with_imports([module_name])
        importer = Importer({key: module for key, module in needed.items() if modules.is_beside_job(key)}, {})
        with _searching(named.folder), importer.active():
            found = functools.reduce(getattr, name.split("."), importlib.import_module(module_name))
    except (Exception, SystemExit) as error:
        raise JobError(
            f"{named.text} can't be imported ({type(error).__name__}: {error}).",
            f"Install its module, or put that in {named.folder}.",
        ) from error
    if not callable(found):
        raise JobError(f"{named.text} is not a function.", "Name one.")
    return found, importer.loaded


def _installed_source(function: Any, modules: UserModules) -> str | None:
    """A digest of the file that defines an installed function. Other installed code counts only by its name."""
    defined = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    with contextlib.suppress(TypeError, OSError):
        if not modules.is_users(str(getattr(defined, "__module__", None))):
            return hashlib.sha256(Path(inspect.getfile(defined)).read_bytes()).hexdigest()
    return None


def _live_modules(names: Iterable[str], modules: UserModules) -> dict[str, types.ModuleType]:
    """The named modules that this process has imported and can pickle. Workers import the others afresh."""
    live = {}
    for name in sys.modules.keys() & set(names):
        with contextlib.suppress(Exception):
            pickled(sys.modules[name], modules)
            live[name] = sys.modules[name]
    return live


def _data_files(values: Any) -> tuple[tuple[str, ...], list[str] | None]:
    """The paths of the files and stores that some values lead to, and their states if all can be looked at."""
    # Imported here, since a job without a function has no use for Dask's arrays.
    from haloconv.array_io.python.array import source_paths, source_state
    from haloconv.array_io.python.sources import find_sources

    sources = find_sources(values)
    paths = tuple(source_paths(sources))
    try:
        return paths, list(map(source_state, sources.locations))
    except (OSError, Unlistable):
        return paths, None


def _texts_in(argument: Any) -> Iterator[str]:
    if isinstance(argument, str) and len(argument) >= _SHORTEST_SECRET:
        yield argument
    elif isinstance(argument, Mapping | list | tuple):
        for item in argument.values() if isinstance(argument, Mapping) else argument:
            yield from _texts_in(item)


def _without_secrets(message: str, arguments: Mapping[str, Any]) -> str:
    """A message with `<key>` in place of each text from a function's arguments."""
    keys = {
        form: key for key, item in arguments.items() for text in _texts_in(item) for form in (text, repr(text)[1:-1])
    }
    if keys:
        pattern = "|".join(map(re.escape, sorted(keys, key=len, reverse=True)))
        message = re.sub(pattern, lambda found: f"<{keys[found[0]]}>", message)
    return with_urls_redacted(message)


class _Call:
    """What a worker gets: a function with its arguments, and the modules that it imports when it is called."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        sources: Mapping[str, Module],
        loaded: Mapping[str, types.ModuleType],
    ) -> None:
        self._function = function
        self._arguments = arguments
        self._importer = Importer(sources, loaded) if sources else None

    def __call__(self, values: Array) -> Array:
        try:
            with self._importer.active() if self._importer else contextlib.nullcontext():
                return self._function(values, **self._arguments)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            report = "".join(traceback.format_exception(error))
            if _without_secrets(report, self._arguments) == report:
                raise
            # The stand-in keeps the error's name and traceback, and leaves out its causes.
            kind = type(type(error).__name__, (Exception,), {})
            stand_in = kind(_without_secrets(str(error), self._arguments)).with_traceback(error.__traceback__)
        raise stand_in


class UserFunction:
    """A function with its arguments. Workers get the user's own modules with it, and need not have them.

    Raises JobError if a named function can't be imported.
    """

    def __init__(self, call: NamedFunction | Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._modules = UserModules(call.folder if isinstance(call, NamedFunction) else None)
        self.function, loaded = _import(call, self._modules) if isinstance(call, NamedFunction) else (call, {})
        self.arguments = dict(arguments)
        self.unseen: str | None = None
        """Why part of the code can't be inspected, if so. The digest then can't show that the code is unchanged."""
        survey = ValueSurvey(self._modules)
        try:
            survey.dump((self.function, self.arguments))
            imported_later = self._modules.with_imports(survey.imports)
            if not isinstance(call, NamedFunction):
                loaded = _live_modules(imported_later, self._modules)
            # A module that has been imported may have been changed since, so workers get it as it is now.
            loaded = {name: loaded[name] for name in sorted(loaded) if name in imported_later}
            survey.dump(loaded)
            used = self._modules.with_imports([*survey.module_names, *survey.imports])
        except Exception as error:
            # The array functions can still call a function that can't be pickled.
            self.unseen = f"it can't be inspected ({type(error).__name__})"
            survey.hash.update(uuid.uuid4().bytes)
            imported_later = used = self._modules.with_imports(loaded)
        choosing = [
            *survey.choosing,
            *(name for name, module in imported_later.items() if analysed(module).chooses_code),
        ]
        if choosing:
            self.unseen = f"{choosing[0]} chooses what code to load while it runs"

        sources = {name: analysed(module).digest for name, module in used.items()}
        self.data_paths, data_state = _data_files([self.arguments, survey.references])
        """The files and stores that the function or its arguments name or hold."""
        if data_state is None:
            self.unseen = "it names a file or store that can't be read or listed"
        installed = _installed_source(self.function, self._modules)
        self.digest = digest([survey.hash.hexdigest(), sources, installed, data_state])
        """A digest of the user's modules, the function, its arguments, and the states of `data_paths`."""
        self.files = tuple(sorted(module.file for module in used.values() if module.file))
        """The files of the user's modules that the digest covers."""
        self.imports_when_called = bool(imported_later)
        """True if the function has an import statement for one of the user's modules."""
        self._parts = (self.function, self.arguments, imported_later, loaded)
        # In this process, a callable from Python finds the modules that its program has loaded.
        self._call = _Call(*self._parts) if isinstance(call, NamedFunction) else _Call(call, arguments, {}, {})

    def __call__(self, values: Array) -> Array:
        return self._call(values)

    @functools.cached_property
    def _pickled(self) -> bytes:
        """The pickle is made once, so that every worker gets the same, whatever the program changes later."""
        return pickled(_Call(*self._parts), self._modules)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Received, (self._pickled,)


class _Received:
    """A function that was sent to another process. It is passed on as it came, and loaded only where it is called."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    @functools.cached_property
    def _call(self) -> _Call:
        call: _Call = pickle.loads(self._content)
        return call

    def __call__(self, values: Array) -> Array:
        return self._call(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Received, (self._content,)
