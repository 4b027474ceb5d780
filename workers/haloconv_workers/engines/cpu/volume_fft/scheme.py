"""Offers the CPU's own 3-D FFT for a problem. `correlator.py` says how it works."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.problem import Finish, Problem, Scheme
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.cpu import patch_fft
from haloconv_workers.engines.cpu.volume_fft.correlator import Correlator, scratch_bytes, weights_bytes
from haloconv_workers.engines.cpu.volume_fft.patches import (
    cheapest_patches,
)
from haloconv_workers.engines.rounding import are_rules_off

_LEAST_SAMPLES = 1 << 17
"""Of the target with its halo. The sweeps are compiled on their first use, which a small array doesn't repay."""


def _within_support(problem: Problem) -> tuple[Problem, tuple[slice, ...]]:
    """The problem for the part of the source that isn't known to be zero, and that part's slices."""
    whole = Region.whole(problem.source.shape)
    support = problem.support if problem.support and problem.support.size else whole
    box = Region.of(
        [(support if axis in problem.stencil.axes else whole).spans[axis] for axis in range(len(whole.stop))]
    )
    offset = tuple(own - start for own, start in zip(problem.offset, box.start))
    return problem._replace(source=problem.source.view(box.shape), offset=offset, support=None), box.slices()


def schemes(problem: Problem, plain: Scheme) -> Iterator[Scheme]:
    """`plain` is the scheme of `patch_fft`."""
    stencil = problem.stencil
    dtype = problem.dtype
    whole = Region.whole(problem.target.shape)
    if len(stencil.axes) != 3 or problem.others or problem.footprint(whole).size < _LEAST_SAMPLES:
        return
    trimmed, window = _within_support(problem)
    patches = cheapest_patches(trimmed)
    patch = patches.shape

    def bind_attempt(runtime: Runtime) -> patch_fft.Attempt:
        correlator = Correlator(runtime, trimmed, patches)
        return lambda source, target: correlator.attempt(source[window], target)

    scheme = patch_fft.guarded(
        problem,
        plain,
        f"three sweeps, patches of {'x'.join(map(str, patch))}",
        patches.seconds,
        scratch_bytes(patch, dtype),
        weights_bytes(patch, stencil.shape[0], dtype),
        bind_attempt,
    )

    def bind_finished(runtime: Runtime, finish: Finish) -> Callable[..., None]:
        from haloconv_workers.cpu.formula_code import can_compile

        correlator = Correlator(runtime, trimmed, patches)
        is_compiled = can_compile(finish.formula, finish.operands, finish.results, dtype)
        correlate = scheme.bind(runtime)
        filtered = Layout.contiguous(whole.shape, dtype)
        compute = runtime.pointwise(finish.formula, [filtered, *finish.operands], finish.results, dtype)

        def run(source: Array, *arrays: Array) -> None:
            if is_compiled and are_rules_off():
                correlator.finish(finish.formula, source[window], arrays)
                return
            # Outputs may have to be mended before the formula reads them.
            correlate(source, values := np.empty(whole.shape, dtype))
            compute(values, *arrays)

        return run

    yield dataclasses.replace(scheme, bind_finished=bind_finished, scales_with_cores=True)
