"""A real GPU, through CuPy: its streams, modules, cuFFT plans and memory."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np

from haloconv_workers.core.cache import Cache
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape
from haloconv_workers.cuda import compiler
from haloconv_workers.cuda.cufft import CufftWorkspace
from haloconv_workers.cuda.driver import device_uuid
from haloconv_workers.cuda.kernel import Kernel
from haloconv_workers.cuda.modules import Modules
from haloconv_workers.cuda.pinned import PinnedPool, Pinning
from haloconv_workers.cuda.runtime import STREAMS, CudaRuntime, Workspace

CudaRuntimeError = cupy.cuda.runtime.CUDARuntimeError

_BY_VALUE = getattr(cupy.cuda.function, "CNumpyArray", lambda array: array)

_SCRATCH_SHARE = 32
"""Batches of patches take at most this fraction of the card, and each cache as much again."""
_LEAST_SCRATCH = 8 << 20
_LEAST_SPECTRA = 128 << 20
_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every GPU."""


def describe(index: int) -> Gpu:
    api = cupy.cuda.runtime
    card = api.getDeviceProperties(index)
    memory_clock = 1e3 * api.deviceGetAttribute(api.cudaDevAttrMemoryClockRate, index)
    return Gpu(
        name=card["name"].decode(),
        capability=10 * card["major"] + card["minor"],
        memory=card["totalGlobalMem"],
        multiprocessors=card["multiProcessorCount"],
        clock=1e3 * api.deviceGetAttribute(api.cudaDevAttrClockRate, index),
        bandwidth=2 * memory_clock * card["memoryBusWidth"] / 8 or 200e9,
        shared_per_block=card["sharedMemPerBlockOptin"],
        shared_per_multiprocessor=card["sharedMemPerMultiprocessor"],
        threads_per_multiprocessor=card["maxThreadsPerMultiProcessor"],
        double_ratio=api.deviceGetAttribute(api.cudaDevAttrSingleToDoublePrecisionPerfRatio, index),
        scratch=card["totalGlobalMem"] // _SCRATCH_SHARE,
        index=index,
        uuid=device_uuid(index),
    )


def visible_gpus() -> tuple[Gpu, ...]:
    return tuple(map(describe, range(cupy.cuda.runtime.getDeviceCount())))


def current_index() -> int:
    return int(cupy.cuda.runtime.getDevice())


def is_broken() -> bool:
    """Whether the GPU will fail until this process ends."""
    try:
        cupy.cuda.runtime.deviceSynchronize()
    except CudaRuntimeError:
        return True
    return False


def _pin(nbytes: int) -> Any:
    """Host memory that the GPU can copy directly.

    CUDA holds up all threads while it pins. Memory that is already there, in huge pages, takes it a tenth of the time.
    """
    try:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"no room for {nbytes:,} bytes on the host") from error
    memory.madvise(mmap.MADV_DONTFORK)
    # Linux may have been built without huge pages.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array[:: mmap.PAGESIZE] = 0
    cupy.cuda.runtime.hostRegister(array.ctypes.data, nbytes, _PORTABLE)
    weakref.finalize(array, _unpin, array.ctypes.data, memory).atexit = False
    return array


def _unpin(address: int, memory: mmap.mmap) -> None:
    """`memory` is passed so that it stays mapped until then."""
    cupy.cuda.runtime.hostUnregister(address)


def _load_module(code: bytes) -> Any:
    module = cupy.cuda.Module()
    module.load(code)
    return module


_SHARED_LIMIT_LOCK = threading.Lock()


def _allow_shared_memory(function: int, nbytes: int) -> None:
    """Raise a function's limit of shared memory. It is never lowered, since other launchers use the same function."""
    driver = cupy.cuda.driver
    limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with _SHARED_LIMIT_LOCK:
        if nbytes > driver.funcGetAttribute(limit, function):
            driver.funcSetAttribute(function, limit, nbytes)


class CardRuntime(CudaRuntime):
    xp = cupy

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = describe(index)
        super().__init__(self.device.scratch // 2)
        self.plans: Cache[CufftWorkspace] = Cache(self.device.scratch, lambda space: space.nbytes)
        self._modules = Modules(lambda unit: compiler.cubin(unit, self.device.capability), _load_module)
        self._side_streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
        self._side_lock = threading.Lock()
        self._constants = cupy.cuda.Stream(non_blocking=True)
        self._idle_streams: list[Any] = []
        self._pool = cupy.cuda.MemoryPool()
        self._limits: list[int] = []
        self._pinning = Pinning(CudaRuntimeError)
        self._pinned = PinnedPool(functools.partial(self._pinning.allocate, _pin), self._free_unused)

    def keep_within(self, scratch: int, host_bytes: int, device_bytes: int) -> None:
        self.device = dataclasses.replace(self.device, scratch=scratch)
        self.plans.limit = scratch
        self.spectra.limit = max(scratch // 2, _LEAST_SPECTRA)
        self._pinned.keep_at_most(host_bytes)
        if self.reserved_bytes() > device_bytes:
            self._free_unused()

    def _free_unused(self) -> None:
        with cupy.cuda.Device(self.index):
            self._pool.free_all_blocks()

    @contextlib.contextmanager
    def limited(self, nbytes: int) -> Iterator[None]:
        """Runs have a pool of their own, so that their limit binds nothing else. A user's own allocator stays."""
        usual = cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc
        self._limits.append(nbytes)
        try:
            self._pool.set_limit(max(self._limits))
            with cupy.cuda.using_allocator(self._pool.malloc) if usual else contextlib.nullcontext():
                yield
        finally:
            self._limits.remove(nbytes)

    def counters(self) -> dict[str, int]:
        plans = {"plan_hits": self.plans.hits, "plan_misses": self.plans.misses}
        return {
            **super().counters(),
            **plans,
            "kernels_loaded": len(self._modules),
            "kernels_compiled": self._modules.compiled,
            "buffers_not_pinned": self._pinning.refused,
        }

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        """The memory pool keeps free memory by stream, so the fewest streams are used."""
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = cupy.cuda.Stream(non_blocking=True)
        try:
            with stream:
                yield
        finally:
            self._idle_streams.append(stream)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def transfer(self, source: int, target: int, nbytes: int) -> None:
        with cupy.cuda.Device(self.index):
            cupy.cuda.runtime.memcpy(target, source, nbytes, cupy.cuda.runtime.memcpyDefault)
            if self._pinning.refused:
                # A copy from pageable memory may return before its values have reached the device.
                cupy.cuda.Stream.null.synchronize()

    def host_buffer(self, nbytes: int) -> Array:
        with cupy.cuda.Device(self.index):
            return self._pinned.take(nbytes)

    def piece_buffer(self, nbytes: int) -> Array:
        with cupy.cuda.Device(self.index):
            return np.frombuffer(self._pinning.allocate(cupy.cuda.alloc_pinned_memory, nbytes), np.uint8, nbytes)

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def reserved_bytes(self) -> int:
        return int(self._pool.total_bytes())

    def upload(self, host: Array) -> Array:
        host = np.require(host, host.dtype.newbyteorder("="), ("C", "A"))
        array = cupy.empty(host.shape, host.dtype)
        array.set(host, stream=cupy.cuda.get_current_stream())
        return array

    def download(self, array: Array, out: Array | None = None) -> Array:
        return array.get(out=out, blocking=True)

    def constant(self, host: Array) -> Array:
        with self._constants:
            array = cupy.empty(host.shape, host.dtype)
            # This memory may have held another constant, which any stream could still be reading.
            cupy.cuda.runtime.deviceSynchronize()
            array.set(np.ascontiguousarray(host), stream=self._constants)
            self._constants.synchronize()
        return array

    def launcher(self, kernel: Kernel, blocks: int, *last: Any) -> Callable[..., None]:
        """Only the first launch waits for the compiler, so the kernels of one block compile side by side."""
        self._modules.prepare(kernel.unit)

        @functools.cache
        def function() -> Any:
            loaded = self._modules.get(kernel.unit).get_function(kernel.name)
            _allow_shared_memory(loaded.ptr, kernel.shared)
            return loaded

        grid = (blocks,)
        block = (kernel.threads,)
        shared = kernel.shared
        # CuPy would otherwise wrap each of these on every launch, at 2 us apiece.
        last = tuple(
            _BY_VALUE(np.array([value]) if np.isscalar(value) else value)
            if isinstance(value, np.ndarray | np.generic)
            else value
            for value in last
        )
        return lambda *arguments: function()(grid, block, arguments + last, shared)

    def transform_batches(
        self, patch: Shape, batch: int, dtype: DType, count: int, work: Callable[[int, Workspace], None]
    ) -> None:
        caller = cupy.cuda.get_current_stream()
        streams = self._side_streams[:count]
        with self._side_lock:
            ready = caller.record()
            try:
                for index in range(count):
                    with streams[index % STREAMS] as stream:
                        if index < STREAMS:
                            stream.wait_event(ready)
                        key = patch, batch, dtype, "real to half spectrum", self.index, stream.ptr
                        work(index, self.plans.get(key, lambda: CufftWorkspace(patch, batch, dtype)))
            finally:
                for stream in streams:
                    caller.wait_event(stream.record())

    def shrink(self) -> bool:
        cupy.cuda.runtime.deviceSynchronize()
        self.plans.clear()
        self.spectra.clear()
        cupy.get_default_memory_pool().free_all_blocks()
        self._pool.free_all_blocks()
        scratch = self.device.scratch
        self.device = dataclasses.replace(self.device, scratch=max(_LEAST_SCRATCH, scratch // 4))
        return scratch > _LEAST_SCRATCH
