"""Imports optional dependencies, or says how to get them."""

from __future__ import annotations

import importlib
from typing import Any

from haloconv_workers.core.errors import JobError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module, or raise a JobError which says that `purpose` needs it and which `extra` installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JobError(
            f"{purpose} needs {module.partition('.')[0]} ({error}).",
            f"From haloconv's source folder, run pip install '.[{extra}]'.",
        ) from None
