"""Matches the axes of an extra input to those of the input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv.axes.axis import Axes, label
from haloconv.base.amounts import format_shape
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape


def _pairs(axes: Axes, extra: Axes) -> list[int | None]:
    """Pair an extra input's axes with the input's: by name if they share any names, and otherwise from the last."""
    names = [axis.name and axis.name.lower() for axis in axes]
    own = [axis.name and axis.name.lower() for axis in extra]
    if all(names) and all(own) and not set(own).isdisjoint(names):
        return [names.index(name) if name in names else None for name in own]
    return [position if position >= 0 else None for position in range(len(axes) - len(extra), len(axes))]


def _in_words(axes: Axes, shape: Shape) -> str:
    names = f" ({', '.join(str(axis.name) for axis in axes)})" if any(axis.name for axis in axes) else ""
    return f"{format_shape(shape)}{names}"


def _unmatched(axes: Axes, shape: Shape, extra_axes: Axes, extra_shape: Shape, position: int) -> JobError:
    return JobError(
        f"it is {_in_words(extra_axes, extra_shape)} and the input is {_in_words(axes, shape)}, so its axis "
        f"{label(extra_axes, position)} has no match.",
        "Each of its axes must have the length of the input's whole axis, or 1. If the names differ, rename its axes.",
    )


def match_axes(axes: Axes, shape: Shape, extra_axes: Axes, extra_shape: Shape) -> tuple[int | None, ...]:
    """The input's axis for each axis of an extra input, or None for an axis of length 1. Raises JobError."""
    pairs = [None if length == 1 else axis for axis, length in zip(_pairs(axes, extra_axes), extra_shape)]
    for position, (axis, length) in enumerate(zip(pairs, extra_shape)):
        if length != 1 and (axis is None or pairs.count(axis) > 1):
            raise _unmatched(axes, shape, extra_axes, extra_shape, position)
    return tuple(pairs)


def check_lengths(axes: Axes, shape: Shape, extra_axes: Axes, extra_shape: Shape) -> None:
    """Raise JobError if an axis of an extra input has another length than the input's, and doesn't broadcast."""
    for position, axis in enumerate(match_axes(axes, shape, extra_axes, extra_shape)):
        if axis is not None and shape[axis] != extra_shape[position]:
            raise _unmatched(axes, shape, extra_axes, extra_shape, position)


def aligned(array: Array, matched: Sequence[int | None], ndim: int) -> Array:
    """A view of an extra input with the input's order of axes, and with length 1 on each axis that it lacks."""
    array = array[(*(0 if axis is None else slice(None) for axis in matched), ...)]
    present = [axis for axis in matched if axis is not None]
    array = array.transpose(sorted(range(len(present)), key=present.__getitem__))
    return array[(*(slice(None) if axis in present else None for axis in range(ndim)), ...)]


def check_coordinates(name: str, values: Array, extra_values: Array, by_index: str) -> None:
    """Raise JobError if an axis has other coordinates in an extra input than in the input.

    `by_index` tells the user how to pair the values all the same.
    """
    if values.dtype.kind in "iuf" and extra_values.dtype.kind in "iuf":
        step = np.abs(np.diff(values.astype(np.float64))).min()
        agree = np.allclose(values, extra_values, rtol=1e-6, atol=step / 100, equal_nan=True)
    else:
        agree = values.tolist() == extra_values.tolist()
    if not agree:
        raise JobError(
            f"its coordinates along {name} differ from the input's, so values would be paired wrongly.",
            f"Put it on the input's grid, in the same order. To pair the values as they are, {by_index}.",
        )
