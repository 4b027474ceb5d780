"""2-D weights on the CPU by an FFT of our own, which uses its widest vectors and takes a third of SciPy's time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import Region, ceil_div, even_share, round_up
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Weights
from haloconv_workers.cpu.helpers import share_out
from haloconv_workers.engines.cpu.mending import measure, noise_of
from haloconv_workers.engines.cpu.patch_fft import Attempt, NotFinite, guarded
from haloconv_workers.engines.cpu.sizes import FFT_LANES, FFT_LENGTH, aligned_zeros
from haloconv_workers.engines.rounding import Noise

_LEAST_VALUES = 1 << 20
"""The loop is compiled on its first use, which a small array doesn't repay."""
_PATCHES_A_BAND = 4
_SECONDS_PER_BYTE = 0.55e-9


def _spectrum(weights: Weights, dtype: DType) -> Array:
    """The scaled multiplier for a transposed patch, whose frequencies have their base-4 digits reversed."""
    digits = round(math.log(FFT_LENGTH, 4))
    order = np.arange(FFT_LENGTH).reshape((4,) * digits).T.ravel()
    values = np.conj(np.fft.fft2(weights, (FFT_LENGTH,) * 2, norm="forward"))[np.ix_(order, order)]
    strips = values.reshape(-1, FFT_LANES, FFT_LENGTH).swapaxes(1, 2)
    spectrum = aligned_zeros((2 * values.size,), dtype)
    spectrum[:] = np.stack([strips.real, strips.imag], axis=2).ravel()
    return spectrum


def _scratch(dtype: DType) -> int:
    """The bytes of a thread's two patches, and of its band before and after."""
    return (3 + 2 * _PATCHES_A_BAND) * 2 * FFT_LENGTH**2 * dtype.itemsize


def _bind(runtime: Runtime, problem: Problem, steps: tuple[int, int], count: int) -> Attempt:
    from haloconv_workers.engines.cpu.vector_fft_loop import correlate_band

    stencil = problem.stencil
    dtype = problem.dtype
    ndim = len(problem.taps)
    step_y, step_x = steps
    angles = 2j * np.pi * np.arange(FFT_LENGTH) / FFT_LENGTH
    roots = tuple(np.exp(sign * angles).view(np.float64).astype(dtype) for sign in (-1, 1))
    # An odd number of vectors spreads a strip's rows over the cache.
    pitch = (round_up((count - 1) * step_x + FFT_LENGTH, FFT_LANES) // FFT_LANES | 1) * FFT_LANES
    whole = stencil.spread((2 * step_y, count * step_x), ndim, 1)

    def run(source: Array, target: Array) -> list[tuple[Region, Noise]]:
        noises = []
        spectrum = runtime.spectra.get((stencil.digest, "vectors", dtype), lambda: _spectrum(stencil.dense, dtype))

        def correlate(parts: Iterator[Region]) -> None:
            work = tuple(aligned_zeros((2 * FFT_LENGTH**2,), dtype) for _ in range(2))
            band, out = (aligned_zeros((step_y + FFT_LENGTH, pitch), dtype) for _ in range(2))
            band_in_place, out_in_place = (array.reshape(stencil.spread(array.shape, ndim, 1)) for array in (band, out))
            for part in parts:
                held = problem.footprint(part)
                if part.shape != whole:
                    band[...] = 0
                extend(source, held, problem.boundary, band_in_place[held.slices(held)])
                noise = noise_of(problem, stencil, measure(band, 0, held.shape[stencil.axes[0]]))
                patches = ceil_div(part.shape[stencil.axes[1]], step_x)
                if not correlate_band(band, patches, steps, spectrum, roots, work, dtype.type(noise.size), out):
                    raise NotFinite
                target[part.slices()] = out_in_place[part.slices(part)]
                noises.append((part, noise))

        share_out(correlate, list(Region.whole(target.shape).split(whole)), _scratch(dtype))
        return noises

    return run


def schemes(problem: Problem, plain: Scheme) -> Iterator[Scheme]:
    """`plain` is the scheme of `patch_fft`."""
    stencil = problem.stencil
    if (
        len(stencil.axes) != 2
        or problem.others
        or max(stencil.shape) >= FFT_LENGTH
        or problem.target.size < _LEAST_VALUES
    ):
        return
    rows, columns = (problem.target.shape[axis] for axis in stencil.axes)
    most_y, most_x = (FFT_LENGTH - taps + 1 for taps in stencil.shape)
    steps = even_share(ceil_div(rows, 2), most_y), even_share(columns, most_x)
    across = ceil_div(columns, steps[1])
    patches = ceil_div(rows, 2 * steps[0]) * across * problem.target.size // (rows * columns)
    patch_bytes = 2 * FFT_LENGTH**2 * problem.dtype.itemsize
    yield guarded(
        problem,
        plain,
        f"pairs of {FFT_LENGTH}x{FFT_LENGTH}",
        patches * patch_bytes * _SECONDS_PER_BYTE,
        _scratch(problem.dtype),
        patch_bytes,
        lambda runtime: _bind(runtime, problem, steps, even_share(across, _PATCHES_A_BAND)),
    )
