"""Fits a step's weights to a volume: loads them, places them on its axes, and treats them as the job asks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.base import limits, placement
from haloconv.base.axes import find_axis, label
from haloconv.settings.fields import plain
from haloconv.steps.channels import by_stored_channel, per_channel
from haloconv.steps.context import Context, TreatedWeights
from haloconv.steps.weights import psf
from haloconv.steps.weights.load import Loaded, load_weights, treated_digest
from haloconv.steps.weights.matching import matched_by_name, order_warning
from haloconv.steps.weights.named import draw_weights
from haloconv.steps.weights.settings import WeightsSettings
from haloconv.steps.weights.varying import set_grid
from haloconv_workers.core.stencil import Weights
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.varying import SetGrid


class Weighted(NamedTuple):
    step: UnaryStep
    meaning: dict[str, Any]


Maker = Callable[[Weights, list[int]], Weighted]
"""Makes a step from weights and the volume's axis for each of theirs."""
VaryingMaker = Callable[[list[Weights], list[int], SetGrid], Weighted]
"""The same from sets of weights, and their positions."""

_TREATMENTS = ("background", "center", "resample", "voxel_size", "crop", "normalize")
"""The treatments that a step's meaning names, where the job asks for them. A new treatment joins them."""


def _ratios(context: Context, spec: WeightsSettings, loaded: Loaded, chosen: Sequence[int]) -> list[float]:
    """How many of the weights' voxels make one of the volume's."""
    given = context.line_up(spec, "voxel_size", chosen, None)
    ratios = []
    with context.at("resample"):
        for axis, size, own, n in zip(chosen, given, loaded.axes, loaded.values.shape):
            if n == 1:
                ratios.append(1.0)
            elif size := size or own.spacing:
                ratios.append(1 / placement.in_pixels(context.axes, axis, size, context.volume))
            else:
                raise ValueError(
                    f"{loaded.name} has no voxel size for axis {label(context.axes, axis)}. Give its voxel_size."
                )
    return ratios


def _mismatch(context: Context, loaded: Loaded, chosen: Sequence[int]) -> str | None:
    for axis, own in zip(chosen, loaded.axes):
        theirs = context.axes[axis].spacing
        ratio = own.spacing and theirs and own.spacing.in_units_of(theirs)
        if ratio and abs(ratio - 1) > 0.02:
            return f"{loaded.name} has voxels of {own.spacing}, and the image of {theirs}. Consider resample: true."
    return None


def _treated(context: Context, spec: WeightsSettings, loaded: Loaded, chosen: list[int]) -> tuple[Weights, list[str]]:
    """The weights after each treatment that is asked for, and what to warn of."""
    values = loaded.values
    mismatch = _mismatch(context, loaded, chosen)
    resamples = spec.resample or (spec.beads and bool(mismatch or spec.voxel_size))
    with context.at(""):
        if values.dtype.kind == "c" and (spec.background is not None or spec.center or resamples or spec.beads):
            raise ValueError("beads, background, center and resample need real weights. Leave them out.")
    if spec.beads:
        # It imports parts of SciPy that take long to load.
        from haloconv.steps.weights.beads import psf_of_beads

        with context.at("beads"):
            values = psf_of_beads(values)
    noise = 0.0
    if spec.background is not None:
        with context.at("background"):
            values, noise = psf.without_background(values, spec.background)
    with context.at("center"):
        values = values if spec.center is None else psf.centred(values, spec.center)
    measured_voxels = float(loaded.values.size)
    if resamples:
        ratios = _ratios(context, spec, loaded, chosen)
        measured_voxels /= math.prod(ratios)
        with context.at("resample"):
            values = psf.resampled(values, ratios)
    if spec.crop is not None:
        sizes = context.pixels(spec, "crop", chosen, limits.WEIGHTS_LENGTH)
        values = psf.cropped(values, tuple(max(1, round(size)) for size in sizes))
    kept_noise = noise * min(1, values.size / measured_voxels)
    remarks = [*psf.noise_warning(values, kept_noise, loaded.name)]
    with context.at("normalize"):
        values = psf.normalised(values) if spec.normalize or spec.beads else values
    remarks += psf.warnings(values, loaded.name)
    remarks += order_warning(loaded, context.axes, chosen)
    if mismatch and not resamples:
        remarks.append(mismatch)
    return values, [] if loaded.is_drawn else remarks


class _Placed(NamedTuple):
    values: Weights
    chosen: list[int]
    meaning: dict[str, Any]


def _placed(context: Context, spec: WeightsSettings, loaded: Loaded, listed: list[int] | None, role: str) -> _Placed:
    """`role` says which channel or position the weights are for."""
    with context.at(""):
        loaded, listed = matched_by_name(loaded, context.axes, listed)
        chosen, kept = placement.axes_of_weights(context.axes, loaded.values.shape, listed)
        values = loaded.values.reshape([loaded.values.shape[i] for i in kept])
        loaded = loaded._replace(values=values, axes=tuple(loaded.axes[i] for i in kept))
        placement.check_rank(context.axes, chosen, values.shape)
    values, remarks = _treated(context, spec, loaded, chosen)
    context.notes.warnings += [f"{context.place('')}: {remark}" for remark in remarks]
    axes = tuple(label(context.axes, axis) for axis in chosen)
    treated = TreatedWeights(f"{context.place('')}{role}: {loaded.name}", axes, values)
    context.notes.used_weights.setdefault(treated_digest(values), treated)
    context.notes.weights_by_name[treated.name] = treated
    treatments = {key: plain(getattr(spec, key)) for key in _TREATMENTS if getattr(spec, key) not in (None, False)}
    described = {"axes": chosen, "weights_shape": list(values.shape), "weights_sha256": loaded.digest, **treatments}
    return _Placed(values, chosen, described)


class _Fitter(NamedTuple):
    context: Context
    listed: list[int] | None
    make: Maker
    make_varying: VaryingMaker | None

    def fit(self, spec: WeightsSettings, loaded: Loaded | None = None, role: str = "") -> Weighted:
        if spec.sets is not None:
            return self._fit_sets(spec, role)
        with self.context.at(""):
            loaded = loaded or _load(self.context, spec, self.listed)
        values, chosen, described = _placed(self.context, spec, loaded, self.listed, role)
        step, meaning = self.make(values, chosen)
        return Weighted(step, described | meaning)

    def _fit_sets(self, spec: WeightsSettings, role: str) -> Weighted:
        context = self.context
        with context.at("positions"):
            if self.make_varying is None:
                raise ValueError("only convolve, correlate and deconvolve take weights that vary. Use one of them.")
        grid = set_grid(context, spec)
        sets: list[_Placed] = []
        for number, entry in enumerate(spec.sets):
            own = context.within(f"sets[{number}]")
            entry = entry.inheriting(spec)
            with own.at(""):
                sets.append(_placed(own, entry, _load(own, entry, self.listed), self.listed, role))
                if sets[-1].chosen != sets[0].chosen:
                    raise ValueError("these weights filter other axes than the first set. Give all the same axes.")
                if sum(placed.values.size for placed in sets) > limits.JOB_WEIGHTS:
                    raise ValueError(f"the sets come to over {limits.JOB_WEIGHTS:,} weights. Crop them, or give fewer.")
        step, meaning = self.make_varying([placed.values for placed in sets], sets[0].chosen, grid)
        positions = {label(context.axes, axis): list(pixels) for axis, pixels in zip(*grid)}
        described = {"axes": sets[0].chosen, "positions": positions, "sets": [placed.meaning for placed in sets]}
        return Weighted(step, described | meaning)


def _load(context: Context, spec: WeightsSettings, listed: list[int] | None) -> Loaded:
    return draw_weights(context, spec, listed) if spec.is_named else load_weights(spec, context.notes.reads)


def _by_channel(
    context: Context, spec: WeightsSettings, listed: list[int] | None
) -> tuple[int, dict[int, tuple[WeightsSettings, Loaded | None]]]:
    """The volume's channel axis, and weights for each stored channel that has some. Some are already loaded."""
    each: dict[Any, tuple[WeightsSettings, Loaded | None]]
    if spec.channels is None:
        assert spec.channel_axis is not None
        loaded = _load(context, spec, listed)
        axis = find_axis(loaded.axes, spec.channel_axis)
        rest = loaded.axes[:axis] + loaded.axes[axis + 1 :]
        each = {
            i: (spec, loaded._replace(values=values, axes=rest))
            for i, values in enumerate(np.moveaxis(loaded.values, axis, 0))
        }
    else:
        entries = spec.channels.items() if isinstance(spec.channels, Mapping) else enumerate(spec.channels)
        each = {key: (entry.inheriting(spec), None) for key, entry in entries}
    return by_stored_channel(context, each if isinstance(spec.channels, Mapping) else list(each.values()), "weights")


def weighted_step(
    context: Context,
    spec: WeightsSettings,
    listed: list[int] | None,
    make: Maker,
    make_varying: VaryingMaker | None = None,
) -> Weighted:
    """`context` names the key that holds the weights."""
    fitter = _Fitter(context, listed, make, make_varying)
    if spec.channels is None and spec.channel_axis is None:
        return fitter.fit(spec)
    with context.at(""):
        axis, weights = _by_channel(context, spec, listed)
    channels = context.axes[axis].channels
    assert channels is not None
    built = {index: fitter.fit(*entry, f", channel {channels.names[index]}") for index, entry in weights.items()}
    step = per_channel(context, axis, {index: weighted.step for index, weighted in built.items()})
    with context.at(""):
        if step.reach(len(context.axes))[axis]:
            raise ValueError("weights by channel can't also reach across channels. Leave that axis out of axes.")
    meanings = {str(index): weighted.meaning for index, weighted in sorted(built.items())}
    return Weighted(step, {"axes": next(iter(built.values())).meaning["axes"], "channels": meanings})
