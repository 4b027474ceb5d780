"""Turns a job into the JSON that its output's provenance records."""

from __future__ import annotations

from typing import Any

import numpy as np

from haloconv.base.urls import redacted, with_urls_redacted
from haloconv.settings.fields import Model
from haloconv.steps.kinds.function import FunctionSettings
from haloconv.steps.user_code import callable_name

_INLINE_WEIGHTS = 1024
"""Provenance repeats inline weights up to this many values. Their digest is always there."""
_HIDDEN = "..."


def _without_text(argument: Any) -> Any:
    """A function's argument with only its numbers and names of keys, since any text in it may be a secret."""
    if isinstance(argument, dict):
        return {with_urls_redacted(str(key)): _without_text(item) for key, item in argument.items()}
    if isinstance(argument, list):
        return list(map(_without_text, argument))
    return _HIDDEN if isinstance(argument, str) else argument


def recorded(value: Any) -> Any:
    """Part of a job as strict JSON, without credentials."""
    if isinstance(value, Model):
        keys = [key for key in type(value).model_fields if key in value.model_fields_set]
        given = recorded({key: getattr(value, key) for key in keys})
        if isinstance(value, FunctionSettings) and "arguments" in given:
            given["arguments"] = _without_text(given["arguments"])
        return given
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, dict):
        return {str(key): recorded(item) for key, item in value.items() if key != "storage_options"}
    if callable(value):
        return callable_name(value)
    if isinstance(value, np.ndarray | np.generic):
        return recorded(value.tolist()) if value.size <= _INLINE_WEIGHTS else f"{value.size} values"
    if type(value) in (list, tuple):
        return [recorded(item) for item in value]
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and abs(value) < float("inf"))
    return value if is_plain else str(value)
