"""The kernels that a GPU has loaded, and those that are being compiled for it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from haloconv_workers.cuda.kernel import Unit

Module = TypeVar("Module")

_COMPILERS = 4
"""Kernels that are compiled at once. Each takes host memory."""


class Modules(Generic[Module]):
    """Compiles units side by side, and loads each once. It keeps neither a failure nor the code that it has loaded."""

    def __init__(self, cubin: Callable[[Unit], tuple[bytes, bool]], load: Callable[[bytes], Module]) -> None:
        """`cubin` gives a unit's machine code, and whether that had to be compiled."""
        self.compiled = 0
        self._cubin = cubin
        self._load = load
        self._compilers = ThreadPoolExecutor(_COMPILERS, "haloconv-compile")
        self._compiling: dict[Unit, Future[tuple[bytes, bool]]] = {}
        self._loaded: dict[Unit, Module] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._loaded)

    def prepare(self, unit: Unit) -> Future[tuple[bytes, bool]] | None:
        """Start to compile a unit unless that is under way, and return the compilation. A loaded unit has none."""
        with self._lock:
            if unit in self._loaded:
                return None
            compiling = self._compiling.get(unit)
            if compiling is None or (compiling.done() and compiling.exception()):
                compiling = self._compiling[unit] = self._compilers.submit(self._cubin, unit)
            return compiling

    def get(self, unit: Unit) -> Module:
        """The loaded module of a unit. This waits for the compiler."""
        if compiling := self.prepare(unit):
            code, was_compiled = compiling.result()
            with self._lock:
                if unit not in self._loaded:
                    self._compiling.pop(unit, None)
                    self._loaded[unit] = self._load(code)
                    self.compiled += was_compiled
        return self._loaded[unit]
