"""What a device offers to steps. One runtime for each process and device; it is never pickled."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeVar

import numpy as np

from haloconv_workers.core.cache import Cache
from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import RunError
from haloconv_workers.core.formula import Formula
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import Shape

T = TypeVar("T")

Conversion = Callable[[Array, Array, Array], None]
"""An `Operation` whose third array is a tally: two uint64 that it raises by the values clipped and the NaNs filled."""


class Runtime(Protocol):
    device: Device
    xp: ModuleType
    """NumPy or CuPy."""

    spectra: Cache[Array]
    """The transforms of weights, limited in bytes."""
    correlators: Cache[Operation]
    """Problems that are bound to their schemes."""

    def __init__(self, spectra_bytes: int) -> None:
        self.spectra = Cache(spectra_bytes, lambda array: array.nbytes)
        self.correlators = Cache(256)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.xp.empty(shape, dtype)

    def largest(self, values: Array) -> float:
        """The largest value that is no hole.

        CuPy brings `max` compiled. It would take seconds to compile each other reduction, such as `nanmax` or `any`.
        """
        largest = float(values.max())
        return float(self.xp.fmax(values, -math.inf).max()) if math.isnan(largest) else largest

    def counters(self) -> dict[str, int]:
        """Running totals of cache use."""
        return {"spectrum_hits": self.spectra.hits, "spectrum_misses": self.spectra.misses}

    def with_memory_retries(self, work: Callable[[], T], what: str) -> T:
        """Do `work` apart from other threads' work, and again with smaller batches if memory runs out."""
        while True:
            try:
                with self.own_stream():
                    return work()
            except MemoryError as error:
                cause = str(error)
            if not self.shrink():
                raise RunError(
                    f"{self.device.name} ran out of memory on {what} ({cause}).",
                    "Give it more memory, or use smaller blocks.",
                )

    def own_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def limited(self, nbytes: int) -> contextlib.AbstractContextManager[Any]:
        """Within this, a GPU raises MemoryError rather than hold more for the arrays of runs."""
        return contextlib.nullcontext()

    def device_buffer_for(self, host: Array) -> Array:
        """A device array to fill and then download into `host`."""
        return self.empty(host.shape, host.dtype)

    def host_buffer(self, nbytes: int) -> Array:
        """Bytes on the host that cross to the device at full speed."""
        return np.empty(nbytes, np.uint8)

    def wait(self) -> None:
        """Wait for the work that the calling thread has queued."""
        return

    def keep_within(self, scratch: int, host_bytes: int, device_bytes: int) -> None:
        """Take on a run's budgets, and give up what earlier runs have left beyond them."""
        return

    def reserved_bytes(self) -> int:
        """Device memory that this process holds for the arrays of runs."""
        return 0

    def stream_in(self, host: Array, threads: int) -> Array:
        """As `upload`, for a caller's own array, which may be large and isn't pinned."""
        return self.upload(host)

    def stream_out(self, array: Array, out: Array, threads: int) -> None:
        """As `download`, into a caller's own array of any layout."""
        self.download(array, out)

    @abstractmethod
    def upload(self, host: Array) -> Array:
        """Bring a NumPy array of any layout and byte order to the device."""

    @abstractmethod
    def download(self, array: Array, out: Array | None = None) -> Array:
        """Bring a contiguous array to the host, and wait for it."""

    @abstractmethod
    def conversion(self, source: Layout, target: Layout, nodata: int | None) -> Conversion:
        """Convert the dtype. Integers are rounded half to even and saturated, and NaN becomes `nodata` or else 0.

        A valid value that would become `nodata` takes the nearest other integer. Only values beyond the dtype's range
        count as clipped. An integer source is not saturated, so the target must hold all its values.
        """

    def _copy_avoiding(self, dtype: DType, nodata: int) -> Conversion:
        """The conversion of integers to an integer `dtype` that has a nodata value."""
        nearest = dtype.type(nodata - 1 if nodata == np.iinfo(dtype).max else nodata + 1)

        def copy(values: Array, out: Array, tally: Array) -> None:
            out[...] = values
            self.xp.copyto(out, nearest, where=out == dtype.type(nodata))

        return copy

    @abstractmethod
    def pointwise(
        self, formula: Formula, sources: Sequence[Layout], targets: Sequence[Layout], dtype: DType
    ) -> Callable[..., None]:
        """A function of the sources and then the targets: real arrays of one shape. It computes in `dtype`.

        A target may be one of the sources, unless a result is a bare source.
        """

    def shrink(self) -> bool:
        """After running out of memory, free the caches and use smaller batches. False if nothing is left to give."""
        return False
