"""Convolve giant Zarr volumes on Dask and GPUs, with the whole-array answer."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haloconv.arrays.functions import apply, convolve, correlate, gaussian_filter, prepare
    from haloconv.inspecting.preview import preview
    from haloconv.job.model import Job
    from haloconv.planning.planner import plan
    from haloconv.running.handle import run, start
    from haloconv_workers.errors import DeviceError, HaloconvError, JobError, RunError

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "HaloconvError",
    "Job",
    "JobError",
    "RunError",
    "apply",
    "convolve",
    "correlate",
    "gaussian_filter",
    "plan",
    "prepare",
    "preview",
    "run",
    "start",
]

_HOMES = {
    "haloconv.arrays.functions": ("apply", "convolve", "correlate", "gaussian_filter", "prepare"),
    "haloconv.job.model": ("Job",),
    "haloconv.planning.planner": ("plan",),
    "haloconv.inspecting.preview": ("preview",),
    "haloconv.running.handle": ("run", "start"),
    "haloconv_workers.errors": ("DeviceError", "HaloconvError", "JobError", "RunError"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    for module, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(module), name))
    raise AttributeError(f"module 'haloconv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
