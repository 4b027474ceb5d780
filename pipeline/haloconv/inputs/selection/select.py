"""Applies a job's `select` to an image. Raises JobError."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from haloconv.axes.axis import Axis
from haloconv.base import limits
from haloconv.inputs.model.image import Image
from haloconv.inputs.selection.by_coordinate import indices_at, looks_like_coordinates
from haloconv.inputs.selection.positions import Positions, positions_along
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape

_RANGE = re.compile(r"\s*+(-?\d+)?\s*+:\s*+(-?\d+)?\s*+(?::\s*+(-?\d+)?\s*+)?")
_BY_COORDINATE = 'Whole numbers are indices: give coordinates with their unit, or as a range like "10..20".'


def _indices(axis: Axis, length: int, key: int | str, positions: Callable[[], Positions | None]) -> Sequence[int]:
    if isinstance(key, str):
        found = [i for i, label in enumerate(axis.labels) if label == key]
        found = found or [i for i, label in enumerate(axis.labels) if label.lower() == key.lower()]
        if len(found) > 1:
            raise JobError(f'"{key}" names the indices {found}.', "Choose by index.")
        if found:
            return found
        if not key.strip().removeprefix("-").isdecimal():
            if axis.labels:
                raise JobError(f'this axis has no entry named "{key}".', f"The names are {', '.join(axis.labels)}.")
            if looks_like_coordinates(key) and (known := positions()):
                return indices_at(known, key)
            lack = "coordinates or voxel size for" if looks_like_coordinates(key) else "entry named"
            raise JobError(f'this axis has no {lack} "{key}".', 'Give an index or a range like "10:20".')
    if not -length <= int(key) < length:
        raise JobError(
            f"index {key} is outside an axis of length {length}.", f"Use 0 to {length - 1}. {_BY_COORDINATE}"
        )
    return [int(key) % length]


def _index_range(text: str, bounds: Sequence[str | None], length: int) -> range:
    start, stop, step = (None if part is None else int(part) for part in bounds)
    if any(bound is not None and abs(bound) > length for bound in (start, stop)) or (step is not None and step <= 0):
        raise JobError(
            f'"{text}" does not lie in an axis of length {length}.',
            f"Use a rising range in 0:{length}. {_BY_COORDINATE}",
        )
    if not (indices := range(length)[start:stop:step]):
        raise JobError("this selects nothing.", "A range's end is not included in it.")
    return indices


def selected_indices(image: Image, number: int, selection: int | str | tuple[int | str, ...]) -> range | Shape:
    """An index keeps its axis, with length 1. Consecutive indices become a range with step 1."""
    axis = image.axes[number]
    length = image.array.shape[number]
    indices: range | Shape
    if isinstance(selection, str) and selection not in axis.labels and (match := _RANGE.fullmatch(selection)):
        indices = _index_range(selection, match.groups(), length)
    else:
        positions = functools.cache(lambda: positions_along(image, number))
        keys = selection if isinstance(selection, tuple) else [selection]
        indices = tuple(index for key in keys for index in _indices(axis, length, key, positions))
    if not indices:
        raise JobError("the list is empty.", "Give at least one entry, or leave this axis out to keep all of it.")
    run = range(indices[0], indices[0] + len(indices))
    if indices == (run if isinstance(indices, range) else tuple(run)):
        return run
    if len(indices) > limits.CHANNELS:
        raise JobError(f"this picks {len(indices):,} indices, over the limit of {limits.CHANNELS:,}.", "Select fewer.")
    return indices
