"""Runs several steps on one source, sharing what they have in common.

Equal steps run once. Separable weights with the same first factor share that pass, and dense weights share their
forward FFTs, each where the estimate says that it is quicker.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.device import Device
from haloconv_workers.engines.choice import choose, offers
from haloconv_workers.layout import Array, Layout
from haloconv_workers.region import Region, Shape
from haloconv_workers.runtime import Runtime
from haloconv_workers.stencil import Stencil
from haloconv_workers.steps.base import Estimate, Slab, Step
from haloconv_workers.steps.linear import Linear

Fill = Callable[[Array, Sequence[Array]], None]
"""Reads the source, and fills one array for each job."""


class Job(NamedTuple):
    step: Step
    target: Slab


class Schedule(NamedTuple):
    estimate: Estimate
    bind: Callable[[Runtime], Fill]


def _in_turn(parts: Sequence[tuple[Schedule, Sequence[int]]]) -> Schedule:
    """Each part comes with the positions of its jobs."""

    def bind(runtime: Runtime) -> Fill:
        fills = [(part.bind(runtime), positions) for part, positions in parts]

        def run(x: Array, outs: Sequence[Array]) -> None:
            for fill, positions in fills:
                fill(x, [outs[i] for i in positions])

        return run

    return Schedule(Estimate.in_turn([part.estimate for part, _ in parts]), bind)


def _alone(device: Device, volume: Shape, source: Slab, job: Job) -> Schedule:
    def bind(runtime: Runtime) -> Fill:
        operation = job.step.bind(runtime, volume, source, job.target)
        return lambda x, outs: operation(x, outs[0])

    return Schedule(job.step.estimate(device, volume, source, job.target), bind)


def _first_pass_shared(device: Device, volume: Shape, source: Slab, jobs: Sequence[Job]) -> Schedule:
    halves = [job.step.split(job.target.layout.dtype) for job in jobs if isinstance(job.step, Linear)]
    head, rests = halves[0][0], [Job(rest, job.target) for (_, rest), job in zip(halves, jobs)]
    region = functools.reduce(Region.hull, (rest.step.needs(rest.target.region, volume) for rest in rests))
    middle = Slab(region, Layout.contiguous(region.shape, jobs[0].target.layout.dtype))
    first, then = _alone(device, volume, source, Job(head, middle)), schedule(device, volume, middle, rests)

    def bind(runtime: Runtime) -> Fill:
        start, finish = first.bind(runtime), then.bind(runtime)

        def run(x: Array, outs: Sequence[Array]) -> None:
            start(x, [values := runtime.empty(region.shape, middle.layout.dtype)])
            finish(values, outs)

        return run

    return Schedule(Estimate.in_turn([first.estimate, then.estimate], middle.layout.nbytes), bind)


def _forward_fft_shared(device: Device, volume: Shape, source: Slab, jobs: Sequence[Job]) -> Schedule | None:
    steps, target = [job.step for job in jobs if isinstance(job.step, Linear)], jobs[0].target
    stencils = Stencil.aligned([step.stencil for step in steps])
    widest = Linear(stencils[0], steps[0].boundary, steps[0].method)
    (held, _, problem), *more = widest.problems(volume, source, target)
    problem = problem._replace(others=tuple(stencils[1:]))
    if more or held.hull(source.region) != source.region or not any(offers(device, problem, widest.method)):
        return None
    choice, window = choose(device, problem, widest.method), held.slices(source.region)

    def bind(runtime: Runtime) -> Fill:
        operation = runtime.correlator(problem, widest.method)
        return lambda x, outs: operation(x[window], outs)

    shared = choice._replace(reason=f"one forward FFT serves {len(jobs)} filters")
    return Schedule(Estimate((shared,), choice.scheme.seconds, choice.scheme.scratch), bind)


def _kinship(job: Job, source: Slab) -> tuple[str, Hashable]:
    """What a job could share, and a key that is equal for those that it could share it with."""
    step, dtype = job.step, job.target.layout.dtype
    if not isinstance(step, Linear) or np.dtype(dtype).kind == "c" or source.layout.dtype.kind == "c":
        return "nothing", None
    if len(step.stencil.axes) > 1 and step.method in ("auto", "separable") and step.stencil.factors(dtype):
        return "first pass", step.split(dtype)[0]
    return "forward FFT", (step.stencil.axes, step.boundary, step.method, job.target)


def schedule(device: Device, volume: Shape, source: Slab, jobs: Sequence[Job]) -> Schedule:
    groups: dict[tuple[str, Hashable], list[int]] = {}
    for position, job in enumerate(jobs):
        groups.setdefault(_kinship(job, source), []).append(position)
    parts = []
    for (shared, _), positions in groups.items():
        members = [jobs[i] for i in positions]
        options = [_in_turn([(_alone(device, volume, source, job), [i]) for i, job in enumerate(members)])]
        if len(members) > 1 and shared != "nothing":
            together = (_first_pass_shared if shared == "first pass" else _forward_fft_shared)(
                device, volume, source, members
            )
            options += [together] if together else []
        parts.append((min(options, key=lambda option: option.estimate.seconds), positions))
    return _in_turn(parts)
