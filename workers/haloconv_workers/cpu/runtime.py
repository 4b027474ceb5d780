"""The CPU's runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from haloconv_workers.core.device import Cpu
from haloconv_workers.core.formula import Formula
from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.runtime import Conversion, Runtime
from haloconv_workers.cpu.pointwise import bind_quickest

SPECTRA_BYTES = 128 << 20
"""The limit of the cache of transformed weights."""
_RUN = 1 << 16
"""Values converted at a time, so that the temporaries stay in cache."""


def _copy(source: Array, target: Array, _: Array) -> None:
    with np.errstate(over="ignore"):
        target[...] = source


class CpuRuntime(Runtime):
    device = Cpu()
    xp = np

    def __init__(self) -> None:
        super().__init__(SPECTRA_BYTES)

    def upload(self, host: Array) -> Array:
        return host

    def device_buffer_for(self, host: Array) -> Array:
        return host

    def download(self, array: Array, out: Array | None = None) -> Array:
        return array

    def pointwise(
        self, formula: Formula, sources: Sequence[Layout], targets: Sequence[Layout], dtype: DType
    ) -> Callable[..., None]:
        return bind_quickest(formula, sources, targets, dtype)

    def conversion(self, source: Layout, target: Layout, nodata: int | None) -> Conversion:
        if target.dtype.kind in "fc":
            return _copy
        if source.dtype.kind != "f":
            return _copy if nodata is None else self._copy_avoiding(target.dtype, nodata)
        limits = np.iinfo(target.dtype)
        # The largest integer may have no float, but the power of two after it always has.
        low = float(limits.min)
        beyond = float(limits.max + 1)

        def convert_run(values: Array, out: Array) -> tuple[int, int]:
            """Returns how many values were clipped, and how many were NaN."""
            rounded = np.rint(values)
            out[...] = rounded
            if low <= rounded.min() and rounded.max() < beyond and (nodata is None or nodata not in out):
                return 0, 0
            under = rounded < low
            over = rounded >= beyond
            missing = np.isnan(rounded)
            out[under] = limits.min
            out[over] = limits.max
            clipped = under | over
            if nodata is not None:
                taken = (out == nodata) & ~missing
                is_below = (nodata == limits.max) | ((nodata != limits.min) & (values[taken] < rounded[taken]))
                out[taken] = np.where(is_below, out[taken] - 1, out[taken] + 1)
            out[missing] = nodata or 0
            return int(np.count_nonzero(clipped)), int(np.count_nonzero(missing))

        def to_integer(source: Array, target: Array, tally: Array) -> None:
            runs = np.nditer(
                [source, target], ["external_loop", "buffered"], [["readonly"], ["writeonly"]], buffersize=_RUN
            )
            with runs, np.errstate(invalid="ignore"):
                for values, out in runs:
                    counts = convert_run(values, out)
                    if tally is not None and any(counts):
                        tally += np.array(counts, np.uint64)

        return to_integer
