"""Keeps weights from being resampled on a voxel size that no one measured, and says from what they were resampled."""

from __future__ import annotations

from collections.abc import Sequence

from haloconv.axes.axis import label
from haloconv.axes.doubtful_sizes import AssumedSize, PlaceholderSize
from haloconv.axes.units import Quantity
from haloconv.base.amounts import format_shape
from haloconv.steps.context import Context
from haloconv.steps.weights.load import Loaded
from haloconv.steps.weights.settings import WeightsSettings
from haloconv.steps.weights.voxel_sizes import SAME_SIZE
from haloconv_workers.core.errors import JobError

_TOO_COARSE = 4
"""No one samples weights this many times more coarsely than their image, so such a placeholder is surely false."""


def without_assumed_sizes(context: Context, spec: WeightsSettings, loaded: Loaded, chosen: Sequence[int]) -> Loaded:
    """The weights without a placeholder that is surely false. Raises JobError if resampling would be a guess."""
    if spec.resample is False:
        return loaded
    given = context.line_up(spec, "voxel_size", chosen, None)
    differing = []
    for axis, size, own, length in zip(chosen, given, loaded.axes, loaded.values.shape):
        size, theirs = size or own.spacing, context.axes[axis].spacing
        share = size.in_units_of(theirs) if size and theirs and length > 1 else None
        if share and abs(share - 1) > SAME_SIZE:
            differing.append((label(context.axes, axis), size, theirs, share))
    is_false = any(isinstance(size, PlaceholderSize) and share >= _TOO_COARSE for _, size, _, share in differing)
    if is_false and not spec.resample and not any(given):
        return loaded._replace(axes=tuple(axis.with_spacing(None) for axis in loaded.axes))
    owners = (loaded.name, "its voxel_size"), (context.volume, "input.voxel_size")
    for name, size, theirs, _ in differing:
        for doubted, (whose, key) in zip((size, theirs), owners):
            is_stated = isinstance(doubted, PlaceholderSize)
            if isinstance(doubted, AssumedSize) and not (is_stated and spec.resample):
                doubt = "may be a placeholder" if is_stated else "is only assumed, since the file states none"
                raise JobError(
                    f"{loaded.name} has voxels of {size} along {name}, and the image has {theirs}. The size in "
                    f"{whose} {doubt}.",
                    f"Give {key}, or give resample: false to apply the kernel as it is.",
                )
    return loaded


def resampling_in_words(context: Context, loaded: Loaded, chosen: Sequence[int], ratios: Sequence[float] | None) -> str:
    """The words that a plan adds to the name of resampled weights. `ratios` is from `resampling_ratios`."""
    if not ratios:
        return ""
    sizes = (
        f"{label(context.axes, axis)} {Quantity(float(f'{spacing.value / ratio:.4g}'), spacing.unit)}"
        for axis, ratio in zip(chosen, ratios)
        if (spacing := context.axes[axis].spacing) and ratio != 1
    )
    listed = ", ".join(sizes)
    return f" (resampled from {format_shape(loaded.values.shape)} with voxels of {listed})" if listed else ""
