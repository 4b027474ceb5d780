"""3-D correlation on the CPU: a 2-D FFT of each plane, and a direct sum of the spectra along the first axis.

A plane stays in the cache through its transform, where a 3-D FFT's pass across the planes would wait for memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.device import Cpu
from haloconv_workers.core.layout import Array
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import Region, Shape, ceil_div, even_share, round_up
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.cpu import patch_fft, transforms, vector_fft
from haloconv_workers.engines.cpu.mending import measure, noise_of
from haloconv_workers.engines.patches import Costs, cheapest_patch, half_spectrum
from haloconv_workers.engines.rounding import Levels, Noise

_BATCH_SAMPLES = 1 << 19
_BATCH_COPIES = 3
"""The temporaries of a batch of planes while it is transformed, in either direction."""
_MOST_TAPS = 128
"""Along the first axis. Longer sums would be slow, and round worse than an FFT."""
_SECONDS_PER_TAP_BYTE = 0.016e-9
_COPYING = 1.35
"""How much longer a transform takes when its spectrum is stored and fetched again."""


def _bind(runtime: Runtime, problem: Problem, patch: Shape, depth: int) -> patch_fft.Attempt:
    from haloconv_workers.engines.cpu.plane_sums import STRIP, arrange, sum_planes

    stencil = problem.stencil
    ndim = len(problem.taps)
    first = problem.stencil.axes[0]
    step = stencil.spread((depth, *(n - k + 1 for n, k in zip(patch, stencil.shape[1:]))), ndim, 1)
    half = (patch[0], patch[1] // 2 + 1)
    dtype = np.result_type(problem.dtype, np.complex64)
    points = math.prod(half)
    width = round_up(math.prod(half), STRIP // 2)
    batch = ceil_div(_BATCH_SAMPLES, math.prod(patch))

    def weights() -> Array:
        spectra = np.zeros((stencil.shape[0], width), dtype)
        for row, plane in zip(spectra, stencil.dense):
            row[:points] = half_spectrum(plane, patch).ravel()
        return arrange(spectra)

    def slabs(region: Region, spectra: Array) -> Iterator[tuple[Region, Array]]:
        """A few planes at a time, with their spectra."""
        spans = region.spans
        (start, stop) = region.spans[first]
        for z in range(start, stop, batch):
            end = min(stop, z + batch)
            rows = spectra[z - start : end - start, :points]
            yield Region.of([*spans[:first], (z, end), *spans[first + 1 :]]), rows.reshape(-1, *half)

    def run(source: Array, target: Array) -> list[tuple[Region, Noise]]:
        noises = []
        spectra = np.zeros((depth + stencil.shape[0] - 1, width), dtype)
        for part in Region.whole(target.shape).split(step):
            held = problem.footprint(part)
            samples = np.zeros(stencil.spread((batch, *patch), ndim, 1), problem.dtype)
            levels = Levels()
            for slab, rows in slabs(held, spectra):
                extend(source, slab, problem.boundary, samples[slab.slices(slab)])
                planes = samples.reshape(batch, *patch)[: len(rows)]
                levels = levels.joined(measure(planes, 1, held.shape[stencil.axes[1]]))
                rows[...] = transforms.forward(planes, (1, 2))
                # These are the sums of the planes' values.
                if not np.isfinite(rows[:, 0, 0]).all():
                    raise patch_fft.NotFinite
            filters = runtime.spectra.get((stencil.digest, patch, "planes", dtype), weights)
            sum_planes(spectra[: held.shape[first]].view(problem.dtype), filters)
            noise = noise_of(problem, stencil, levels)
            for slab, rows in slabs(part, spectra):
                valid = tuple(slab.shape[axis] for axis in stencil.axes)
                target[slab.slices()] = transforms.inverse(rows, (1, 2), patch[1], valid, noise.size).reshape(
                    slab.shape
                )
            noises.append((part, noise))
        return noises

    return run


def schemes(_: Cpu, problem: Problem) -> Iterator[Scheme]:
    """The scheme of `patch_fft`, that of `vector_fft`, and for 3-D weights one that transforms planes."""
    yield (plain := patch_fft.scheme(problem))
    yield from vector_fft.schemes(problem, plain)
    stencil = problem.stencil
    itemsize = problem.dtype.itemsize
    if len(stencil.axes) < 3 or problem.others or (taps := stencil.shape[0]) > _MOST_TAPS:
        return
    length, *extents = (problem.target.shape[axis] for axis in stencil.axes)

    def depth_for(samples: Costs) -> Costs:
        return np.clip(patch_fft.PATCH_BYTES // (samples * itemsize) - taps + 1, min(taps, length), length)

    def plane_cost(samples: Costs, axes: Costs) -> Costs:
        """The seconds for one plane of the target. Half of a transform's cost is also spent on the halo."""
        both_ways = _COPYING * patch_fft.transform_seconds(samples * itemsize, axes)
        crowding = np.maximum(2 * taps * samples * itemsize / patch_fft.PATCH_BYTES - 1, 0)
        sums = samples * itemsize * (taps + 16) * _SECONDS_PER_TAP_BYTE
        cost: Costs = (both_ways * (1 + (taps - 1) / depth_for(samples) / 2) + sums) * (1 + crowding)
        return cost

    patch, seconds = cheapest_patch(tuple(extents), stencil.shape[1:], transforms.axis_cost, plane_cost)
    depth = even_share(length, int(depth_for(np.array(math.prod(patch)))))
    plane_bytes = patch[0] * (patch[1] + 2) * itemsize
    batch = ceil_div(_BATCH_SAMPLES, math.prod(patch))
    # Beside the spectra of its planes, a call holds either copies of one batch or the weights before they are arranged.
    planes = depth + taps + batch + max(_BATCH_COPIES * batch, taps + _BATCH_COPIES)
    yield patch_fft.guarded(
        problem,
        plain,
        f"planes of {patch[0]}x{patch[1]}",
        seconds * problem.target.size / math.prod(extents),
        planes * plane_bytes,
        taps * plane_bytes,
        lambda runtime: _bind(runtime, problem, patch, depth),
    )
