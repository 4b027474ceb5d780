"""Pickles the user's code by value: to send it to workers, and to take a digest of all that is sent."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from haloconv.steps.user_modules import UserModules, chooses_code_as_it_runs, imported_names

_registry_lock = threading.RLock()
"""Guards cloudpickle's one registry of the modules that it pickles by value."""
_CachedFunction = type(functools.cache(len))
_BOOKKEEPING = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__", "__warningregistry__"),
    *("__dict__", "__firstlineno__", "__slotnames__", "__weakref__", "_abc_impl"),
}
"""Attributes of modules and classes that say where they lie, or that Python fills in as it goes."""


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's own functions, classes and modules whole, and installed ones by their names."""

    def __init__(self, modules: UserModules, file: Any) -> None:
        super().__init__(file)
        self._modules = modules
        self._registered = contextlib.ExitStack()
        self.module_names: set[str] = set()
        """The user's modules from which something was pickled."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, types.FunctionType | type | types.ModuleType | _CachedFunction):
            return super().reducer_override(value)
        name = value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)
        if self._modules.is_users(name):
            self.module_names.add(name)
            if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            if isinstance(value, _CachedFunction):
                return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def dump(self, value: Any) -> None:
        with _registry_lock, self._registered:
            super().dump(value)


def pickled(value: Any, modules: UserModules) -> bytes:
    ByValuePickler(modules, file := io.BytesIO()).dump(value)
    return file.getvalue()


def _own_attributes(owner: Any) -> dict[str, Any]:
    return {name: item for name, item in vars(owner).items() if name not in _BOOKKEEPING}


def _may_lead_to_a_file(value: Any) -> bool:
    if isinstance(value, str):
        # A bare word is more likely the name of a variable, whatever files there are.
        return "." in value or os.sep in value
    if isinstance(value, np.ndarray):
        return value.base is not None
    return isinstance(value, os.PathLike) or type(value).__name__ in ("AsyncArray", "TensorStore")


class ValueSurvey(ByValuePickler):
    """Hashes what workers would be sent, without what differs between two processes that run the same code.

    The hash covers what no file shows: closures, the state of objects, and the code of scripts and notebooks.
    """

    def __init__(self, modules: UserModules) -> None:
        self.hash = hashlib.sha256()
        super().__init__(modules, types.SimpleNamespace(write=self.hash.update))
        self.imports: set[str] = set()
        """What the user's functions import when they are called."""
        self.choosing: list[str] = []
        """The user's functions that may load code that no import statement names."""
        self.references: list[Any] = []
        """The values through which the code could reach a file: paths, Zarr arrays, and arrays that may be mapped."""

    def persistent_id(self, value: Any) -> Any:
        if _may_lead_to_a_file(value):
            self.references.append(value)
        # A pickle shows which equal strings are one object, and has the members of a set in an order left to chance.
        if type(value) is str:
            return b"text " + value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return [b"set", *sorted(map(self._digest_of_member, value))]
        return None

    def _digest_of_member(self, member: Any) -> bytes:
        survey = ValueSurvey(self._modules)
        survey.dump(member)
        self.module_names |= survey.module_names
        self.imports |= survey.imports
        self.choosing += survey.choosing
        self.references += survey.references
        return survey.hash.digest()

    def _function_state(self, function: types.FunctionType, used_globals: dict[str, Any]) -> Any:
        code = function.__code__
        if self._modules.is_users(str(function.__globals__.get("__name__"))):
            self.imports |= imported_names(code, function.__globals__.get("__package__") or "")
            self.choosing += [function.__qualname__] if chooses_code_as_it_runs(code) else []
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [code, defaults, function.__closure__, vars(function), sorted(used_globals.items())]

    def _state(self, value: Any) -> Any:
        """The parts of a value that enter the digest, or None if its ordinary pickle does."""
        if isinstance(value, types.CodeType):
            signature = [value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_freevars]
            return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, signature]
        if isinstance(value, types.CellType):
            with contextlib.suppress(ValueError):
                return [value.cell_contents]
        if type(value).__module__.startswith("numba.") and hasattr(value, "__wrapped__"):
            # The pickle of a numba function has a random number in it.
            return [value.__wrapped__, getattr(value, "targetoptions", None)]
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        reduced = super().reducer_override(value)
        if isinstance(value, types.ModuleType) and self._modules.is_users(value.__name__):
            return [value.__name__, _own_attributes(value)]
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            _, slots = reduced[2]
            return self._function_state(value, slots["__globals__"])
        if isinstance(value, type) and reduced is not NotImplemented and value.__module__ != "builtins":
            return [value.__qualname__, type(value), value.__bases__, _own_attributes(value)]
        return None

    def reducer_override(self, value: Any) -> Any:
        # Nothing loads this pickle. A value's state comes after the value itself, so it may refer back to it.
        state = self._state(value)
        return super().reducer_override(value) if state is None else (object, (), state)
