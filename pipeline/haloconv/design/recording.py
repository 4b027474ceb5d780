"""A job as its output's provenance records it."""

from __future__ import annotations

from typing import Any

import numpy as np

from haloconv.base.urls import redacted
from haloconv.settings.fields import Model
from haloconv.steps.user_code import callable_name

_INLINE_WEIGHTS = 1024
"""Provenance repeats inline weights up to this many values. It always has their digest."""


def recorded(value: Any) -> Any:
    """Part of a job as strict JSON, without credentials."""
    if isinstance(value, Model):
        given = {key: getattr(value, key) for key in type(value).model_fields if key in value.model_fields_set}
        return {
            key: redacted(v) if key == "path" and v else recorded(v)
            for key, v in given.items()
            if key != "storage_options"
        }
    if isinstance(value, dict):
        return {str(key): recorded(item) for key, item in value.items() if key != "storage_options"}
    if callable(value):
        return callable_name(value)
    if isinstance(value, np.ndarray | np.generic):
        return recorded(value.tolist()) if value.size <= _INLINE_WEIGHTS else f"{value.size} values"
    if type(value) in (list, tuple):
        return [recorded(item) for item in value]
    is_plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and abs(value) < float("inf"))
    return value if is_plain else str(value)
