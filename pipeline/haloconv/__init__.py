"""Filter and deconvolve 2D and 3D images of any size, on CPUs or GPUs, with the whole-array answer."""

import importlib
from typing import TYPE_CHECKING, Any

from haloconv.base.version import VERSION

if TYPE_CHECKING:
    from haloconv.api.functions import apply, convolve, correlate, gaussian_filter, prepare
    from haloconv.api.handle import Handle
    from haloconv.api.inspecting import info, status, verify
    from haloconv.api.jobs import plan, run, start
    from haloconv.api.opened import LazyResult
    from haloconv.api.opened import open as open
    from haloconv.api.preview import preview
    from haloconv.api.rank_functions import maximum_filter, median_filter, minimum_filter
    from haloconv.job.model import Job
    from haloconv.planning.plan import Plan
    from haloconv.running.report import Report
    from haloconv_workers.core.errors import DeviceError, HaloconvError, JobError, RunError

__version__ = VERSION

# `open` is public too, but `from haloconv import *` must not hide Python's own.
__all__ = [
    "DeviceError",
    "HaloconvError",
    "Handle",
    "Job",
    "JobError",
    "LazyResult",
    "Plan",
    "Report",
    "RunError",
    "apply",
    "convolve",
    "correlate",
    "gaussian_filter",
    "info",
    "maximum_filter",
    "median_filter",
    "minimum_filter",
    "plan",
    "prepare",
    "preview",
    "run",
    "start",
    "status",
    "verify",
]

_NAMES_BY_MODULE = {
    "haloconv.api.functions": ("apply", "convolve", "correlate", "gaussian_filter", "prepare"),
    "haloconv.api.rank_functions": ("maximum_filter", "median_filter", "minimum_filter"),
    "haloconv.job.model": ("Job",),
    "haloconv.api.preview": ("preview",),
    "haloconv.api.jobs": ("plan", "run", "start"),
    "haloconv.api.handle": ("Handle",),
    "haloconv.api.inspecting": ("info", "status", "verify"),
    "haloconv.api.opened": ("LazyResult", "open"),
    "haloconv.planning.plan": ("Plan",),
    "haloconv.running.report": ("Report",),
    "haloconv_workers.core.errors": ("DeviceError", "HaloconvError", "JobError", "RunError"),
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that the command line starts quickly."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(module), name))
    raise AttributeError(f"module 'haloconv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "open", "__version__"]
