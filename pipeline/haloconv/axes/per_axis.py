"""Decides which axes a step filters, and lines its per-axis settings up with them. Faults are JobErrors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from haloconv.axes import ground
from haloconv.axes.axis import Axes, filterable, find_axis, label, spatial
from haloconv.axes.units import Quantity, in_steps
from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape


def is_list(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple | range) and not isinstance(value, Quantity)


def _names(axes: Axes, chosen: Sequence[int]) -> str:
    return ", ".join(label(axes, i) for i in chosen) or "none"


def listed_axes(axes: Axes, keys: Sequence[int | str]) -> list[int]:
    chosen = [find_axis(axes, key) for key in keys]
    if len(set(chosen)) < len(chosen):
        raise JobError(f"an axis is named twice in {_names(axes, chosen)}.", "Name each once.")
    return chosen


def _keep_to_space(axes: Axes, chosen: Sequence[int], reaches: Sequence[bool]) -> None:
    """Refuse to filter across time or channels. `reaches` is true for each chosen axis that is really filtered."""
    for axis, reach in zip(chosen, reaches):
        if reach and axis not in filterable(axes):
            raise JobError(
                f"this would filter across the {axes[axis].kind} axis {label(axes, axis)}.",
                f"If you mean that, give axes: [{_names(axes, chosen)}].",
            )


def axes_of_weights(axes: Axes, shape: Shape, listed: Sequence[int] | None) -> tuple[list[int], list[int]]:
    """The volume's axes that the weights filter, and the weights' axis for each of them.

    The other axes of the weights have length 1. `listed` has the axes that the step names, if it names any.
    """
    space = spatial(axes) if len(shape) <= len(spatial(axes)) else filterable(axes)
    everything = list(range(len(shape)))
    if listed is not None:
        chosen = list(listed)
    elif len(shape) <= len(space):
        chosen = space[-len(shape) :]
    elif len(shape) != len(axes) and space and set(shape[: -len(space)]) == {1}:
        chosen = space
    else:
        chosen = list(range(len(axes)))[-len(shape) :]
    kept = everything.copy()
    for axis in everything:
        if len(kept) > len(chosen) and shape[axis] == 1:
            kept.remove(axis)
    if len(kept) != len(chosen):
        have = f"axes lists {len(chosen)}" if listed is not None else f"the array has {len(axes)} dimensions"
        raise JobError(f"the kernel is {format_shape(shape)}, but {have}.", "Make the two agree.")
    if listed is None:
        _keep_to_space(axes, chosen, [shape[i] > 1 for i in kept])
    return chosen, kept


def axes_of_sizes(axes: Axes, sizes: Any, listed: Sequence[int] | None, none: float = 0) -> list[int]:
    """The axes that a size such as sigma applies to. `none` is the size that leaves an axis alone."""
    if listed is not None:
        return list(listed)
    if isinstance(sizes, Mapping):
        if not sizes:
            raise JobError("no axis is named.", "Name at least one.")
        return listed_axes(axes, list(sizes))
    if is_list(sizes) and len(sizes) == len(axes):
        _keep_to_space(axes, range(len(axes)), [size != none for size in sizes])
        return list(range(len(axes)))
    if is_list(sizes) and len(sizes) == len(filterable(axes)) > 0:
        return filterable(axes)
    if not spatial(axes):
        raise JobError("the array has no spatial axis.", "Say which to filter with axes.")
    return spatial(axes)


def line_up(axes: Axes, chosen: Sequence[int], setting: Any, default: Any) -> list[Any]:
    """A setting's value for each chosen axis. The setting is one value, a list, or a mapping by axis."""
    if isinstance(setting, Mapping):
        named = dict(zip(listed_axes(axes, list(setting)), setting.values()))
        if extra := [axis for axis in named if axis not in chosen]:
            raise JobError(
                f"{_names(axes, extra)} is not among the axes here ({_names(axes, chosen)}).", "Leave it out."
            )
        return [named.get(axis, default) for axis in chosen]
    if not is_list(setting):
        return [setting] * len(chosen)
    if len(setting) != len(chosen):
        raise JobError(f"there are {len(setting)} values for the axes {_names(axes, chosen)}.", "Give one for each.")
    return list(setting)


def voxel_sizes(axes: Axes, setting: Any) -> dict[int, Quantity | None]:
    """The size that the setting `voxel_size` gives for each axis that it covers. Raises JobError."""
    if setting is None:
        return {}
    chosen = axes_of_sizes(axes, setting, None)
    return dict(zip(chosen, line_up(axes, chosen, setting, None)))


def step_in_columns(axes: Axes, planes: int) -> float:
    """The stage's step from one plane of a skewed stack to the next, as a number of the pixels along the skew."""
    step, skew = axes[planes].spacing, axes[planes].skew
    pixel = skew and axes[skew.along].spacing
    columns = step and pixel and step.in_units_of(pixel)
    assert columns, "input.skew has checked both voxel sizes"
    return columns


def check_unskewed(axes: Axes, axis: int) -> None:
    """Refuse to measure lengths across the planes of a skewed stack."""
    if axes[axis].skew and not axes[axis].is_single:
        name = label(axes, axis)
        raise JobError(
            f"the stack is skewed, so a length along {name} is no distance across its planes.",
            f"Put this step after deskew, leave {name} out of it, or work in voxels.",
        )


def in_pixels(axes: Axes, axis: int, size: float | Quantity, volume: str) -> float:
    """A size along an axis as a number of pixels. `volume` names the array in messages."""
    if not isinstance(size, Quantity):
        return size
    if not size.value:
        return 0.0
    check_unskewed(axes, axis)
    spacing = axes[axis].spacing
    if ground.in_metres(axes, axis, size):
        if (metres := ground.one_pixel_size(axes, axis)) is None:
            raise JobError(
                f'"{size}" is a different number of pixels at each latitude of {volume}. Only Gaussians, uniform, '
                "disks, annuli, the rank filters and peaks can follow that.",
                "Give this size in pixels, or in degrees on a grid of latitude and longitude.",
            )
        spacing = Quantity(float(f"{metres:.6g}"), "m")
    elif size.in_units_of(ground.METRE):
        spacing = axes[axis].ground_size or spacing
    if spacing is None:
        raise JobError(
            f'"{size}" needs a voxel size, and {volume} has none for axis {label(axes, axis)}.',
            "Give the size in pixels.",
        )
    if (pixels := in_steps(size, spacing, axes[axis].rest)) is None:
        raise JobError(
            f'"{size}" does not convert to the {spacing.unit} of axis {label(axes, axis)}.', "Use that unit."
        )
    return pixels


def check_rank(axes: Axes, chosen: Sequence[int], lengths: Sequence[int]) -> None:
    """Refuse weights of these lengths if they filter more axes than the limit allows."""
    filtered = [axis for axis, n in zip(chosen, lengths) if n > 1]
    if len(filtered) > limits.FILTERED_AXES:
        raise JobError(
            f"this would filter {len(filtered)} axes ({_names(axes, filtered)}), and the most is "
            f"{limits.FILTERED_AXES}.",
            "Say which to filter with axes.",
        )
