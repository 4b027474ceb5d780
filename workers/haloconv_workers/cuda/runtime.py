"""What the CUDA engines need of a GPU. `card` provides it with CuPy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.formula import Formula
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.runtime import Conversion, Runtime
from haloconv_workers.cuda import nvcomp, streaming
from haloconv_workers.cuda.frame import DIVISOR, Frame, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit, c_type
from haloconv_workers.cuda.pointwise import bind_formula

STREAMS = 2
"""Side streams that cuFFT batches take turns on."""
_CONVERT_THREADS = 256
_CONVERT_SPAN = 2048


class Workspace(Protocol):
    """A batch of patches and their half spectra, with the plans that turn one into the other."""

    samples: Array
    spectra: Array

    def forward(self) -> None: ...

    def inverse(self) -> None: ...


class CudaRuntime(Runtime):
    device: Gpu

    @abstractmethod
    def launcher(self, kernel: Kernel, blocks: int, *last: Any) -> Callable[..., None]:
        """A function that launches the kernel on the current stream. Its arguments come before `last`.

        Arrays pass as pointers, and records by value.
        """

    @abstractmethod
    def constant(self, host: Array) -> Array:
        """A read-only copy on the device, which any stream may use at once."""

    @abstractmethod
    def transform_batches(
        self, patch: Shape, batch: int, dtype: DType, count: int, work: Callable[[int, Workspace], None]
    ) -> None:
        """Call `work` for `count` batches, spread over side streams that follow and then rejoin the current one."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def transfer(self, source: int, target: int, nbytes: int) -> None:
        """Copy between addresses on the device and in pinned memory, and wait. It doesn't wait for queued work."""

    def piece_buffer(self, nbytes: int) -> Array:
        """As `host_buffer`, for small buffers that are taken often and outside any run's budget."""
        return self.host_buffer(nbytes)

    def stream_in(self, host: Array, threads: int) -> Array:
        if host.nbytes <= streaming.PIECE_BYTES:
            return self.upload(host)
        array = self.empty(host.shape, host.dtype.newbyteorder("="))
        # Work that this thread has queued may still use that memory.
        self.wait()

        def send(values: Array, pinned: Array, offset: int) -> None:
            pinned[...] = values
            self.transfer(pinned.ctypes.data, self.address(array) + offset, pinned.nbytes)

        streaming.for_each_piece(host, threads, self.piece_buffer, send)
        return array

    def stream_out(self, array: Array, out: Array, threads: int) -> None:
        if out.nbytes <= streaming.PIECE_BYTES:
            out[...] = self.download(array)
            return
        self.wait()

        def fetch(values: Array, pinned: Array, offset: int) -> None:
            self.transfer(self.address(array) + offset, pinned.ctypes.data, pinned.nbytes)
            values[...] = pinned

        streaming.for_each_piece(out, threads, self.piece_buffer, fetch)

    decompress = staticmethod(nvcomp.decompress)
    compress = staticmethod(nvcomp.compress)

    def pointwise(
        self, formula: Formula, sources: Sequence[Layout], targets: Sequence[Layout], dtype: DType
    ) -> Callable[..., None]:
        return bind_formula(self.launcher, formula, sources, targets, dtype)

    def conversion(self, source: Layout, target: Layout, nodata: int | None) -> Conversion:
        if nodata is not None and source.dtype.kind != "f":
            return self._copy_avoiding(target.dtype, nodata)
        if target.dtype.kind in "fc" or source.dtype.kind != "f":
            return lambda values, out, _: self.xp.copyto(out, values)
        frame = Frame.elementwise(source, target)
        dtype = target.dtype
        info = np.iinfo(target.dtype)
        spans = ceil_div(frame.x.size, _CONVERT_SPAN)
        unit = Unit.of("convert.cu", source.dtype, source.dtype, TARGET=c_type(dtype))
        launch = self.launcher(Kernel(unit, "convert", _CONVERT_THREADS), spans * frame.sheets)
        integers = [(name, dtype) for name in ("lowest", "highest", "nodata", "has_nodata")]
        limits = struct(("low", "f8"), ("beyond", "f8"), *integers)
        arguments = (
            frame.pack(source.dtype),
            record(DIVISOR, *divisor(spans)),
            record(limits, float(info.min), float(info.max + 1), info.min, info.max, nodata or 0, nodata is not None),
        )
        return lambda values, out, tally: launch(values, out, tally, *arguments)


def on_cuda(bind: Callable[..., Operation], *arguments: object) -> Callable[[Runtime], Operation]:
    """The `bind` of a GPU's scheme. It calls `bind` with these arguments, and then the runtime."""

    def bind_on(runtime: Runtime) -> Operation:
        assert isinstance(runtime, CudaRuntime)
        return bind(*arguments, runtime)

    return bind_on
