"""Picks the method for a problem, and says why."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Cpu, Device, Gpu
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Operation
from haloconv_workers.core.problem import Finish, Method, Problem, Scheme
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.cpu import direct as cpu_direct
from haloconv_workers.engines.cpu import patch_fft as cpu_patch_fft
from haloconv_workers.engines.cpu import vector_fft
from haloconv_workers.engines.cpu.sizes import STRIP_BYTES
from haloconv_workers.engines.cpu.volume_fft import scheme as volume_fft
from haloconv_workers.engines.cuda import block_fft, direct, patch_fft, separable, tensor


def _cpu_fft_schemes(_: Cpu, problem: Problem) -> Iterator[Scheme]:
    """SciPy's FFT, which takes any problem, and our own for 2-D and 3-D weights, which fall back on it."""
    yield (plain := cpu_patch_fft.scheme(problem))
    yield from vector_fft.schemes(problem, plain)
    yield from volume_fft.schemes(problem, plain)


_CPU_ENGINES: dict[Method, Callable[[Cpu, Problem], Iterable[Scheme]]] = {
    "direct": cpu_direct.schemes,
    "separable": cpu_direct.separable_schemes,
    "patch_fft": _cpu_fft_schemes,
}
_CUDA_ENGINES: dict[Method, Callable[[Gpu, Problem], Iterable[Scheme]]] = {
    "direct": direct.schemes,
    "separable": separable.schemes,
    "tensor": tensor.schemes,
    "block_fft": block_fft.schemes,
    "patch_fft": patch_fft.schemes,
}
"""An engine yields each way in which it can solve a problem on a device."""
_SHARES_FORWARD_FFT = {"cpu": "patch_fft", "cuda": "block_fft"}

_NEEDS = {
    "separable": "a kernel that is a product of 1-D kernels",
    "tensor": "an A100, H100, H200 or B200, float32 arithmetic, contiguous rows, and a product of 1-D kernels "
    f"that are at most {tensor.MOST_TAPS} long",
    "block_fft": "a GPU, float32 arithmetic, and a kernel that fits a patch in the GPU's shared memory",
}


class Choice(NamedTuple):
    scheme: Scheme
    reason: str


def offers(device: Device, problem: Problem, method: Method) -> Iterator[Scheme]:
    """Every scheme that `method` allows."""
    for name in _CUDA_ENGINES if isinstance(device, Gpu) else _CPU_ENGINES:
        if problem.others and name != _SHARES_FORWARD_FFT[device.kind]:
            continue
        if method in ("auto", name) or (method == "fft" and name.endswith("_fft")):
            yield from (
                _CUDA_ENGINES[name](device, problem) if isinstance(device, Gpu) else _CPU_ENGINES[name](device, problem)
            )


def quickest(schemes: Iterable[Scheme]) -> Choice | None:
    """The scheme with the least estimated time, or None if there are no schemes."""
    best: dict[str, Scheme] = {}
    for scheme in sorted(schemes, key=lambda scheme: scheme.seconds):
        best.setdefault(scheme.method, scheme)
    if not best:
        return None
    first, *others = best.values()
    if not others:
        return Choice(first, "as asked")
    rivals = ", ".join(f"{scheme.method} {scheme.seconds / first.seconds:.1f}x" for scheme in others)
    return Choice(first, f"least estimated time ({rivals} as long)")


@functools.lru_cache(maxsize=256)
def choose(device: Device, problem: Problem, method: Method) -> Choice:
    """The quickest scheme for a correlation that `method` allows."""
    choice = quickest(offers(device, problem, method))
    if choice is None:
        size = "x".join(map(str, problem.stencil.shape))
        raise JobError(
            f"method {method} needs {_NEEDS.get(method, 'a smaller kernel')}; this one is {size} in "
            f"{problem.dtype} on {device.name}.",
            "Use method auto.",
        )
    return choice


def correlator(runtime: Runtime, problem: Problem, method: Method) -> Operation:
    """The chosen scheme, bound to a runtime. It is bound once, and then kept there."""
    device = runtime.device
    return runtime.correlators.get(
        (device, problem, method), lambda: choose(device, problem, method).scheme.bind(runtime)
    )


def finished_correlator(
    runtime: Runtime, problem: Problem, method: Method, finish: Finish
) -> Callable[..., None] | None:
    """The same with a formula in its kernels, if the chosen scheme can take one. See `Scheme.bind_finished`."""
    device = runtime.device
    bind = choose(device, problem, method).scheme.bind_finished
    if bind is None:
        return None
    return runtime.correlators.get((device, problem, method, finish), lambda: bind(runtime, finish))


@functools.cache
def load_cpu_engines() -> None:
    """numba takes half a second to load, which would otherwise count toward a first block."""
    from haloconv_workers.engines.cpu.taps import sum_taps

    source, target = np.zeros((2, STRIP_BYTES), np.float32)
    origin = np.zeros(1, np.int64)
    sum_taps(source, origin, 1, origin, source[:1], target)
