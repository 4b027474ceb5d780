"""The attribute `axistags`, with which ilastik and VIGRA name an array's axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from haloconv.base.axes import Axes, Axis
from haloconv.base.documents import parse_json


def tagged_axes(attributes: Mapping[str, Any], unnamed: Axes) -> Axes:
    """The axes with their names, if any is of time or channels. Raises ValueError."""
    if (tags := attributes.get("axistags")) is None:
        return unnamed
    try:
        entries = (parse_json(tags) if isinstance(tags, str) else tags)["axes"]
        axes = tuple(Axis.named(entry["key"]).with_spacing(axis.spacing) for entry, axis in zip(entries, unnamed))
    except (LookupError, TypeError, ValueError):
        raise ValueError("its attribute axistags can't be read. Correct it, or remove it.") from None
    is_telling = len(entries) == len(unnamed) and any(axis.kind != "space" for axis in axes)
    return axes if is_telling else unnamed
