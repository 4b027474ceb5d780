"""The memory in which the CPU's 3-D FFT transforms one patch, and the calls of its sweeps on the block's cores.

Each core makes one call of a sweep, and then takes planes or columns from a counter that all of them share. So the
cores finish together, and seldom wait for Python's lock.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.formula import Formula
from haloconv_workers.core.layout import Array, DType, Layout, Numbers
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.cpu.helpers import own_cores, share_out
from haloconv_workers.engines.cpu.sizes import LINE_BYTES, aligned_empty
from haloconv_workers.engines.cpu.volume_fft.patches import GROUP, ROW, passes_of

_SAMPLES_A_CORE = 1 << 17
"""Fewer samples of a sweep than this don't repay the waking of a thread."""


def _work_shapes(patch: Shape, dtype: DType) -> tuple[Shape, ...]:
    """A real plane, the same transposed, and two strips. A plane's rows take an odd number of lines of the cache."""
    depth, height, width = patch
    line = LINE_BYTES // dtype.itemsize
    strip = (max(depth, height // 2) * ROW,)
    return (height, (ceil_div(width, line) | 1) * line), (height // ROW, (width + 1) * ROW), strip, strip


def work_bytes(patch: Shape, dtype: DType) -> int:
    """The memory that each core takes in a sweep."""
    return sum(map(math.prod, _work_shapes(patch, dtype))) * dtype.itemsize


def spectra_shape(patch: Shape, planes: int) -> Shape:
    """The shape of the spectra of some planes of a patch. An odd number of planes spreads columns over the cache."""
    return patch[1] * patch[2] // GROUP, planes | 1, GROUP


def _pitch(spectra: Array) -> int:
    """The floats from one column of spectra to the next."""
    return int(spectra.strides[0] // spectra.itemsize)


def _addresses(*arguments: Array | int) -> list[int]:
    """The arguments of compiled code, in which an array stands for its address. The caller keeps the arrays alive."""
    return [own.ctypes.data if isinstance(own, np.ndarray) else own for own in arguments]


class _Work(NamedTuple):
    """One core's memory, and the addresses of its arrays."""

    memory: Array
    plane: int
    turned: int
    strip: int
    factors: int


class _Tables(NamedTuple):
    across: tuple[Array, ...]
    """The passes and the twiddles across the planes."""
    within: tuple[Array, ...]
    """The geometry of a plane, and the passes and twiddles of its two axes."""
    twists: Array
    untwists: Array
    """These also scale the inverse transform."""


@functools.lru_cache(maxsize=64)
def _tables(patch: Shape, dtype: DType) -> _Tables:
    depth, height, width = patch
    plane, turned, *_ = _work_shapes(patch, dtype)
    geometry = np.array([height // 2, width, plane[1], turned[1]], np.int64)
    within = geometry, *passes_of(height // 2, dtype), *passes_of(width, dtype)
    twists = np.exp(1j * np.pi * np.arange(height // 2) / height)
    factors = twists, twists.conj() / (depth * height // 2 * width)
    return _Tables(passes_of(depth, dtype), within, *(own.view(np.float64).astype(dtype) for own in factors))


class Workspace:
    """Transforms patches of one shape, one after another."""

    def __init__(self, patch: Shape, dtype: DType) -> None:
        from haloconv_workers.engines.cpu.volume_fft.sweeps import compiled_sweeps

        self._code = compiled_sweeps(dtype)
        self._patch = patch
        self._dtype = dtype
        self._tables = _tables(patch, dtype)
        self._free: list[_Work] = []
        self.spectra = aligned_empty(spectra_shape(patch, patch[0]), dtype)

    def _take_work(self) -> _Work:
        """Memory that no other core is using."""
        try:
            return self._free.pop()
        except IndexError:
            sizes = [math.prod(shape) for shape in _work_shapes(self._patch, self._dtype)]
            memory = aligned_empty((sum(sizes),), self._dtype)
            starts = itertools.accumulate(sizes[:-1], initial=0)
            return _Work(memory, *_addresses(*(memory[start:] for start in starts)))

    def _sweep(self, samples: int, call: Callable[[int, _Work], None]) -> None:
        """Run `call` on as many cores as the samples repay, each with the counter's address and its own memory."""
        counter = np.zeros(1, np.int64)
        (address,) = _addresses(counter)

        def take_part(turns: Iterator[int]) -> None:
            work = self._take_work()
            for _ in turns:
                call(address, work)
            self._free.append(work)

        cores = max(1, min(own_cores(), samples // _SAMPLES_A_CORE))
        share_out(take_part, range(cores), work_bytes(self._patch, self._dtype))

    def forward(self, sheet: Array, positions: Sequence[Numbers], run: Shape, cval: float, spectra: Array) -> None:
        """Transform planes of a 3-D array into the first of `spectra`.

        `positions` has a table for each axis, as `positions_of` gives it. The span `run` of columns is contiguous.
        """
        planes, rows, columns = positions
        box = np.array([len(rows), len(columns), *run], np.int64)
        with np.errstate(over="ignore"):
            constant = np.array(cval, self._dtype)
        source = sheet, planes, len(planes), rows, columns, box, constant
        shared = _addresses(*source, spectra, _pitch(spectra), self._tables.twists, *self._tables.within)
        self._sweep(
            len(planes) * math.prod(self._patch[1:]),
            lambda counter, work: self._code.call(
                "forward_planes", counter, *shared, work.plane, work.turned, work.strip
            ),
        )

    def forward_contiguous(self, planes: Array, spectra: Array) -> None:
        """As `forward`, for all of a contiguous array."""
        positions = [np.arange(n) * (stride // planes.itemsize) for n, stride in zip(planes.shape, planes.strides)]
        self.forward(planes, positions, (0, planes.shape[-1]), 0.0, spectra)

    def correlate(self, filled: Shape, weights: Array, taps: int, outputs: int) -> None:
        """Turn the spectra of the span `filled` of planes into those of the result's first `outputs` planes."""
        columns = self.spectra, _pitch(self.spectra), len(self.spectra), *filled, outputs
        shared = _addresses(*columns, weights, _pitch(weights), taps, self._patch[0], *self._tables.across)
        self._sweep(
            math.prod(self._patch),
            lambda counter, work: self._code.call("correlate_columns", counter, *shared, work.strip, work.factors),
        )

    def store(self, formula: Formula, arrays: Sequence[Array]) -> None:
        """Transform back, and run a formula on the result and on these 3-D arrays, which are its others."""
        from haloconv_workers.cpu.formula_code import CompiledFormula, table_of

        plane = Layout.contiguous(_work_shapes(self._patch, self._dtype)[0], self._dtype)
        compiled = CompiledFormula(formula, [plane, *map(Layout.of, arrays)])
        table = np.vstack([(0, 0, *plane.strides), table_of(arrays)])
        planes = self.spectra, _pitch(self.spectra), *arrays[-1].shape
        shared = _addresses(*planes, compiled.address, compiled.constants, self._tables.untwists, *self._tables.within)

        def call(counter: int, work: _Work) -> None:
            own_table = table.copy()
            own_table[0, 0] = work.plane
            self._code.call("inverse_planes", counter, *shared, own_table, work.plane, work.turned, work.strip)

        self._sweep(len(arrays[-1]) * math.prod(self._patch[1:]), call)
