"""nvCOMP's batched zstd and LZ4, through its C interface."""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any, Literal

import numpy as np

from haloconv_workers.core.errors import RunError
from haloconv_workers.core.layout import Array, Flags, Numbers
from haloconv_workers.core.region import round_up

Codec = Literal["Zstd", "LZ4"]
"""As the names of nvCOMP's functions spell them."""

_INSTALL = "pip install '.[nvcomp13]' (or 12)"
_MAJOR = "6"


class _Options(ctypes.Structure):
    """All zeros are the defaults, for both codecs and directions."""

    _fields_ = (("reserved", ctypes.c_int * 16),)


def missing() -> str | None:
    """Why nvCOMP can't be used in this process. Loads nothing large."""
    try:
        version = importlib.import_module("nvidia.libnvcomp").__version__
    except ImportError:
        version = None
    if version and version.partition(".")[0] == _MAJOR:
        return None
    return f"nvCOMP {_MAJOR} is missing: in haloconv's source folder, run {_INSTALL}"


@functools.cache
def _library() -> Any:
    if missing():
        raise RunError(f"On a worker, nvCOMP {_MAJOR} is missing.", f"In haloconv's source folder, run {_INSTALL}.")
    importlib.import_module("nvidia.libnvcomp").load_library()
    return ctypes.CDLL(f"libnvcomp.so.{_MAJOR}")


def _call(name: str, *arguments: Any) -> None:
    """Integers pass as size_t, and device arrays as pointers."""
    import cupy

    plain = (argument.data.ptr if isinstance(argument, cupy.ndarray) else argument for argument in arguments)
    values = [ctypes.c_size_t(int(value)) if isinstance(value, int | np.integer) else value for value in plain]
    if status := getattr(_library(), f"nvcompBatched{name}")(*values):
        raise RuntimeError(f"nvCOMP's {name} failed with status {status}")


@functools.cache
def _scratch_stream(operation: str, device: int) -> Any:
    """The memory pool keeps free memory by stream. Every call waits for its work, so all can share one stream's."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def _scratch(operation: str, lengths: Numbers, stream: int) -> Array:
    import cupy

    size = ctypes.c_size_t()
    _call(f"{operation}GetTempSize", lengths.size, lengths.max(), _Options(), ctypes.byref(size), lengths.sum(), stream)
    with _scratch_stream(operation, cupy.cuda.runtime.getDevice()) as owner:
        scratch = cupy.empty(coarse(size.value), np.uint8)
    owner.synchronize()
    return scratch


def coarse(nbytes: int) -> int:
    """Rounded up by at most an eighth, so that the memory pool can reuse allocations of nearly the same size."""
    return round_up(max(nbytes, 1), 1 << max(0, nbytes.bit_length() - 4))


def decompress(codec: Codec, sources: Numbers, sizes: Numbers, targets: Numbers, lengths: Numbers) -> Flags:
    """Decode frames between device addresses, and wait. Returns which of them gave exactly their lengths."""
    import cupy

    stream = cupy.cuda.get_current_stream().ptr
    count = sizes.size
    table = cupy.asarray(np.stack([sources, sizes, lengths, targets, 0 * sizes]))
    statuses = cupy.empty(count, np.int32)
    scratch = _scratch(f"{codec}Decompress", lengths, stream)
    _call(
        f"{codec}DecompressAsync",
        table[0],
        table[1],
        table[2],
        table[4],
        count,
        scratch,
        scratch.size,
        table[3],
        _Options(),
        statuses,
        stream,
    )
    cupy.cuda.get_current_stream().synchronize()
    succeeded: Flags = (statuses.get() == 0) & (table[4].get() == lengths)
    return succeeded


def compress(codec: Codec, sources: Numbers, lengths: Numbers) -> tuple[Array, Numbers, Numbers]:
    """Encode each run of bytes as one frame, and wait. Returns the frames' memory, their addresses and sizes."""
    import cupy

    stream = cupy.cuda.get_current_stream().ptr
    count = lengths.size
    bound = ctypes.c_size_t()
    _call(f"{codec}CompressGetMaxOutputChunkSize", lengths.max(), _Options(), ctypes.byref(bound))
    pitch = round_up(bound.value, 16)
    memory = cupy.empty(coarse(count * pitch), np.uint8)
    targets = memory.data.ptr + pitch * np.arange(count)
    table = cupy.asarray(np.stack([sources, lengths, targets, 0 * lengths]))
    statuses = cupy.empty(count, np.int32)
    scratch = _scratch(f"{codec}Compress", lengths, stream)
    _call(
        f"{codec}CompressAsync",
        table[0],
        table[1],
        lengths.max(),
        count,
        scratch,
        scratch.size,
        table[2],
        table[3],
        _Options(),
        statuses,
        stream,
    )
    cupy.cuda.get_current_stream().synchronize()
    if (found := statuses.get()).any():
        raise RuntimeError(f"nvCOMP could not encode a frame (status {found.max()})")
    return memory, targets, table[3].get()
