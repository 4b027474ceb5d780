"""Applies a job's `select` to an image. Raises ValueError."""

from __future__ import annotations

import re

from haloconv.base import limits
from haloconv.base.axes import Axis
from haloconv_workers.core.region import Shape

_RANGE = re.compile(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*(?::\s*(-?\d+)?\s*)?")


def _index(axis: Axis, length: int, key: int | str) -> int:
    if isinstance(key, str):
        found = [i for i, label in enumerate(axis.labels) if label == key]
        found = found or [i for i, label in enumerate(axis.labels) if label.lower() == key.lower()]
        if len(found) > 1:
            raise ValueError(f'"{key}" names the indices {found}. Choose by index.')
        if found:
            return found[0]
        if not key.strip().removeprefix("-").isdecimal():
            names = (
                f"The names are {', '.join(axis.labels)}" if axis.labels else 'Give an index or a range like "10:20"'
            )
            raise ValueError(f'this axis has no entry named "{key}". {names}.')
    if not -length <= int(key) < length:
        raise ValueError(f"index {key} is outside an axis of length {length}. Use 0 to {length - 1}.")
    return int(key) % length


def selected_indices(axis: Axis, length: int, selection: int | str | tuple[int | str, ...]) -> range | Shape:
    """An index keeps its axis, with length 1. Consecutive indices become a range with step 1."""
    if isinstance(selection, str) and selection not in axis.labels and (match := _RANGE.fullmatch(selection)):
        start, stop, step = (None if part is None else int(part) for part in match.groups())
        if any(bound is not None and abs(bound) > length for bound in (start, stop)) or (step or 0) < 0 or step == 0:
            raise ValueError(
                f'"{selection}" does not lie in an axis of length {length}. Use a rising range in 0:{length}.'
            )
        indices: range | Shape = range(length)[start:stop:step]
    else:
        indices = tuple(
            _index(axis, length, key) for key in (selection if isinstance(selection, tuple) else [selection])
        )
    if not indices:
        raise ValueError("this selects nothing. A range's end is not included in it.")
    if len(indices) > limits.CHANNELS and getattr(indices, "step", None) != 1:
        raise ValueError(f"this picks {len(indices):,} indices, over the limit of {limits.CHANNELS:,}. Select fewer.")
    run = range(indices[0], indices[0] + len(indices))
    return run if indices in (run, tuple(run) if isinstance(indices, tuple) else run) else indices
