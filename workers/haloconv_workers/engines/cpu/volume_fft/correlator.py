"""3-D weights on the CPU by an FFT of our own, in three sweeps over a patch: planes, across them, and planes back.

A plane stays in a core's cache through its transform. Only the planes that hold something are transformed, and only
those with outputs are transformed back. The last sweep stores through a formula. The block's cores share each sweep.
`sweeps.py` has the sweeps, and `patches.py` chooses the patch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.formula import Formula, call, record_formula
from haloconv_workers.core.layout import Array, DType, Layout, Numbers
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cpu.helpers import own_cores, share_out
from haloconv_workers.engines.cpu import patch_fft
from haloconv_workers.engines.cpu.flat_arrays import has_plain_rows, positions_of
from haloconv_workers.engines.cpu.mending import measure, noise_of
from haloconv_workers.engines.cpu.sizes import LINE_BYTES, aligned_empty
from haloconv_workers.engines.cpu.volume_fft.patches import (
    GROUP,
    ROW,
    Patches,
    has_zeros_beyond,
    passes_of,
)
from haloconv_workers.engines.rounding import Levels, Noise, are_rules_off

_SHARE_SAMPLES = 1 << 18
"""The fewest samples that a core takes of a sweep at a time."""
_SHARES_A_CORE = 6
"""With this many shares each, the cores finish a sweep together, and seldom wait for Python's lock."""
_FLUSH = record_formula(2, lambda value, noise: [call("where", abs(value) < noise, 0.0, value)])

_Work = tuple[Array, ...]
"""A thread's arrays, as `_work_shapes` lists them."""


def _work_shapes(patch: Shape, dtype: DType) -> tuple[Shape, ...]:
    """A real plane, the same transposed, and two strips. A plane's rows take an odd number of lines of the cache."""
    depth, height, width = patch
    line = LINE_BYTES // dtype.itemsize
    strip = (max(depth, height // 2) * ROW,)
    return (height, (ceil_div(width, line) | 1) * line), (height // ROW, (width + 1) * ROW), strip, strip


def _spectra_shape(patch: Shape, planes: int) -> Shape:
    """An odd number of planes spreads the columns over the cache."""
    return patch[1] * patch[2] // GROUP, planes | 1, GROUP


def _pitch(spectra: Array) -> int:
    """The floats from one column of spectra to the next."""
    return int(spectra.strides[0] // spectra.itemsize)


def _spans(start: int, stop: int, samples_each: int, is_copied: bool = False) -> list[tuple[int, int]]:
    """Cut a range of planes or columns into the shares of a sweep. Shares that are copied stay small."""
    step = ceil_div(_SHARE_SAMPLES, samples_each)
    if not is_copied:
        step = max(step, ceil_div(stop - start, _SHARES_A_CORE * own_cores()))
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]


class Correlator:
    """One problem, bound to its patches. Each array of the problem is seen as 3-D sheets along the weights' axes."""

    def __init__(self, runtime: Runtime, problem: Problem, patches: Patches) -> None:
        from haloconv_workers.engines.cpu.volume_fft.sweeps import compiled_sweeps

        self._sweeps = compiled_sweeps(problem.dtype)
        self._runtime = runtime
        self._problem = problem
        self._axes = problem.stencil.axes
        self._patch = depth, height, width = patches.shape
        self._step = problem.stencil.spread(patches.outputs, len(problem.taps), 1)
        self._across = passes_of(depth, problem.dtype)
        self._work_shapes = plane, turned, *_ = _work_shapes(self._patch, problem.dtype)
        geometry = np.array([height // 2, width, plane[1], turned[1]], np.int64)
        self._within = geometry, *passes_of(height // 2, problem.dtype), *passes_of(width, problem.dtype)
        twists = np.exp(1j * np.pi * np.arange(height // 2) / height)
        untwists = twists.conj() / (depth * height // 2 * width)
        self._twists, self._untwists = (own.view(np.float64).astype(problem.dtype) for own in (twists, untwists))

    def _sheet(self, array: Array) -> Array:
        """An array whose other axes have length 1, without those."""
        return array[tuple(slice(None) if axis in self._axes else 0 for axis in range(array.ndim))]

    def _sweep(self, spans: Sequence[tuple[int, int]], sweep: Callable[[int, int, _Work], None]) -> None:
        """Call `sweep` with each span and a thread's work arrays."""

        def take(own: Iterator[tuple[int, int]]) -> None:
            work = tuple(aligned_empty(shape, self._problem.dtype) for shape in self._work_shapes)
            for start, stop in own:
                sweep(start, stop, work)

        share_out(take, spans, _thread_bytes(self._patch, self._problem.dtype))

    def _forward(self, sheet: Array, tables: Sequence[Numbers], run: Shape, work: _Work, spectra: Array) -> None:
        """Transform planes of a sheet into the first of `spectra`. `gather` explains the tables and the run."""
        planes, rows, columns = tables
        box = np.array([len(rows), len(columns), *run], np.int64)
        with np.errstate(over="ignore"):
            cval = np.array(self._problem.boundary.cval, sheet.dtype)
        source = sheet, planes, len(planes), rows, columns, box, cval
        self._sweeps.call("forward_planes", *source, spectra, _pitch(spectra), self._twists, *self._within, *work[:3])

    def _forward_contiguous(self, planes: Array, work: _Work, spectra: Array) -> None:
        tables = [np.arange(n) * (stride // planes.itemsize) for n, stride in zip(planes.shape, planes.strides)]
        self._forward(planes, tables, (0, planes.shape[-1]), work, spectra)

    def _weights(self) -> Array:
        """The spectra of the weights' planes."""
        dense = self._problem.stencil.dense
        dtype = self._problem.dtype
        # Weights far under the rounding of the largest add nothing to an FFT but subnormal numbers, which are slow.
        negligible = max(dense.max(), -dense.min()) * float(np.finfo(dtype).eps) ** 3
        spectra = aligned_empty(_spectra_shape(self._patch, len(dense)), dtype)

        def sweep(start: int, stop: int, work: _Work) -> None:
            planes = dense[start:stop].astype(dtype)
            planes[np.abs(planes) < negligible] = 0
            self._forward_contiguous(planes, work, spectra[:, start:])

        self._sweep(_spans(0, len(dense), math.prod(self._patch[1:]), is_copied=True), sweep)
        return spectra

    def _forward_in_place(self, source: Array, held: Region, filled: tuple[int, int], spectra: Array) -> None:
        """Transform planes straight from a source that has plain rows of the arithmetic's dtype."""
        problem = self._problem
        sheet = self._sheet(source[tuple(slice(None) if a in self._axes else s for a, s in enumerate(held.slices()))])
        planes, rows, columns = (positions_of(held, Layout.of(source), problem.boundary, axis) for axis in self._axes)
        faces = np.array([0, sheet.shape[-1]]) - held.start[self._axes[-1]]
        run = tuple(faces.clip(0, len(columns)).tolist())

        def sweep(start: int, stop: int, work: _Work) -> None:
            self._forward(sheet, (planes[start:stop], rows, columns), run, work, spectra[:, start:])

        self._sweep(_spans(*filled, math.prod(self._patch[1:])), sweep)

    def _forward_measured(self, source: Array, held: Region, filled: tuple[int, int], spectra: Array) -> Levels:
        """Transform planes of any source by way of a copy, and measure them there."""
        first = self._axes[0]
        spans = _spans(*filled, math.prod(self._patch[1:]), is_copied=True)
        levels = {}

        def sweep(start: int, stop: int, work: _Work) -> None:
            own = held.start[first] + start, held.start[first] + stop
            slab = Region.of([*held.spans[:first], own, *held.spans[first + 1 :]])
            samples = np.empty(slab.shape, self._problem.dtype)
            extend(source, slab, self._problem.boundary, samples)
            planes = self._sheet(samples)
            levels[start] = measure(planes, 1, planes.shape[1])
            self._forward_contiguous(planes, work, spectra[:, start:])

        self._sweep(spans, sweep)
        return functools.reduce(Levels.joined, (levels[start] for start, _ in spans), Levels())

    def _correlate(self, source: Array, part: Region, spectra: Array) -> Levels:
        """Leave in `spectra` those of the planes of one part of the target. Returns the levels of its patch."""
        problem = self._problem
        first = self._axes[0]
        held = problem.footprint(part)
        # What a patch lacks of its footprint are zeros of the boundary, and it wraps round into as many.
        held = held.intersection(Region.whole(problem.stencil.spread(self._patch, source.ndim, 1)).moved(held.start))
        filled = 0, held.shape[first]
        if has_zeros_beyond(problem, first):
            low, high = np.clip(np.array([0, source.shape[first]]) - held.start[first], *filled).tolist()
            filled = low, high
        levels = Levels()
        is_plain = source.dtype == problem.dtype and has_plain_rows(Layout.of(source))
        if are_rules_off() and is_plain and self._axes[-1] == source.ndim - 1:
            self._forward_in_place(source, held, filled, spectra)
        else:
            levels = self._forward_measured(source, held, filled, spectra)
        # A value that isn't finite spreads to every frequency of its plane.
        if problem.may_have_holes and not np.isfinite(spectra[0, slice(*filled)]).all():
            raise patch_fft.NotFinite
        key = problem.stencil.digest, self._patch[1:], "planes", problem.dtype
        weights = self._runtime.spectra.get(key, self._weights)
        depth = self._patch[0]

        def sweep(start: int, stop: int, work: _Work) -> None:
            columns = spectra[start], _pitch(spectra), stop - start, *filled, part.shape[first]
            factors = weights[start], _pitch(weights), problem.stencil.shape[0]
            self._sweeps.call("correlate_columns", *columns, *factors, depth, *self._across, *work[2:])

        self._sweep(_spans(0, len(spectra), depth * GROUP), sweep)
        return levels

    def _store(self, spectra: Array, formula: Formula, arrays: Sequence[Array]) -> None:
        """Transform back, and run a formula on the result and on the sheets of its other arrays."""
        from haloconv_workers.cpu.formula_code import CompiledFormula, table_of

        depth, *valid = arrays[-1].shape
        plane = Layout.contiguous(self._work_shapes[0], self._problem.dtype)
        compiled = CompiledFormula(formula, [plane, *map(Layout.of, arrays)])
        others = table_of(arrays)

        def sweep(start: int, stop: int, work: _Work) -> None:
            table = np.array([(work[0].ctypes.data, 0, *plane.strides), *others], np.int64)
            planes = spectra, _pitch(spectra), start, stop, *valid
            code = compiled.address, table, compiled.constants
            self._sweeps.call("inverse_planes", *planes, *code, self._untwists, *self._within, *work[:3])

        self._sweep(_spans(0, depth, math.prod(self._patch[1:])), sweep)

    def _parts(self) -> tuple[Iterator[Region], Array]:
        """The parts of the target, and an array for their spectra in turn."""
        spectra = aligned_empty(_spectra_shape(self._patch, self._patch[0]), self._problem.dtype)
        return Region.whole(self._problem.target.shape).split(self._step), spectra

    def attempt(self, source: Array, target: Array) -> list[tuple[Region, Noise]]:
        """See `patch_fft.Attempt`."""
        noises = []
        parts, spectra = self._parts()
        for part in parts:
            noise = noise_of(self._problem, self._problem.stencil, self._correlate(source, part, spectra))
            out = self._sheet(target[part.slices()])
            self._store(spectra, _FLUSH, [np.broadcast_to(out.dtype.type(noise.size), out.shape), out])
            noises.append((part, noise))
        return noises

    def finish(self, formula: Formula, source: Array, arrays: Sequence[Array]) -> None:
        """Correlate a finite source with no rules for the rounding, and store through a formula."""
        parts, spectra = self._parts()
        for part in parts:
            self._correlate(source, part, spectra)
            self._store(spectra, formula, [self._sheet(array[part.slices()]) for array in arrays])


def _thread_bytes(patch: Shape, dtype: DType) -> int:
    """A thread's work arrays, and its copy of the planes that it is measuring."""
    plane = math.prod(patch[1:])
    copied = min(ceil_div(_SHARE_SAMPLES, plane), patch[0]) * plane
    return (sum(map(math.prod, _work_shapes(patch, dtype))) + 2 * copied) * dtype.itemsize


def scratch_bytes(patch: Shape, dtype: DType) -> int:
    """The temporary memory of a call on one core."""
    return math.prod(_spectra_shape(patch, patch[0])) * dtype.itemsize + _thread_bytes(patch, dtype)


def weights_bytes(patch: Shape, taps: int, dtype: DType) -> int:
    """The memory of the spectra of this many planes of weights."""
    return math.prod(_spectra_shape(patch, taps)) * dtype.itemsize
