"""Batched real transforms, through cuFFT's C interface.

CuPy's own plan classes are deprecated from 14.3 on. Its `get_fft_plan` may return a cached plan, which is not safe on
a second stream.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from typing import Any

import cupy
import numpy as np

from haloconv_workers.core.errors import DeviceError
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape

_TYPES = {"R2C": 0x2A, "C2R": 0x2C, "D2Z": 0x6A, "Z2D": 0x6C}
_ALLOC_FAILED = 2


@functools.cache
def _library() -> Any:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(f"cuFFT can't be loaded ({error}).", "Install CuPy's ctk extra.") from None


def _call(name: str, *arguments: Any) -> None:
    status = getattr(_library(), f"cufft{name}")(*arguments)
    if status == _ALLOC_FAILED:
        raise MemoryError(f"cuFFT's {name} found no memory")
    if status:
        raise RuntimeError(f"cuFFT's {name} failed with status {status}")


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.data.ptr)


def _integers(shape: Shape) -> Any:
    return (ctypes.c_int * len(shape))(*shape)


class _Plan:
    """Transforms each item of one contiguous batch into the same item of another."""

    def __init__(self, kind: str, patch: Shape, source: Array, target: Array) -> None:
        self._kind = kind
        self._arrays = _pointer(source), _pointer(target)
        self.handle = ctypes.c_int()
        _call("Create", ctypes.byref(self.handle))
        weakref.finalize(self, _library().cufftDestroy, self.handle).atexit = False
        _call("SetAutoAllocation", self.handle, 0)
        layouts = [
            part for array in (source, target) for part in (_integers(array.shape[1:]), 1, math.prod(array.shape[1:]))
        ]
        size = ctypes.c_size_t()
        _call(
            "MakePlanMany",
            self.handle,
            len(patch),
            _integers(patch),
            *layouts,
            _TYPES[kind],
            len(source),
            ctypes.byref(size),
        )
        self.work_bytes = size.value

    def execute(self) -> None:
        _call("SetStream", self.handle, ctypes.c_void_p(cupy.cuda.get_current_stream().ptr))
        _call(f"Exec{self._kind}", self.handle, *self._arrays)


class CufftWorkspace:
    """Belongs to one stream: it is allocated there, so the memory pool reuses it in that stream's order."""

    def __init__(self, patch: Shape, batch: int, dtype: DType) -> None:
        half = (*patch[:-1], patch[-1] // 2 + 1)
        self.samples = cupy.zeros((batch, *patch), dtype)
        self.spectra = cupy.empty((batch, *half), np.result_type(dtype, np.complex64))
        there, back = ("R2C", "C2R") if dtype == np.float32 else ("D2Z", "Z2D")
        self._forward = _Plan(there, patch, self.samples, self.spectra)
        self._inverse = _Plan(back, patch, self.spectra, self.samples)
        # The two run in turn on one stream, so they share their work area.
        self._work_area = cupy.empty(max(1, self._forward.work_bytes, self._inverse.work_bytes), np.uint8)
        for plan in (self._forward, self._inverse):
            _call("SetWorkArea", plan.handle, _pointer(self._work_area))
        self.nbytes = self.samples.nbytes + self.spectra.nbytes + self._work_area.nbytes

    def forward(self) -> None:
        self._forward.execute()

    def inverse(self) -> None:
        self._inverse.execute()
