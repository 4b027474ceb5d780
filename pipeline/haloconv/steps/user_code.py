"""Imports a user's function, says what its code is, and sends it to workers as it is here."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import pickle
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from haloconv.inputs.inventory import digest
from haloconv_workers.core.layout import Array

_lock = threading.Lock()
_DEEPEST = 100


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders)


def _is_users(module: str | None) -> bool:
    """Whether a module is the user's own, and not part of Python or of an installed package."""
    loaded = sys.modules.get(module or "")
    if loaded is None or module == "__main__":
        return True
    path = getattr(loaded, "__file__", None)
    return bool(path and not path.startswith(_library_folders()) and not (module or "").startswith("haloconv"))


def import_function(text: str, folder: str) -> Callable[..., Any]:
    """`text` is `module:name`. A module in `folder` goes first, and is read anew each time. Raises ValueError."""
    module, _, name = text.partition(":")
    with _lock:
        before = set(sys.modules)
        sys.path.insert(0, folder)
        importlib.invalidate_caches()
        # Cached bytecode would hide an edit within the same second.
        wrote_bytecode = sys.dont_write_bytecode
        sys.dont_write_bytecode = True
        try:
            found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except (Exception, SystemExit) as error:
            raise ValueError(
                f"{text} can't be imported ({type(error).__name__}: {error}). Install its module, or put that in "
                f"{folder}."
            ) from error
        finally:
            sys.dont_write_bytecode = wrote_bytecode
            sys.path.remove(folder)
            for loaded in set(sys.modules) - before:
                stem = os.path.join(folder, loaded.partition(".")[0])
                if (getattr(sys.modules[loaded], "__file__", None) or "").startswith((f"{stem}.py", f"{stem}{os.sep}")):
                    del sys.modules[loaded]
    if not callable(found):
        raise ValueError(f"{text} is not a function. Name one.")
    return found


def callable_name(function: Any) -> str:
    named = function.func if isinstance(function, functools.partial) else function
    return str(getattr(named, "__name__", type(named).__name__))


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    )


class _Description:
    """Plain data that changes when a value's behaviour does. Installed code counts by its name."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        """The user's modules whose code it has met."""
        self._open: list[int] = []
        self._names: set[str] = set()

    def of(self, value: Any) -> Any:
        if value is None or isinstance(
            value, str | bytes | int | float | complex | np.generic | np.dtype | os.PathLike
        ):
            return repr(value)
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return "again"
        self._open.append(id(value))
        try:
            return self._of_compound(value)
        finally:
            self._open.pop()

    def _of_compound(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, Mapping):
            return sorted(([self.of(key), self.of(item)] for key, item in value.items()), key=repr)
        if isinstance(value, list | tuple):
            return list(map(self.of, value))
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value), key=repr)
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), self.of(value.co_consts), value.co_names, value.co_varnames]
        if isinstance(value, functools.partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.of([value.__func__, value.__self__])
        if isinstance(value, types.ModuleType):
            if not _is_users(value.__name__):
                return value.__name__
            self.modules.add(value.__name__)
            return self.of({name: item for name, item in vars(value).items() if name in self._names})
        if isinstance(value, types.FunctionType) and _is_users(value.__globals__.get("__name__")):
            return self._of_function(value)
        if isinstance(value, type) and _is_users(value.__module__):
            self.modules.add(value.__module__)
            members = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("_")}
            return self.of([members, value.__bases__])
        if hasattr(value, "__wrapped__"):
            return self.of(value.__wrapped__)
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc):
            return f"{getattr(value, '__module__', None) or 'numpy'}.{value.__name__}"
        if isinstance(value, property):
            return self.of(value.fget)
        if _is_users(type(value).__module__) and hasattr(value, "__dict__"):
            return self.of([type(value), vars(value)])
        return self._of_state(value)

    def _of_function(self, function: types.FunctionType) -> Any:
        self.modules.add(function.__module__)
        names = _names_in(function.__code__)
        self._names |= names
        used = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return self.of([function.__code__, function.__defaults__, function.__kwdefaults__, cells, used])

    def _of_state(self, value: Any) -> Any:
        """What pickle would store, such as a model's weights. A thing that it refuses counts by its type."""
        try:
            state = value.__reduce_ex__(2)
        except Exception:
            return type(value).__name__
        return (
            state
            if isinstance(state, str)
            else self.of([list(part) if isinstance(part, Iterator) else part for part in state])
        )


class UserFunction:
    """A function with its arguments. The user's own modules are pickled by value, so workers need not import them."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._call = functools.partial(function, **arguments)
        description = _Description()
        own_code = getattr(inspect.unwrap(function), "__code__", None)
        self.digest = digest(description.of([function, own_code, arguments]))
        """It covers the function's code and arguments, and what it uses of the user's own modules."""
        self._modules = description.modules

    def __call__(self, values: Array) -> Array:
        return self._call(values)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        with _lock, contextlib.ExitStack() as stack:
            for name in (self._modules & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            return pickle.loads, (cloudpickle.dumps(self._call),)
