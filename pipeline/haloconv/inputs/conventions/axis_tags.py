"""The attribute `axistags`, with which ilastik and VIGRA name an array's axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from haloconv.axes.axis import Axes, Axis
from haloconv.base.documents import parse_json
from haloconv.base.version import Correction
from haloconv_workers.core.errors import JobError


def tagged_axes(attributes: Mapping[str, Any], unnamed: Axes) -> Axes:
    """The axes with their names, if the attribute has one for each. Raises JobError."""
    if (tags := attributes.get("axistags")) is None:
        return unnamed
    try:
        entries = (parse_json(tags) if isinstance(tags, str) else tags)["axes"]
        axes = tuple(Axis.named(entry["key"]).with_spacing(axis.spacing) for entry, axis in zip(entries, unnamed))
    except (LookupError, TypeError, ValueError):
        raise JobError("its attribute axistags can't be read.", "Correct it, or remove it.") from None
    return axes if len(entries) == len(unnamed) else unnamed


def order_corrections(attributes: Mapping[str, Any], axes: Axes, order: Sequence[int]) -> list[Correction]:
    """The correction for an output that stores these axes in this order, where only their tags ask for that order."""
    is_reordered = "axistags" in attributes and all(axis.kind == "space" for axis in axes) and [*order] != sorted(order)
    return [Correction("0.3.0", "the order of the axes in axistags was ignored")] if is_reordered else []
