"""Overlap-save FFT correlation on the CPU, with `scipy.fft` on the calling thread."""

from __future__ import annotations

import math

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
            lambda: half_spectrum((stencil.dense != 0) * 1.0 if support else stencil.dense, patch).astype(dtype),
        )
        return values.reshape(stencil.spread(values.shape, ndim, 1))

    def run(source: Array, target: Array) -> None:
        for part in Region.whole(problem.target.shape).split(step):
            held = problem.footprint(part)
            shape = tuple(map(max, lengths, held.shape))
            samples = (np.empty if shape == held.shape else np.zeros)(shape, problem.dtype)
            extend(source, held, problem.boundary, samples[held.slices(held)])
            finite = np.isfinite(samples)
            clean = finite.all()
            if not clean:
                samples[~finite] = 0
            with np.errstate(over="ignore", invalid="ignore"):
                values = forward(samples, stencil.axes)
                holes = None if clean else forward(1.0 - finite, stencil.axes)
                for member, out in zip(problem.stencils, problem.each(target)):
                    product = np.multiply(
                        values, spectrum(member, support=False), out=None if problem.others else values
                    )
                    result = inverse(product, stencil.axes, patch[-1], part.shape)
                    if holes is not None:
                        counts = inverse(holes * spectrum(member, support=True), stencil.axes, patch[-1], part.shape)
                        result[counts > 0.5] = np.nan
                    out[part.slices()] = result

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
    scratch = 5 * max(math.prod(patch), _BATCH_SAMPLES) * itemsize
    detail = f"patches of {'x'.join(map(str, patch))}"
    return Scheme(
        "patch_fft",
        detail,
        seconds * planes * (1 + 0.5 * len(problem.others)),
        scratch,
        lambda runtime: _bind(runtime, problem, patch),
    )
