"""Refuses a filter along a time axis that has only one time, as each file of a series of daily files has."""

from __future__ import annotations

from collections.abc import Iterable

from haloconv.axes.axis import Axes, label
from haloconv_workers.core.errors import JobError


def check_several_times(axes: Axes, filtered: Iterable[int], volume: str) -> None:
    """Refuse a time axis of length 1 among the `filtered` axes."""
    for axis in filtered:
        if axes[axis].kind == "time" and axes[axis].is_single:
            raise JobError(
                f"{volume} has only one entry along {label(axes, axis)}, so a filter along that axis has nothing to "
                "combine.",
                "Leave the axis out. To filter across several files, give a pattern of them as the input's path, and "
                f"set input.join to {label(axes, axis)}.",
            )
