"""Finds this process's runtime for a device. Nothing touches CUDA until a GPU might be wanted."""

from __future__ import annotations

import functools
import importlib.util
import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

from haloconv_workers.core.device import OLDEST_CAPABILITY, Cpu, Device, DeviceRequest, Gpu
from haloconv_workers.core.errors import DeviceError
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cpu.runtime import CpuRuntime
from haloconv_workers.cuda.cache_folders import keep_cupy_importable

_INSTALL = (
    "From haloconv's source folder, run pip install '.[cuda13]' (NVIDIA driver 580 or later) or '.[cuda12]', "
    "or ask for device cpu."
)

_runtimes: dict[int | None, Runtime] = {}
_lock = threading.Lock()


class _Absence(NamedTuple):
    """Why no GPU can be used."""

    cause: str
    remedy: str


@functools.cache
def _probe() -> tuple[tuple[Gpu, ...], _Absence]:
    """The visible GPUs, and what to say if there are none."""
    if importlib.util.find_spec("cupy"):
        keep_cupy_importable()
    try:
        from haloconv_workers.cuda import card
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else f"CuPy can't be imported ({error})"
        return (), _Absence(cause, _INSTALL)
    try:
        return card.visible_gpus(), _Absence("no GPU is visible", "Check CUDA_VISIBLE_DEVICES, or ask for device cpu.")
    except card.CudaRuntimeError as error:
        return (), _Absence(
            f"no GPU is usable ({error})",
            "Install an NVIDIA driver that suits your CuPy, check nvidia-smi and CUDA_VISIBLE_DEVICES, or ask for "
            "device cpu.",
        )


def _too_old(gpu: Gpu) -> str | None:
    if gpu.capability < OLDEST_CAPABILITY:
        return f"{gpu.name} is sm_{gpu.capability}, and the kernels need sm_{OLDEST_CAPABILITY} or later"
    return None


def _usable(request: DeviceRequest, gpus: Sequence[Gpu], absence: _Absence) -> tuple[Device, ...]:
    if usable := tuple(gpu for gpu in gpus if not _too_old(gpu)):
        return usable
    if request == "cuda":
        cause, remedy = (_too_old(gpus[0]), "Use a newer GPU, or ask for device cpu.") if gpus else absence
        raise DeviceError(f"device cuda was asked for, but {cause}.", remedy)
    return (Cpu(),)


def visible_devices(request: DeviceRequest) -> tuple[Device, ...]:
    """The GPUs that `request` can use in this process, or else the CPU. Makes no CUDA context."""
    return (Cpu(),) if request == "cpu" else _usable(request, *_probe())


def passed_over(request: DeviceRequest) -> list[str]:
    """A warning for each GPU that is too old to be used."""
    reasons = [] if request == "cpu" else list(map(_too_old, _probe()[0]))
    fate = "the CPU is used instead" if all(reasons) else "it is left out"
    return [f"{reason}, so {fate}." for reason in dict.fromkeys(reasons) if reason]


def current_device(request: DeviceRequest) -> Device:
    """What `request` gets on the calling thread: its current GPU, or else the CPU."""
    if visible_devices(request)[0].kind == "cpu":
        return Cpu()
    from haloconv_workers.cuda import card

    gpus, absence = _probe()
    return _usable(request, [gpus[card.current_index()]], absence)[0]


def gpu_is_broken(request: DeviceRequest) -> bool:
    if visible_devices(request)[0].kind == "cpu":
        return False
    from haloconv_workers.cuda import card

    return card.is_broken()


@functools.cache
def _warn_once(request: DeviceRequest) -> None:
    for warning in passed_over(request):
        logging.getLogger("haloconv").warning(warning)


def get_runtime(request: DeviceRequest) -> Runtime:
    """The runtime of the CPU, or of the calling thread's current GPU."""
    device = current_device(request)
    if not isinstance(device, Gpu):
        _warn_once(request)
        with _lock:
            return _runtimes.get(None) or _runtimes.setdefault(None, CpuRuntime())
    from haloconv_workers.cuda import card

    with _lock:
        return _runtimes.get(device.index) or _runtimes.setdefault(device.index, card.CardRuntime(device.index))
