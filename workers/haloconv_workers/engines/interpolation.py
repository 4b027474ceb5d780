"""Interpolates arrays of any dtype on either device."""

from __future__ import annotations

import functools
from collections.abc import Callable

from haloconv_workers.core.device import Device
from haloconv_workers.core.interpolation import SlantedBlock, Taps
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.cpu import interpolation as cpu
from haloconv_workers.engines.cuda import interpolation as cuda

MOST_VOXELS = cuda.MOST_VOXELS
"""The most results that one operation may fill."""


def _by_parts(bind: Callable[[Layout, Layout], Operation], source: Layout, target: Layout) -> Operation:
    """An operation that treats the real and the imaginary parts of complex values apart."""
    fill = bind(source.real_part, target.real_part)
    if source.dtype.kind != "c":
        return fill

    def run(x: Array, out: Array) -> None:
        fill(x.real, out.real)
        fill(x.imag, out.imag)

    return run


def bind_taps(runtime: Runtime, taps: Taps, source: Layout, target: Layout) -> Operation:
    """An operation that interpolates along one axis. The taps are indices in the source array."""
    if isinstance(runtime, CudaRuntime):
        return _by_parts(functools.partial(cuda.bind_resample, runtime, taps), source, target)
    return _by_parts(lambda *_: functools.partial(cpu.resample, taps), source, target)


def bind_slant(runtime: Runtime, block: SlantedBlock, source: Layout, target: Layout) -> Operation:
    """An operation that interpolates between skewed planes."""
    if isinstance(runtime, CudaRuntime):
        return _by_parts(functools.partial(cuda.bind_deskew, runtime, block), source, target)
    return _by_parts(lambda *_: functools.partial(cpu.deskew, block), source, target)


def copy_bytes(device: Device, source: Layout) -> int:
    """The memory for a copy of the source, which the CPU makes of the dtypes that its loops can't read."""
    copied = cpu.copied_dtype(source.dtype) if device.kind == "cpu" else None
    return 0 if copied is None else source.size * copied.itemsize
