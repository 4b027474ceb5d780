"""Voxel sizes, channel names and the levels of pyramids, as several formats state them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from haloconv.axes.units import Quantity, lookup_unit
from haloconv.base.amounts import format_shape
from haloconv.inputs.model.image import choose
from haloconv.settings.input import Input
from haloconv_workers.core.region import Shape

CHANNEL_NAME = "channel name"
"""The key among a description's extras for the name of an only channel, which has no axis."""


def voxel_size(size: Any, unit: object, factor: float = 1) -> Quantity | None:
    """None for what writers put where they know no size: zero, NaN, text, or the unit "pixel"."""
    known = lookup_unit(str(unit))
    try:
        # NumPy prints a float32 as the shortest decimal that gives it, which is the size that was meant.
        value = abs(float(str(size)) * factor)
    except ValueError:
        return None
    return Quantity(value, str(unit)) if known and known[0] != "pixel" and 0 < value < math.inf else None


def choose_level(name: str, shapes: Sequence[Shape], spec: Input) -> int:
    """Raises JobError."""
    return int(choose(name, "level", {str(i): format_shape(shape) for i, shape in enumerate(shapes)}, spec.level or 0))
