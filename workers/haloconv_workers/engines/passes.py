"""Separable weights as whole passes over the array, one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from haloconv_workers.engines.problem import Problem, Scheme
from haloconv_workers.layout import Layout, Operation
from haloconv_workers.stencil import Stencil, Weights


def split(problem: Problem, factors: Sequence[Weights], groups: Sequence[Sequence[int]]) -> Iterator[Problem]:
    """One problem for each group of the stencil's axes. A constant boundary is filtered along with the data."""
    stencil, boundary, source = problem.stencil, problem.boundary, problem.source
    for group in groups:
        axes = tuple(stencil.axes[i] for i in group)
        part = Stencil(axes, tuple(stencil.anchor[i] for i in group), [factors[i] for i in group])
        shape = tuple(problem.target.shape[a] if a in axes else n for a, n in enumerate(source.shape))
        target = problem.target if group is groups[-1] else Layout.contiguous(shape, problem.dtype)
        yield Problem(part, boundary, source, target, tuple(o * (a in axes) for a, o in enumerate(problem.offset)))
        boundary, source = boundary._replace(cval=boundary.cval * part.total), target


def joined(passes: Sequence[Problem], schemes: Sequence[Scheme]) -> Scheme:
    def bind(runtime: Any) -> Operation:
        operation: Operation = runtime.chain([(s.bind(runtime), one.target) for s, one in zip(schemes, passes)])
        return operation

    detail = f"{len(passes)} passes" if len(passes) > 1 else f"one pass, {schemes[0].detail}"
    scratch = sum(one.target.nbytes for one in passes[:-1]) + max(scheme.scratch for scheme in schemes)
    return Scheme("separable", detail, sum(scheme.seconds for scheme in schemes), scratch, bind)
