"""The CPU's methods for rank filters. Each sees the arrays with their axes in the order that suits vectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.device import Cpu
from haloconv_workers.core.layout import Array, Layout, Operation
from haloconv_workers.core.problem import RankMethod, Scheme
from haloconv_workers.core.rank_problem import HoleRule, RankProblem, holes_in
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.cpu.rank.faces import Engine, with_faces_apart
from haloconv_workers.engines.cpu.rank.histogram import histogram_scheme
from haloconv_workers.engines.cpu.rank.holes import scheme_of_passes
from haloconv_workers.engines.cpu.rank.levels import levels_scheme
from haloconv_workers.engines.cpu.rank.network import network_passes
from haloconv_workers.engines.cpu.rank.running import running_passes

T = TypeVar("T")

_LEAST_ROW = 32
"""A shorter axis, such as that of colours, leaves most of a vector empty."""
_SECONDS_PER_FRESH_BYTE = 0.2e-9
"""For an array that leaves the cache, in memory that the system must first clear."""


def _axis_order(target: Layout) -> list[int]:
    """The axes from the slowest in memory to the fastest, except that the last is one that is long enough."""
    order = sorted(range(len(target.shape)), key=lambda axis: -abs(target.strides[axis]))
    last = max(reversed(order), key=lambda axis: min(target.shape[axis], _LEAST_ROW))
    return [*(axis for axis in order if axis != last), last]


def _transposed(problem: RankProblem, order: Sequence[int]) -> RankProblem:
    def moved(values: Sequence[T]) -> tuple[T, ...]:
        return tuple(values[axis] for axis in order)

    stencil = problem.stencil
    axes = [order.index(axis) for axis in stencil.axes]
    origin = [anchor - length // 2 for anchor, length in zip(stencil.anchor, stencil.shape)]
    if len(stencil.parts) > 1:
        stencil = Stencil.product(stencil.parts, axes, origin)
    else:
        stencil = Stencil.correlation(stencil.dense, axes, origin)
    source, target = (
        Layout(moved(shape), moved(strides), dtype) for shape, strides, dtype in (problem.source, problem.target)
    )
    boundary = Boundary(moved(problem.boundary.modes), problem.boundary.cval)
    return problem._replace(
        stencil=stencil, boundary=boundary, source=source, target=target, offset=moved(problem.offset)
    )


def _in_axis_order(engine: Engine, problem: RankProblem) -> Iterator[Scheme]:
    order = _axis_order(problem.target)

    def for_given_order(scheme: Scheme) -> Scheme:
        def bind(runtime: Runtime) -> Operation:
            operation = scheme.bind(runtime)
            return lambda source, target: operation(source.transpose(order), target.transpose(order))

        return dataclasses.replace(scheme, bind=bind)

    return map(for_given_order, engine(_transposed(problem, order)))


def _network(problem: RankProblem) -> Iterator[Scheme]:
    if found := network_passes(problem):
        yield scheme_of_passes("network", *found)


def _histogram(problem: RankProblem) -> Iterator[Scheme]:
    if not problem.is_extreme:
        yield histogram_scheme(problem)
        if scheme := levels_scheme(problem):
            yield scheme


def _axis_by_axis(problem: RankProblem) -> Scheme:
    """The extreme of a box, through the whole array along one axis after another. No tile then has a halo all round."""
    hole_rule: HoleRule = "propagate" if problem.hole_rule == "propagate" else "interpolate"
    parts = []
    source = problem.source
    for axis, anchor, taps in zip(problem.stencil.axes, problem.stencil.anchor, problem.stencil.shape):
        shape = (*source.shape[:axis], problem.target.shape[axis], *source.shape[axis + 1 :])
        target = problem.target if axis == problem.stencil.axes[-1] else Layout.contiguous(shape, problem.dtype)
        offset = tuple(shift if own == axis else 0 for own, shift in enumerate(problem.offset))
        line = Stencil((axis,), (anchor,), [np.ones(taps)])
        parts.append(problem._replace(stencil=line, source=source, target=target, offset=offset, hole_rule=hole_rule))
        source = target
    schemes = [scheme_of_passes("running", *running_passes(part)) for part in parts]
    own_voxels = Region.whole(problem.target.shape).moved(problem.offset).slices()

    def bind(runtime: Runtime) -> Operation:
        *earlier, last = (scheme.bind(runtime) for scheme in schemes)

        def run(source: Array, target: Array) -> None:
            values = source
            for operation, part in zip(earlier, parts):
                result = np.empty(part.target.shape, part.dtype)
                operation(values, result)
                values = result
            last(values, target)
            if problem.hole_rule == "preserve" and problem.may_have_holes:
                target[holes_in(source[own_voxels], problem.nodata)] = problem.hole

        return run

    between = sum(part.target.nbytes for part in parts[:-1])
    scratch = between + problem.target.size + max(scheme.scratch for scheme in schemes)
    seconds = sum(scheme.seconds for scheme in schemes) + between * _SECONDS_PER_FRESH_BYTE
    return Scheme("running", "one axis after another", seconds, scratch, bind)


def _running(problem: RankProblem) -> Iterator[Scheme]:
    if problem.is_extreme:
        yield scheme_of_passes("running", *running_passes(problem))
        if problem.is_box and len(problem.stencil.axes) > 1:
            yield _axis_by_axis(problem)


def _cpu_engine(engine: Engine) -> Callable[[Cpu, RankProblem], Iterable[Scheme]]:
    return lambda _, problem: _in_axis_order(engine, problem)


ENGINES: dict[RankMethod, Callable[[Cpu, RankProblem], Iterable[Scheme]]] = {
    "network": _cpu_engine(with_faces_apart(_network)),
    "histogram": _cpu_engine(_histogram),
    "running": _cpu_engine(with_faces_apart(_running)),
}
