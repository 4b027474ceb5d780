"""The separable engine: one 1-D pass for each axis, with neighbouring passes fused where they fit in a tile."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from haloconv_workers.device import Gpu
from haloconv_workers.engines.cuda import direct
from haloconv_workers.engines.cuda.frame import Frame
from haloconv_workers.engines.cuda.tiles import MAX_LENGTH, Tiles, pack_weights, tilings
from haloconv_workers.engines.problem import Problem, Scheme
from haloconv_workers.layout import Layout, Operation
from haloconv_workers.stencil import Stencil, Weights

if TYPE_CHECKING:
    from haloconv_workers.engines.cuda.runtime import CudaRuntime


def _bind_fused(problem: Problem, frame: Frame, tiles: Tiles, runtime: CudaRuntime) -> Operation:
    factors = problem.stencil.factors(problem.dtype)
    assert factors is not None
    weights = np.concatenate([np.ones(1) if dim.axis is None else factors[dim.axis] for dim in frame.dims])
    arguments = frame.pack(problem.dtype), tiles.pack(), pack_weights(weights, problem.dtype)
    return runtime.launcher(tiles.kernel, tiles.blocks, *arguments)


def _one_pass(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    stencil = problem.stencil
    if len(stencil.axes) == 1:
        yield from direct.schemes(gpu, problem)
    elif max(stencil.shape) <= MAX_LENGTH:
        frame = Frame.of(problem).filled()
        for tiles in tilings(gpu, problem, frame, "separable", frame.taps, stencil.nonzero < stencil.size):
            yield Scheme(
                "separable", tiles.detail, tiles.seconds, 0, functools.partial(_bind_fused, problem, frame, tiles)
            )


def _passes(problem: Problem, factors: Sequence[Weights], groups: Sequence[Sequence[int]]) -> Iterator[Problem]:
    """One problem for each group of the stencil's axes. A constant boundary is filtered along with the data."""
    stencil, boundary, source = problem.stencil, problem.boundary, problem.source
    for group in groups:
        axes = tuple(stencil.axes[i] for i in group)
        part = Stencil(axes, tuple(stencil.anchor[i] for i in group), [factors[i] for i in group])
        shape = tuple(problem.target.shape[a] if a in axes else n for a, n in enumerate(source.shape))
        target = problem.target if group is groups[-1] else Layout.contiguous(shape, problem.dtype)
        yield Problem(part, boundary, source, target, tuple(o * (a in axes) for a, o in enumerate(problem.offset)))
        boundary, source = boundary._replace(cval=boundary.cval * part.total), target


def _bind(passes: Sequence[Problem], chosen: Sequence[Scheme], runtime: CudaRuntime) -> Operation:
    return runtime.chain([(scheme.bind(runtime), one.target) for scheme, one in zip(chosen, passes)])


def schemes(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    factors = problem.stencil.factors(problem.dtype)
    if factors is None:
        return
    for groups in {1: [[[0]]], 2: [[[0, 1]], [[1], [0]]], 3: [[[0, 1, 2]], [[1, 2], [0]], [[2], [1], [0]]]}[
        len(factors)
    ]:
        passes = list(_passes(problem, factors, groups))
        options = [sorted(_one_pass(gpu, one), key=lambda scheme: scheme.seconds) for one in passes]
        scratch = sum(one.target.nbytes for one in passes[:-1])
        for chosen in itertools.islice(zip(*options), None if len(passes) == 1 else 1):
            detail = f"{len(passes)} passes" if len(passes) > 1 else f"one pass, {chosen[0].detail}"
            seconds = sum(scheme.seconds for scheme in chosen)
            yield Scheme("separable", detail, seconds, scratch, functools.partial(_bind, passes, chosen))
