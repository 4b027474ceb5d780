"""Separable weights as whole passes over the array, one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil, Weights


def split(problem: Problem, factors: Sequence[Weights], groups: Sequence[Sequence[int]]) -> Iterator[Problem]:
    """One problem for each group of the stencil's axes. A constant boundary is filtered along with the data."""
    stencil = problem.stencil
    boundary = problem.boundary
    source = problem.source
    for group in groups:
        axes = tuple(stencil.axes[i] for i in group)
        part = Stencil(axes, tuple(stencil.anchor[i] for i in group), [factors[i] for i in group])
        shape = tuple(problem.target.shape[a] if a in axes else n for a, n in enumerate(source.shape))
        target = problem.target if group is groups[-1] else Layout.contiguous(shape, problem.dtype)
        yield Problem(
            part, boundary, source, target, tuple((o if a in axes else 0) for a, o in enumerate(problem.offset))
        )
        boundary = boundary.with_cval(boundary.cval * part.total)
        source = target


def joined(passes: Sequence[Problem], schemes: Sequence[Scheme]) -> Scheme:
    """One scheme that runs these in turn, each on the result of the one before."""

    def bind(runtime: Runtime) -> Operation:
        *inner, last = [scheme.bind(runtime) for scheme in schemes]
        if not inner:
            return last

        def run(x: Array, out: Array) -> None:
            for operation, problem in zip(inner, passes):
                result = runtime.empty(problem.target.shape, problem.dtype)
                operation(x, result)
                x = result
            last(x, out)

        return run

    detail = f"{len(passes)} passes" if len(passes) > 1 else f"one pass, {schemes[0].detail}"
    scratch = sum(problem.target.nbytes for problem in passes[:-1]) + max(scheme.scratch for scheme in schemes)
    return Scheme("separable", detail, sum(scheme.seconds for scheme in schemes), scratch, bind)
