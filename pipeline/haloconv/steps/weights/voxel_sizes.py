"""Compares the voxel size of weights with the image's, and says how to resample them. Raises JobError."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv.axes.axis import label
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.steps.context import Context
from haloconv.steps.weights.load import Loaded
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.errors import JobError

SAME_SIZE = 0.02
"""Voxel sizes that differ by at most this share count as equal, since files round them."""
_LARGEST_RATIO = 50
"""Voxel sizes that differ by more than this factor are taken for a wrong unit, unless the job asks to resample."""
_AS_THEY_ARE = "give resample: false to apply the kernel as it is."


def _physical(size: Quantity | None) -> Quantity | None:
    return size if size and lookup_unit(size.unit) != lookup_unit("pixel") else None


def _ratio(name: str, axis_name: str, own: Quantity | None, theirs: Quantity | None) -> float | None:
    """How many of the weights' voxels make one of the image's, if both sizes are known."""
    if not (own := _physical(own)) or not (theirs := _physical(theirs)):
        return None
    if not (share := own.in_units_of(theirs)):
        raise JobError(
            f"{name} has voxels of {own} along {axis_name}, which don't convert to the image's {theirs}.",
            f"Give the kernel's true voxel_size, or {_AS_THEY_ARE}",
        )
    return 1 / share


def _check_unasked(loaded: Loaded, ratios: Sequence[float], background_is_removed: bool) -> None:
    """Refuse a resampling that the job didn't ask for, if its result would be a guess."""
    factor = max(*ratios, *(1 / ratio for ratio in ratios))
    differs = f"the voxel sizes of {loaded.name} and of the image differ by a factor of {factor:.3g}"
    if factor > _LARGEST_RATIO:
        raise JobError(f"{differs}.", f"Correct the voxel_size that is wrong, give resample: true, or {_AS_THEY_ARE}")
    if loaded.values.dtype.kind == "c":
        raise JobError(f"{differs}, and a complex kernel can't be resampled.", f"Make it anew, or {_AS_THEY_ARE}")
    if not background_is_removed and 2 * abs(loaded.values.sum()) < np.abs(loaded.values).sum():
        raise JobError(
            f"{differs}. The kernel cancels, as a derivative's does, so resampling may change its meaning.",
            f"Give resample: true, or {_AS_THEY_ARE}",
        )


def resampling_ratios(
    context: Context, spec: WeightsSettings, loaded: Loaded, chosen: Sequence[int]
) -> list[float] | None:
    """For each axis, how many of the weights' voxels make one of the image's. None if they are used as they are."""
    if spec.resample is False:
        return None
    given = context.line_up(spec, "voxel_size", chosen, None)
    ratios: list[float] = []
    with context.at("resample"):
        for axis, size, own, length in zip(chosen, given, loaded.axes, loaded.values.shape):
            name = label(context.axes, axis)
            size = size or own.spacing
            ratio = 1.0 if length == 1 else _ratio(loaded.name, name, size, context.axes[axis].spacing)
            if ratio is None and len(ratios) >= len(chosen) - 2:
                ratio = loaded.oversampling
            if ratio is None and spec.resample:
                whose, key = (context.volume, "input.voxel_size") if size else (loaded.name, "its voxel_size")
                raise JobError(f"{whose} has no voxel size for axis {name}.", f"Give {key}.")
            ratios.append(ratio or 1.0)
        if spec.resample:
            return ratios
        if all(abs(1 / ratio - 1) <= SAME_SIZE for ratio in ratios):
            return None
        _check_unasked(loaded, ratios, spec.beads or spec.background is not None)
    context.graph.corrects("0.3.0", "a kernel of another voxel size than the image's was applied as it was")
    return ratios
