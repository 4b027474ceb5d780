"""Overlap-save FFT correlation on the CPU, with `scipy.fft` on the calling thread."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.patches import Costs, cheapest_patch, half_spectrum

_BATCH_SAMPLES = 1 << 17
"""Small patches are transformed together along batch axes, up to this many samples."""
PATCH_BYTES = 96 << 20
"""Larger patches are used only when the weights need them."""
_SECONDS_PER_CALL = 150e-6
_WIDE_BYTES = 8
"""Bytes for each sample of a patch in float64, in which holes are counted and weights are transformed."""


class NotFinite(Exception):
    """A scheme that can't keep NaN or infinity in its place has met one."""


def forward(patch: Array, axes: Shape) -> Array:
    import scipy.fft

    values = scipy.fft.rfft(patch, axis=axes[-1])
    for axis in axes[-2::-1]:
        values = scipy.fft.fft(values, axis=axis, overwrite_x=True)
    return values


def inverse(values: Array, axes: Shape, length: int, valid: Shape) -> Array:
    """The first `valid` values. Each pass drops what the next doesn't need. `length` is the patch's last."""
    import scipy.fft

    for axis in axes:
        if axis == axes[-1]:
            values = scipy.fft.irfft(values, length, axis=axis, overwrite_x=True)
        else:
            values = scipy.fft.ifft(values, axis=axis, overwrite_x=True)
        values = values[(slice(None),) * axis + (slice(valid[axis]),)]
    return values


def _bind(runtime: Runtime, problem: Problem, patch: Shape) -> Operation:
    stencil = problem.stencil
    ndim = len(problem.taps)
    lengths = stencil.spread(patch, ndim, 1)
    step = [n - k + 1 for n, k in zip(lengths, problem.taps)]
    room = _BATCH_SAMPLES // math.prod(patch)
    for axis in reversed(range(ndim)):
        if axis not in stencil.axes:
            step[axis] = max(1, min(room, problem.target.shape[axis]))
            room //= step[axis]

    def spectrum(stencil: Stencil, support: bool) -> Array:
        dtype = np.complex128 if support else np.result_type(problem.dtype, np.complex64)
        values = runtime.spectra.get(
            (stencil.digest, patch, support, dtype),
            lambda: half_spectrum((stencil.dense != 0) * 1.0 if support else stencil.dense, patch).astype(
                dtype, copy=False
            ),
        )
        return values.reshape(stencil.spread(values.shape, ndim, 1))

    def correlate(samples: Array, valid: Shape, support: bool) -> Iterator[Array]:
        """The result for each stencil. With `support`, the samples mark holes, and each result counts them."""
        values = forward(samples.astype(np.float64) if support else samples, stencil.axes)
        for member in problem.stencils:
            product = np.multiply(values, spectrum(member, support), out=None if problem.others else values)
            yield inverse(product, stencil.axes, patch[-1], valid)
            del product

    def fill(source: Array, part: Region, outs: Sequence[Array]) -> None:
        held = problem.footprint(part)
        shape = tuple(map(max, lengths, held.shape))
        samples = (np.empty if shape == held.shape else np.zeros)(shape, problem.dtype)
        extend(source, held, problem.boundary, samples[held.slices(held)])
        finite = np.isfinite(samples)
        holes = None if finite.all() else ~finite
        del finite
        if holes is not None:
            samples[holes] = 0
        # Each array goes as soon as it has been used, since a large patch takes more memory than its block.
        results = correlate(samples, part.shape, support=False)
        for out in outs:
            out[...] = next(results)
        del samples, results
        if holes is not None:
            counts = correlate(holes, part.shape, support=True)
            for out in outs:
                out[next(counts) > 0.5] = np.nan

    def run(source: Array, target: Array) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for part in Region.whole(problem.target.shape).split(step):
                fill(source, part, [out[part.slices()] for out in problem.each(target)])

    return run


def axis_cost(n: int) -> float:
    # Lengths with a large power of two in them crowd the same cache sets.
    return 0.6 + 0.25 * math.log2(n) + (0.3 if n % 512 == 0 else 0)


def transform_seconds(nbytes: Costs, axes: Costs) -> Costs:
    """There and back, for a patch whose `axis_cost`s sum to `axes`."""
    spill = 1 + 0.1 * np.log2(np.maximum(nbytes / (1 << 20), 1)) + np.maximum(nbytes / PATCH_BYTES - 1, 0)
    seconds: Costs = nbytes / 4 * (axes + 1.5) * spill * 1e-9
    return seconds


def scheme(problem: Problem) -> Scheme:
    itemsize = problem.dtype.itemsize
    extents = tuple(problem.target.shape[axis] for axis in problem.stencil.axes)
    planes = problem.target.size // math.prod(extents)

    def patch_cost(samples: Costs, axes: Costs) -> Costs:
        calls = _SECONDS_PER_CALL / np.clip(_BATCH_SAMPLES // samples, 1, planes)
        return transform_seconds(samples * itemsize, axes) + calls

    patch, seconds = cheapest_patch(extents, problem.stencil.shape, axis_cost, patch_cost)
    # A patch, its transform and its mask are held while the weights are transformed.
    sample_bytes = 2 * itemsize + 2 + _WIDE_BYTES * (2 if problem.others else 1)
    if problem.may_have_holes:
        sample_bytes = max(sample_bytes, 2 + _WIDE_BYTES * (3 if problem.others else 2))
    # A half spectrum has one column more than half of the patch's.
    samples = math.prod(patch[:-1]) * (patch[-1] + 2)
    scratch = sample_bytes * max(samples, _BATCH_SAMPLES)
    spectra = len(problem.stencils) * samples * (itemsize + (_WIDE_BYTES if problem.may_have_holes else 0))
    detail = f"patches of {'x'.join(map(str, patch))}"
    return Scheme(
        "patch_fft",
        detail,
        seconds * planes * (1 + 0.5 * len(problem.others)),
        scratch,
        lambda runtime: _bind(runtime, problem, patch),
        spectra=spectra,
    )


def guarded(problem: Problem, quick: Scheme, plain: Scheme) -> Scheme:
    """A scheme that runs `quick`, and `plain` in its place if `quick` meets a value that isn't finite.

    The operation of `quick` says so by raising `NotFinite`. Its arrays are freed before `plain` makes its own.
    """

    def bind(runtime: Runtime) -> Operation:
        attempt = quick.bind(runtime)
        fall_back = plain.bind(runtime)

        def run(source: Array, target: Array) -> None:
            with contextlib.suppress(NotFinite):
                attempt(source, target)
                return
            fall_back(source, target)

        return run

    if not problem.may_have_holes:
        return dataclasses.replace(quick, bind=bind)
    scratch = max(quick.scratch, plain.scratch)
    return dataclasses.replace(quick, bind=bind, scratch=scratch, spectra=quick.spectra + plain.spectra)
