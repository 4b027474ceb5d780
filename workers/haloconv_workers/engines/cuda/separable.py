"""The separable engine: one 1-D pass for each axis, with neighbouring passes fused where they fit in a tile."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Operation
from haloconv_workers.core.problem import Method, Problem, Scheme
from haloconv_workers.cuda.frame import Frame
from haloconv_workers.cuda.runtime import CudaRuntime, on_cuda
from haloconv_workers.engines.cuda import direct, sweep, volume
from haloconv_workers.engines.cuda.tiles import MAX_LENGTH, Tiles, pack_weights, tilings
from haloconv_workers.engines.passes import joined, split

_GROUPINGS = {1: [[[0]]], 2: [[[0, 1]], [[1], [0]]], 3: [[[0, 1, 2]], [[1, 2], [0]], [[2], [1], [0]]]}
"""For each number of axes, the ways to share them among passes."""


def bind_pass(problem: Problem, frame: Frame, tiles: Tiles, runtime: CudaRuntime) -> Operation:
    """Bind a kernel that takes one factor of the weights for each of its axes."""
    factors = problem.stencil.factors(problem.dtype)
    assert factors is not None
    dims = frame.dims[1:] if frame.z.axis is None else frame.dims
    weights = np.concatenate([np.ones(1) if dim.axis is None else factors[dim.axis] for dim in dims])
    arguments = frame.pack(problem.dtype), tiles.pack(), pack_weights(weights, problem.dtype)
    return runtime.launcher(tiles.kernel, tiles.blocks, *arguments)


def _one_pass(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    stencil = problem.stencil
    frame = Frame.of(problem).filled()
    skip_zeros = stencil.nonzero < stencil.size
    options = [
        *sweep.tilings(gpu, problem, frame, skip_zeros),
        *volume.tilings(gpu, problem, frame, "separable", skip_zeros),
    ]
    if len(stencil.axes) == 1:
        yield from direct.schemes(gpu, problem)
    elif frame.z.axis is None and max(stencil.shape) <= MAX_LENGTH:
        options += tilings(gpu, problem, frame, "separable", frame.taps, skip_zeros)
    for tiles in options:
        yield Scheme("separable", tiles.detail, tiles.seconds, 0, on_cuda(bind_pass, problem, frame, tiles))


def in_passes(
    gpu: Gpu, problem: Problem, method: Method, one_pass: Callable[[Gpu, Problem], Iterable[Scheme]]
) -> Iterator[Scheme]:
    """The schemes for separable weights in which `one_pass` offers every pass."""
    factors = problem.stencil.factors(problem.dtype)
    if factors is None:
        return
    for groups in _GROUPINGS[len(factors)]:
        passes = list(split(problem, factors, groups))
        options = [sorted(one_pass(gpu, part), key=lambda scheme: scheme.seconds) for part in passes]
        for chosen in itertools.islice(zip(*options), None if len(passes) == 1 else 1):
            yield dataclasses.replace(joined(passes, chosen), method=method)


def schemes(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    return in_passes(gpu, problem, "separable", _one_pass)
