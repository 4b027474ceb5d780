"""Finds this process's runtime for a device. Nothing touches CUDA until a GPU might be wanted."""

from __future__ import annotations

import functools
import threading

from haloconv_workers.device import Cpu, Device, DeviceRequest, Gpu
from haloconv_workers.engines.cpu.runtime import CpuRuntime
from haloconv_workers.errors import DeviceError
from haloconv_workers.runtime import Runtime

_INSTALL = (
    "From haloconv's source folder, run pip install '.[cuda13]' (NVIDIA driver 580 or later) or '.[cuda12]', "
    "or ask for device cpu."
)

_runtimes: dict[int | None, Runtime] = {}
_lock = threading.Lock()


@functools.cache
def _probe() -> tuple[tuple[Gpu, ...], str]:
    """The visible GPUs, or why there are none."""
    try:
        from haloconv_workers.engines.cuda import card
    except ImportError as error:
        cause = "CuPy is not installed" if error.name == "cupy" else f"CuPy can't be imported ({error})"
        return (), f"{cause}. {_INSTALL}"
    try:
        return card.visible_gpus(), "no GPU is visible. Check CUDA_VISIBLE_DEVICES, or ask for device cpu."
    except card.CudaRuntimeError as error:
        return (), (
            f"no GPU is usable ({error}). Install an NVIDIA driver that suits your CuPy, check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or ask for device cpu."
        )


def visible_devices(request: DeviceRequest) -> tuple[Device, ...]:
    """The GPUs that `request` gets in this process, or else the CPU. Makes no CUDA context."""
    if request != "cpu":
        gpus, why_none = _probe()
        if gpus:
            return gpus
        if request == "cuda":
            raise DeviceError(f"device cuda was asked for, but {why_none}")
    return (Cpu(),)


def gpu_is_broken(request: DeviceRequest) -> bool:
    if visible_devices(request)[0].kind == "cpu":
        return False
    from haloconv_workers.engines.cuda import card

    return card.is_broken()


def get_runtime(request: DeviceRequest) -> Runtime:
    """The runtime of the CPU, or of the calling thread's current GPU."""
    if visible_devices(request)[0].kind == "cpu":
        with _lock:
            return _runtimes.get(None) or _runtimes.setdefault(None, CpuRuntime())
    from haloconv_workers.engines.cuda import card

    index = card.current_index()
    with _lock:
        return _runtimes.get(index) or _runtimes.setdefault(index, card.CardRuntime(index))
