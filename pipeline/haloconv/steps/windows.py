"""Fits the window of a rank filter or of `std` to a volume: a box or a footprint, flat or on the Earth."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from haloconv.base import limits
from haloconv.base.amounts import format_shape
from haloconv.settings.fields import Offsets, OptionalLengths
from haloconv.steps.boxes import fitted_box
from haloconv.steps.context import Context
from haloconv.steps.settings import WindowSettings
from haloconv.steps.sphere import Globe
from haloconv.steps.sphere_windows import ring_on_earth
from haloconv.steps.weights.fitting import Weighted, weighted_step
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.row_weights import RowWeights
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.by_latitude import ByLatitude
from haloconv_workers.steps.window import WindowStep

_SMALLER = "Use a smaller window. For a wide background, bin the volume first, and resample the result."


class FootprintSettings(WindowSettings):
    """The keys of the steps that take a statistic of each voxel's window."""

    size: OptionalLengths = None
    """The sides of the window, which is a box. A side with a unit becomes the nearest odd number of voxels. Give this
    or `footprint`."""
    footprint: WeightsSettings | None = None
    """A window of any shape, such as `{disk: 30um}`, in place of `size`. It covers the voxels where this kernel is not
    zero."""
    origin: Offsets = 0
    """Shifts the window by this many voxels, as in `scipy.ndimage`."""

    @model_validator(mode="after")
    def _one_window(self) -> Self:
        if self.size is None and self.footprint is None:
            raise JobError("the window is missing.", "Give size, as in size: 3, or a footprint, such as {disk: 5}.")
        if self.size is not None and self.footprint is not None:
            raise JobError("size and footprint both give the window.", "Keep one.")
        return self


class WindowStatistic(NamedTuple):
    """What a step computes in a window, apart from which window that is."""

    make: Callable[[Stencil, Boundary], WindowStep]
    most_voxels: int
    """The limit for the box around a window."""
    takes_any_box: bool = False
    """True if that limit doesn't apply to a window that is itself a box."""
    is_flipped: bool = False
    """True if the window is mirrored, as in the dilation of an opening."""

    def check(self, sides: Sequence[int], is_box: bool) -> None:
        """Refuse a window that is over the limits."""
        shape = format_shape(tuple(sides))
        if is_box and self.takes_any_box:
            if max(sides) > limits.BOX_SIDE:
                raise JobError(
                    f"a box of {shape} voxels is over the limit of {limits.BOX_SIDE:,} for a side.", _SMALLER
                )
        elif math.prod(sides) > self.most_voxels:
            raise JobError(f"the window spans {shape} voxels, over the limit of {self.most_voxels:,}.", _SMALLER)

    def step(self, context: Context, stencil: Stencil, boundary: Boundary) -> WindowStep:
        context.hold(stencil)
        return self.make(stencil.flipped() if self.is_flipped else stencil, boundary)


def _on_earth(
    context: Context, statistic: WindowStatistic, flat: Stencil, boundary: Boundary, windows: Sequence[RowWeights]
) -> UnaryStep:
    globe = Globe.of(context)
    inner = statistic.make(flat, boundary)
    step = ByLatitude(inner, tuple(windows), globe.row_axis, globe.column_axis, statistic.is_flipped)
    sides = [2 * reach + 1 for reach in step.reach(len(context.axes)) if reach]
    try:
        statistic.check(sides, is_box=False)
    except JobError as error:
        raise error.with_remedy(f"{_SMALLER} A window has the most voxels near a pole.") from None
    return step


def _box_step(context: Context, spec: FootprintSettings, statistic: WindowStatistic) -> Weighted:
    box = fitted_box(context, spec, is_centred=True)
    boundary = context.boundary(spec, box.axes)
    with context.at("size"):
        statistic.check(box.flat, is_box=True)
        flat = Stencil.product([np.ones(length) for length in box.flat], box.axes, box.origin)
        if box.on_earth:
            return Weighted(_on_earth(context, statistic, flat, boundary, box.on_earth), box.meaning)
    return Weighted(statistic.step(context, flat, boundary), box.meaning)


def _footprint_step(
    context: Context, spec: FootprintSettings, footprint: WeightsSettings, statistic: WindowStatistic
) -> Weighted:
    if found := ring_on_earth(context, spec, footprint, spec.origin, "footprint"):
        ring, chosen = found
        one_voxel = Stencil.product([np.ones(1)], chosen[-1:], [0])
        with context.at("footprint"):
            step = _on_earth(context, statistic, one_voxel, context.boundary(spec, chosen), [ring])
        return Weighted(step, {"axes": chosen, "radii_m": [ring.inner, ring.outer]})

    def make(weights: Weights, chosen: list[int]) -> Weighted:
        window = weights != 0
        with context.at("footprint"):
            if not window.any():
                raise JobError("the footprint is zero everywhere.", "Give it at least one voxel that is not.")
            statistic.check(window.shape, is_box=bool(window.all()))
        origin = context.origin(spec, chosen, window.shape)
        stencil = Stencil.correlation(window.astype(np.float64), chosen, origin)
        return Weighted(statistic.step(context, stencil, context.boundary(spec, chosen)), {"origin": origin})

    return weighted_step(context.within("footprint"), footprint, context.listed(spec), make)


def window_step(context: Context, spec: FootprintSettings, statistic: WindowStatistic) -> Weighted:
    """The step that takes a statistic of the window that `spec` gives, and the meaning of those keys."""
    if spec.footprint is None:
        step, meaning = _box_step(context, spec, statistic)
    else:
        step, meaning = _footprint_step(context, spec, spec.footprint, statistic)
    context.notes.keeps_holes |= spec.nan != "propagate"
    modes = context.boundary(spec, meaning["axes"]).modes
    shared: dict[str, Any] = {
        "mode": [modes[axis] for axis in meaning["axes"]],
        "cval": repr(spec.cval),
        "nan": spec.nan,
    }
    return Weighted(step, meaning | shared)
