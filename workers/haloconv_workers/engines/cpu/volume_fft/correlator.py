"""3-D weights on the CPU by an FFT of our own, in three sweeps over a patch: planes, across them, and planes back.

A plane stays in a core's cache through its transform. Only the planes that hold something are transformed, and only
those with outputs are transformed back. The last sweep stores through a formula. `patches.py` chooses the patch,
`sweeps.py` writes the sweeps, and `workspace.py` calls them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.formula import Formula, call, record_formula
from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cpu.helpers import share_out
from haloconv_workers.engines.cpu import patch_fft
from haloconv_workers.engines.cpu.flat_arrays import has_plain_rows, positions_of
from haloconv_workers.engines.cpu.mending import measure, noise_of
from haloconv_workers.engines.cpu.sizes import aligned_empty
from haloconv_workers.engines.cpu.volume_fft.patches import Patches, has_zeros_beyond
from haloconv_workers.engines.cpu.volume_fft.workspace import Workspace, spectra_shape, work_bytes
from haloconv_workers.engines.rounding import Levels, Noise, are_rules_off

_COPIED_SAMPLES = 1 << 18
"""Planes that must be copied before their transform are copied about this many samples at a time."""
_FLUSH = record_formula(2, lambda value, noise: [call("where", abs(value) < noise, 0.0, value)])


def _copied_planes(patch: Shape) -> int:
    return min(ceil_div(_COPIED_SAMPLES, math.prod(patch[1:])), patch[0])


def _core_bytes(patch: Shape, dtype: DType) -> int:
    """A core's work arrays, and the planes that it copies, with a temporary of their size."""
    return work_bytes(patch, dtype) + 2 * _copied_planes(patch) * math.prod(patch[1:]) * dtype.itemsize


def scratch_bytes(patch: Shape, dtype: DType) -> int:
    """The temporary memory of a call on one core."""
    return math.prod(spectra_shape(patch, patch[0])) * dtype.itemsize + _core_bytes(patch, dtype)


def weights_bytes(patch: Shape, taps: int, dtype: DType) -> int:
    """The memory of the spectra of this many planes of weights."""
    return math.prod(spectra_shape(patch, taps)) * dtype.itemsize


class Correlator:
    """One problem, bound to its patches. Each array of the problem is seen as 3-D sheets along the weights' axes."""

    def __init__(self, runtime: Runtime, problem: Problem, patches: Patches) -> None:
        self._runtime = runtime
        self._problem = problem
        self._axes = problem.stencil.axes
        self._patch = patches.shape
        self._step = problem.stencil.spread(patches.outputs, len(problem.taps), 1)

    def _sheet(self, array: Array) -> Array:
        """An array whose other axes have length 1, without those."""
        return array[tuple(slice(None) if axis in self._axes else 0 for axis in range(array.ndim))]

    def _forward_copies(self, space: Workspace, span: Shape, copy: Callable[[int, int], Array], spectra: Array) -> None:
        """Transform a span of planes, which `copy` gives a few at a time, from the start and the end of those."""
        low, high = span
        count = _copied_planes(self._patch)

        def transform(starts: Iterator[int]) -> None:
            for start in starts:
                space.forward_contiguous(copy(start, min(start + count, high)), spectra[:, start:])

        share_out(transform, range(low, high, count), _core_bytes(self._patch, self._problem.dtype))

    def _weights(self, space: Workspace) -> Array:
        """The spectra of the weights' planes."""
        dense = self._problem.stencil.dense
        dtype = self._problem.dtype
        # Weights far under the rounding of the largest add nothing to an FFT but subnormal numbers, which are slow.
        negligible = max(dense.max(), -dense.min()) * float(np.finfo(dtype).eps) ** 3

        def copy(start: int, stop: int) -> Array:
            planes = dense[start:stop].astype(dtype)
            planes[np.abs(planes) < negligible] = 0
            return planes

        spectra = aligned_empty(spectra_shape(self._patch, len(dense)), dtype)
        self._forward_copies(space, (0, len(dense)), copy, spectra)
        return spectra

    def _forward_in_place(self, space: Workspace, source: Array, held: Region, filled: Shape) -> None:
        """Transform planes straight from a source that has plain rows of the arithmetic's dtype."""
        boundary = self._problem.boundary
        sheet = self._sheet(source[tuple(slice(None) if a in self._axes else s for a, s in enumerate(held.slices()))])
        planes, rows, columns = (positions_of(held, Layout.of(source), boundary, axis) for axis in self._axes)
        faces = np.array([0, sheet.shape[-1]]) - held.start[-1]
        run = tuple(faces.clip(0, len(columns)).tolist())
        low, high = filled
        space.forward(sheet, (planes[low:high], rows, columns), run, boundary.cval, space.spectra[:, low:])

    def _forward_measured(self, space: Workspace, source: Array, held: Region, filled: Shape) -> Levels:
        """Transform planes of any source by way of copies, and measure those."""
        first = self._axes[0]
        levels = {}

        def copy(start: int, stop: int) -> Array:
            own = held.start[first] + start, held.start[first] + stop
            slab = Region.of([*held.spans[:first], own, *held.spans[first + 1 :]])
            samples = np.empty(slab.shape, self._problem.dtype)
            extend(source, slab, self._problem.boundary, samples)
            planes = self._sheet(samples)
            levels[start] = measure(planes, 1, planes.shape[1])
            return planes

        self._forward_copies(space, filled, copy, space.spectra)
        return functools.reduce(Levels.joined, (levels[start] for start in sorted(levels)), Levels())

    def _correlate(self, space: Workspace, source: Array, part: Region) -> Levels:
        """Leave in the workspace the spectra of the planes of one part of the target. Returns its patch's levels."""
        problem = self._problem
        stencil = problem.stencil
        first = self._axes[0]
        held = problem.footprint(part)
        # What a patch lacks of its footprint are zeros of the boundary, and it wraps round into as many.
        held = held.intersection(Region.whole(stencil.spread(self._patch, source.ndim, 1)).moved(held.start))
        filled: Shape = 0, held.shape[first]
        if has_zeros_beyond(problem, first):
            faces = np.array([0, source.shape[first]]) - held.start[first]
            filled = tuple(faces.clip(0, held.shape[first]).tolist())
        levels = Levels()
        is_plain = source.dtype == problem.dtype and has_plain_rows(Layout.of(source))
        if are_rules_off() and is_plain and self._axes[-1] == source.ndim - 1:
            self._forward_in_place(space, source, held, filled)
        else:
            levels = self._forward_measured(space, source, held, filled)
        # A value that isn't finite spreads to every frequency of its plane.
        if problem.may_have_holes and not np.isfinite(space.spectra[0, slice(*filled)]).all():
            raise patch_fft.NotFinite
        key = stencil.digest, self._patch[1:], "planes", problem.dtype
        weights = self._runtime.spectra.get(key, lambda: self._weights(space))
        space.correlate(filled, weights, stencil.shape[0], part.shape[first])
        return levels

    def _parts(self) -> Iterator[Region]:
        return Region.whole(self._problem.target.shape).split(self._step)

    def attempt(self, source: Array, target: Array) -> list[tuple[Region, Noise]]:
        """See `patch_fft.Attempt`."""
        space = Workspace(self._patch, self._problem.dtype)
        noises = []
        for part in self._parts():
            noise = noise_of(self._problem, self._problem.stencil, self._correlate(space, source, part))
            out = self._sheet(target[part.slices()])
            space.store(_FLUSH, [np.broadcast_to(out.dtype.type(noise.size), out.shape), out])
            noises.append((part, noise))
        return noises

    def finish(self, formula: Formula, source: Array, arrays: Sequence[Array]) -> None:
        """Correlate a finite source with no rules for the rounding, and store through a formula."""
        space = Workspace(self._patch, self._problem.dtype)
        for part in self._parts():
            self._correlate(space, source, part)
            space.store(formula, [self._sheet(array[part.slices()]) for array in arrays])
