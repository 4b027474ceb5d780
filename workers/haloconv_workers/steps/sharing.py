"""Runs several steps on one source, sharing what they have in common.

Separable weights with the same first factor share that pass, and dense weights share their
forward FFTs, each where the estimate says that it is quicker.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.choice import choose, correlator, offers
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep
from haloconv_workers.steps.linear import Linear

Fill = Callable[[Array, Sequence[Array]], None]
"""Reads the source, and fills one array for each branch."""


class Branch(NamedTuple):
    """One of the steps that read a source, and what it writes."""

    step: UnaryStep
    target: Slab


class Schedule(NamedTuple):
    estimate: Estimate
    bind: Callable[[Runtime], Fill]


def _in_turn(parts: Sequence[tuple[Schedule, Sequence[int]]]) -> Schedule:
    """Each part comes with the positions of its branches."""

    def bind(runtime: Runtime) -> Fill:
        fills = [(part.bind(runtime), positions) for part, positions in parts]

        def run(x: Array, outs: Sequence[Array]) -> None:
            for fill, positions in fills:
                fill(x, [outs[i] for i in positions])

        return run

    return Schedule(Estimate.in_turn([part.estimate for part, _ in parts]), bind)


def _alone(device: Device, volume: Shape, source: Slab, branch: Branch) -> Schedule:
    def bind(runtime: Runtime) -> Fill:
        operation = branch.step.bind_unary(runtime, volume, source, branch.target)
        return lambda x, outs: operation(x, outs[0])

    return Schedule(branch.step.estimate_unary(device, volume, source, branch.target), bind)


def _first_pass_shared(device: Device, volume: Shape, source: Slab, branches: Sequence[Branch]) -> Schedule:
    halves = [branch.step.split(branch.target.layout.dtype) for branch in branches if isinstance(branch.step, Linear)]
    head = halves[0][0]
    rests = [Branch(rest, branch.target) for (_, rest), branch in zip(halves, branches)]
    region = functools.reduce(Region.hull, (rest.step.needs(rest.target.region, volume) for rest in rests))
    middle = Slab(region, Layout.contiguous(region.shape, branches[0].target.layout.dtype))
    first = _alone(device, volume, source, Branch(head, middle))
    then = schedule(device, volume, middle, rests)

    def bind(runtime: Runtime) -> Fill:
        start = first.bind(runtime)
        finish = then.bind(runtime)

        def run(x: Array, outs: Sequence[Array]) -> None:
            start(x, [values := runtime.empty(region.shape, middle.layout.dtype)])
            finish(values, outs)

        return run

    return Schedule(Estimate.in_turn([first.estimate, then.estimate], middle.layout.nbytes), bind)


def _forward_fft_shared(device: Device, volume: Shape, source: Slab, branches: Sequence[Branch]) -> Schedule | None:
    steps = [branch.step for branch in branches if isinstance(branch.step, Linear)]
    target = branches[0].target
    stencils = Stencil.aligned([step.stencil for step in steps])
    widest = Linear(stencils[0], steps[0].boundary, steps[0].method)
    (held, _, problem), *more = widest.problems(volume, source, target)
    problem = problem._replace(others=tuple(stencils[1:]))
    if more or held.hull(source.region) != source.region or not any(offers(device, problem, widest.method)):
        return None
    choice = choose(device, problem, widest.method)
    window = held.slices(source.region)

    def bind(runtime: Runtime) -> Fill:
        operation = correlator(runtime, problem, widest.method)
        return lambda x, outs: operation(x[window], outs)

    shared = choice._replace(reason=f"one forward FFT serves {len(branches)} filters")
    return Schedule(Estimate.of_choice(shared), bind)


def sharing_key(branch: Branch, source: Slab) -> tuple[str, Hashable] | None:
    """What a branch could share, and a key that is equal for those that it could share it with."""
    step = branch.step
    dtype = branch.target.layout.dtype
    if not isinstance(step, Linear) or np.dtype(dtype).kind == "c" or source.layout.dtype.kind == "c":
        return None
    if len(step.stencil.axes) > 1 and step.method in ("auto", "separable") and step.stencil.factors(dtype):
        return "first pass", (step.split(dtype)[0], dtype)
    return "forward FFT", (step.stencil.axes, step.boundary, step.method, branch.target)


def schedule(device: Device, volume: Shape, source: Slab, branches: Sequence[Branch]) -> Schedule:
    groups: dict[tuple[str, Hashable] | None, list[int]] = {}
    for position, branch in enumerate(branches):
        groups.setdefault(sharing_key(branch, source), []).append(position)
    parts = []
    for key, positions in groups.items():
        members = [branches[i] for i in positions]
        options = [_in_turn([(_alone(device, volume, source, branch), [i]) for i, branch in enumerate(members)])]
        if len(members) > 1 and key is not None:
            together = (_first_pass_shared if key[0] == "first pass" else _forward_fft_shared)(
                device, volume, source, members
            )
            options += [together] if together else []
        parts.append((min(options, key=lambda option: option.estimate.seconds), positions))
    return _in_turn(parts)
