"""Overlap-save FFT correlation on the CPU, with `scipy.fft`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.cpu.mending import Mender, measure_patch, noise_of
from haloconv_workers.engines.cpu.transforms import BATCH_SAMPLES, axis_cost, forward, inverse, outputs_of, samples_in
from haloconv_workers.engines.patches import Costs, cheapest_patch, half_spectrum
from haloconv_workers.engines.rounding import Noise

PATCH_BYTES = 96 << 20
"""Larger patches are used only when the weights need them."""
_SECONDS_PER_CALL = 150e-6
_WIDE_BYTES = 8
"""Bytes for each sample of a patch in float64, in which holes are counted and weights are transformed."""


class NotFinite(Exception):
    """A scheme that can't keep NaN or infinity in its place has met one."""


Attempt = Callable[[Array, Array], list[tuple[Region, Noise]]]
"""An `Operation` that returns the noise in each part of the target, or raises `NotFinite`."""


def _bind(runtime: Runtime, problem: Problem, patch: Shape, mender: Mender) -> Operation:
    stencil = problem.stencil
    ndim = len(problem.taps)
    lengths = stencil.spread(patch, ndim, 1)
    step = outputs_of(problem, patch)

    def spectrum(stencil: Stencil, support: bool) -> Array:
        dtype = np.complex128 if support else np.result_type(problem.dtype, np.complex64)
        values = runtime.spectra.get(
            (stencil.digest, patch, support, dtype),
            lambda: half_spectrum((stencil.dense != 0) * 1.0 if support else stencil.dense, patch).astype(
                dtype, copy=False
            ),
        )
        return values.reshape(stencil.spread(values.shape, ndim, 1))

    def correlate(samples: Array, valid: Shape, noises: Sequence[Noise], support: bool) -> Iterator[Array]:
        """The result for each stencil. With `support`, the samples mark holes, and each result counts them."""
        values = forward(samples.astype(np.float64) if support else samples, stencil.axes)
        for member, noise in zip(problem.stencils, noises):
            product = np.multiply(values, spectrum(member, support), out=None if problem.others else values)
            yield inverse(product, stencil.axes, patch[-1], valid, 0.0 if support else noise.size)
            del product

    def fill(source: Array, part: Region, outs: Sequence[Array]) -> None:
        held = problem.footprint(part)
        shape = tuple(map(max, lengths, held.shape))
        samples = (np.empty if shape == held.shape else np.zeros)(shape, problem.dtype)
        extend(source, held, problem.boundary, samples[held.slices(held)])
        levels = measure_patch(samples, stencil, held.shape)
        holes = None
        if not 0 < levels.total < math.inf and not np.isfinite(samples).all():
            holes = ~np.isfinite(samples)
            samples[holes] = 0
            levels = measure_patch(samples, stencil, held.shape)
        noises = [noise_of(problem, member, levels) for member in problem.stencils]
        # Each array goes as soon as it has been used, since a large patch takes more memory than its block.
        results = correlate(samples, part.shape, noises, support=False)
        for out in outs:
            out[...] = next(results)
        del samples, results
        for member, noise, out in zip(problem.stencils, noises, outs):
            if noise.is_troubled:
                mender.mend(source, member, part, noise.size, out)
        if holes is not None:
            counts = correlate(holes, part.shape, noises, support=True)
            for out in outs:
                out[next(counts) > 0.5] = np.nan

    def run(source: Array, target: Array) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for part in Region.whole(problem.target.shape).split(step):
                fill(source, part, [out[part.slices()] for out in problem.each(target)])

    return run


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
        calls = _SECONDS_PER_CALL / np.clip(BATCH_SAMPLES // samples, 1, planes)
        return transform_seconds(samples * itemsize, axes) + calls

    patch, seconds = cheapest_patch(extents, problem.stencil.shape, axis_cost, patch_cost)
    # A patch, its transform and its mask are held while the weights are transformed.
    sample_bytes = 2 * itemsize + 2 + _WIDE_BYTES * (2 if problem.others else 1)
    if problem.may_have_holes:
        sample_bytes = max(sample_bytes, 2 + _WIDE_BYTES * (3 if problem.others else 2))
    samples = samples_in(patch)
    scratch = sample_bytes * max(samples, BATCH_SAMPLES)
    mender = Mender.within(problem, scratch)
    spectra = len(problem.stencils) * samples * (itemsize + (_WIDE_BYTES if problem.may_have_holes else 0))
    detail = f"patches of {'x'.join(map(str, patch))}"
    return Scheme(
        "patch_fft",
        detail,
        seconds * planes * (1 + 0.5 * len(problem.others)),
        max(scratch, mender.scratch),
        lambda runtime: _bind(runtime, problem, patch, mender),
        spectra=spectra,
    )


def guarded(
    problem: Problem,
    plain: Scheme,
    detail: str,
    seconds: float,
    scratch: int,
    spectra: int,
    bind_attempt: Callable[[Runtime], Attempt],
) -> Scheme:
    """A scheme that makes a quick attempt and mends its troubled parts. `plain` takes over if a value isn't finite.

    The attempt's arrays are freed before either of those makes its own.
    """
    mender = Mender.within(problem, scratch)

    def bind(runtime: Runtime) -> Operation:
        attempt = bind_attempt(runtime)
        fall_back = plain.bind(runtime)

        def run(source: Array, target: Array) -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                try:
                    parts = attempt(source, target)
                except NotFinite:
                    parts = []
                for part, noise in parts:
                    if noise.is_troubled:
                        mender.mend(source, problem.stencil, part, noise.size, target[part.slices()])
            if not parts:
                fall_back(source, target)

        return run

    scratch = max(scratch, mender.scratch)
    if problem.may_have_holes:
        scratch = max(scratch, plain.scratch)
        spectra += plain.spectra
    return Scheme("patch_fft", detail, seconds, scratch, bind, spectra=spectra)
