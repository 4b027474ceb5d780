"""Convolve giant Zarr volumes on Dask and GPUs, with the whole-array answer."""

import importlib
from typing import TYPE_CHECKING, Any

from haloconv.base.version import VERSION

if TYPE_CHECKING:
    from haloconv.api.functions import apply, convolve, correlate, gaussian_filter, prepare
    from haloconv.api.jobs import plan, run, start
    from haloconv.api.preview import preview
    from haloconv.job.model import Job
    from haloconv_workers.core.errors import DeviceError, HaloconvError, JobError, RunError

__version__ = VERSION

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
    "haloconv.api.functions": ("apply", "convolve", "correlate", "gaussian_filter", "prepare"),
    "haloconv.job.model": ("Job",),
    "haloconv.api.preview": ("preview",),
    "haloconv.api.jobs": ("plan", "run", "start"),
    "haloconv_workers.core.errors": ("DeviceError", "HaloconvError", "JobError", "RunError"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    for module, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(module), name))
    raise AttributeError(f"module 'haloconv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
