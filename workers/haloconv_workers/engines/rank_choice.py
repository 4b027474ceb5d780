"""Picks the method for a rank filter, and says why."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

from haloconv_workers.core.device import Device, Gpu
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Operation
from haloconv_workers.core.problem import RankMethod, Scheme
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.choice import Choice, quickest
from haloconv_workers.engines.cpu.rank import schemes as cpu_rank
from haloconv_workers.engines.cuda.rank import histogram, network, planes, running

_CPU_ENGINES = cpu_rank.ENGINES
_CUDA_ENGINES: dict[RankMethod, Callable[[Gpu, RankProblem], Iterable[Scheme]]] = {
    "network": network.schemes,
    "bisection": planes.schemes,
    "histogram": histogram.schemes,
    "running": running.schemes,
}
"""An engine yields each way in which it can solve a problem on a device. Some engine must take any problem."""


def rank_offers(device: Device, problem: RankProblem, method: RankMethod) -> Iterator[Scheme]:
    """Every scheme that `method` allows."""
    for name in _CUDA_ENGINES if isinstance(device, Gpu) else _CPU_ENGINES:
        if method in ("auto", name):
            yield from (
                _CUDA_ENGINES[name](device, problem) if isinstance(device, Gpu) else _CPU_ENGINES[name](device, problem)
            )


@functools.lru_cache(maxsize=256)
def choose_rank(device: Device, problem: RankProblem, method: RankMethod) -> Choice:
    """The scheme with the least estimated time."""
    offers = list(rank_offers(device, problem, method))
    choice = quickest(offers)
    if choice is None:
        size = "x".join(map(str, problem.stencil.shape))
        raise JobError(
            f"method {method} can't compute this filter, with a window of {size} in {problem.dtype}, on {device.name}.",
            "Use method auto.",
        )
    if method == "auto" and all(scheme.method == choice.scheme.method for scheme in offers):
        return Choice(choice.scheme, "no other method takes this window")
    return choice


def rank_operation(runtime: Runtime, problem: RankProblem, method: RankMethod) -> Operation:
    """The chosen scheme, bound to a runtime. It is bound once, and then kept there."""
    device = runtime.device
    return runtime.correlators.get(
        (device, problem, method), lambda: choose_rank(device, problem, method).scheme.bind(runtime)
    )
