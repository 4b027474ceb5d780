"""Makes system calls on many files, releasing the GIL only once for all of them.

A thread waits for the GIL after every call, and at ten calls a chunk that queue, not the GPU, would bound a job.
Nothing here raises for a file or says why it failed: the caller takes that file the ordinary way.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Flags, Numbers

MOST_OPEN = 16
"""Give `read` and `write` no more files than this, since they open all at once."""

_LIBC = ctypes.CDLL(None)
_AT_FDCWD = -100
_TYPE_TIME_AND_SIZE = 0x241
_STATX = np.dtype(
    {
        "names": ["mask", "mode", "size", "seconds", "nanoseconds"],
        "formats": ["u4", "u2", "i8", "i8", "u4"],
        "offsets": [0, 28, 40, 112, 120],
        "itemsize": 256,
    }
)
_FILE_TYPE = 0o170000
_REGULAR_FILE = 0o100000
_COLUMNS = 5
_compiled: Cache[Any] = Cache(1)


def _loop() -> Any:
    """In C: `do { row[0] = function(row[0], ..., row[4]); row += 5; } while (--count);`

    Built with llvmlite, since numba takes a second to load.
    """
    from llvmlite import binding, ir

    word = ir.IntType(64)
    module = ir.Module()
    called = ir.FunctionType(ir.IntType(32), [word] * _COLUMNS).as_pointer()
    loop = ir.Function(module, ir.FunctionType(ir.VoidType(), [called, word.as_pointer(), word]), "loop")
    function, table, count = loop.args
    entry, body, end = (loop.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(body)
    code = ir.IRBuilder(body)
    done = code.phi(word)
    row = [code.gep(table, [code.add(code.mul(done, word(_COLUMNS)), word(i))]) for i in range(_COLUMNS)]
    code.store(code.sext(code.call(function, [code.load(cell) for cell in row]), word), row[0])
    following = code.add(done, word(1))
    done.add_incoming(word(0), entry)
    done.add_incoming(following, body)
    code.cbranch(code.icmp_signed("<", following, count), body, end)
    ir.IRBuilder(end).ret_void()

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    compiled: Any = prototype(engine.get_function_address("loop"))
    compiled.owner = engine
    return compiled


def calls(function: Any, *arguments: ArrayLike) -> Numbers:
    """Call a C function of integers and pointers for each row of the broadcast arguments. Results have 32 bits."""
    table = np.zeros((np.broadcast(*arguments).size, _COLUMNS), np.int64)
    for column, values in enumerate(arguments):
        table[:, column] = values
    if len(table):
        _compiled.get(_loop, _loop)(function, table.ctypes.data, len(table))
    return table[:, 0]


class _Paths:
    """Paths as C strings, which last as long as this does."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._strings = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        self.addresses = np.frombuffer(cast(Any, self._strings), np.int64)


def stat(paths: Sequence[str]) -> tuple[Numbers, Numbers]:
    """Sizes, and modification times in nanoseconds. Both are -1 for a failure, and for anything but a file."""
    found = np.zeros(len(paths), _STATX)
    if hasattr(_LIBC, "statx"):
        names = _Paths(paths)
        places = found.ctypes.data + found.itemsize * np.arange(found.size)
        calls(_LIBC.statx, _AT_FDCWD, names.addresses, 0, _TYPE_TIME_AND_SIZE, places)
    known = (found["mask"] & _TYPE_TIME_AND_SIZE == _TYPE_TIME_AND_SIZE) & (found["mode"] & _FILE_TYPE == _REGULAR_FILE)
    times = found["seconds"] * 1_000_000_000 + found["nanoseconds"]
    return np.where(known, found["size"], -1), np.where(known, times, -1)


def read(paths: Sequence[str], starts: ArrayLike, addresses: Numbers, lengths: Numbers) -> Flags:
    """Returns which files gave all the bytes asked for."""
    names = _Paths(paths)
    files = calls(_LIBC.open, names.addresses, os.O_RDONLY | os.O_CLOEXEC)
    whole: Flags = calls(_LIBC.pread, files, addresses, lengths, starts) == lengths
    calls(_LIBC.close, files)
    return whole


def write(drafts: Sequence[str], paths: Sequence[str], addresses: Numbers, lengths: Numbers, durable: bool) -> Flags:
    """Write each draft, and if it is whole, move it to its path. Returns which were moved."""
    sources = _Paths(drafts)
    targets = _Paths(paths)
    files = calls(_LIBC.creat, sources.addresses, 0o666)
    whole: Flags = calls(_LIBC.write, files, addresses, lengths) == lengths
    if durable:
        whole &= calls(_LIBC.fsync, files) == 0
    whole &= calls(_LIBC.close, files) == 0
    whole[whole] = calls(_LIBC.rename, sources.addresses[whole], targets.addresses[whole]) == 0
    return whole


def remove(paths: Sequence[str]) -> None:
    names = _Paths(paths)
    calls(_LIBC.unlink, names.addresses)
