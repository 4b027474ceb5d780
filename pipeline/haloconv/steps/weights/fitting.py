"""Fits a step's weights to a volume: loads them, pairs their axes with its own, and treats them as the job asks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes import per_axis
from haloconv.axes.axis import find_axis, label
from haloconv.base import limits
from haloconv.settings.fields import plain
from haloconv.steps.channels import by_stored_channel, per_channel
from haloconv.steps.context import BeadCounts, Context, TreatedWeights
from haloconv.steps.single_times import check_several_times
from haloconv.steps.weights import psf
from haloconv.steps.weights.assumed_sizes import resampling_in_words, without_assumed_sizes
from haloconv.steps.weights.channel_sets import channels_in_image_order, check_no_channels
from haloconv.steps.weights.load import Loaded, load_weights, treated_digest
from haloconv.steps.weights.matching import check_order, matched_by_name
from haloconv.steps.weights.named import draw_weights
from haloconv.steps.weights.settings import WeightsSettings
from haloconv.steps.weights.skewed import skewed_planes, skewed_psf, slant_faults
from haloconv.steps.weights.varying import set_grid
from haloconv.steps.weights.voxel_sizes import resampling_ratios
from haloconv.steps.weights.widths import upright_widths
from haloconv_workers.core.errors import JobError, JobErrors
from haloconv_workers.core.layout import Array
from haloconv_workers.core.stencil import Weights
from haloconv_workers.steps.base import UnaryStep
from haloconv_workers.steps.varying import SetGrid


class Weighted(NamedTuple):
    step: UnaryStep
    meaning: dict[str, Any]


Maker = Callable[[Weights, list[int]], Weighted]
"""Makes a step from weights and the volume's axis for each of theirs."""
VaryingMaker = Callable[[list[Weights], list[int], SetGrid], Weighted]
"""Makes a step from sets of weights, the volume's axes for them, and the sets' positions."""

_TREATMENTS = ("background", "center", "resample", "voxel_size", "crop", "normalize", "squared")
"""The treatments that a step's meaning names, where the job asks for them. A new treatment joins them."""
_UNTREATED = (None, False, "middle")


def _resampled(context: Context, spec: WeightsSettings, values: Weights, ratios: list[float]) -> Weights:
    middle = psf.middle_of(values) if spec.center in (None, "middle") else psf.centre_of(values, spec.center)
    if any(ratio != 1 and position != n // 2 for ratio, position, n in zip(ratios, middle, values.shape)):
        context.graph.corrects("0.3.0", "a resampled kernel lay off centre by up to half of one of its voxels")
    return psf.resampled(values, ratios, middle)


def _of_beads(
    context: Context, image: Weights, chosen: list[int], ratios: list[float] | None
) -> tuple[Array, BeadCounts]:
    """The PSF in an image of beads. For a skewed stack, they are taken to have been scanned at the same angle."""
    # It imports parts of SciPy that take long to load.
    from haloconv.steps.weights.beads import psf_of_beads, psf_of_skewed_beads

    if not (skewed := skewed_planes(context.axes, chosen)) or not skewed.shear:
        return psf_of_beads(image)
    order = list(map(chosen.index, skewed.order))
    shear = skewed.shear * ratios[order[2]] / ratios[order[0]] if ratios else skewed.shear
    slanted, counts = psf_of_skewed_beads(image.transpose(order), shear)
    return slanted.transpose(np.argsort(order)), counts


def _treated(
    context: Context, spec: WeightsSettings, loaded: Loaded, chosen: list[int], ratios: list[float] | None
) -> tuple[Weights, list[JobError], BeadCounts | None]:
    """The weights after each treatment, the faults that they then have as a PSF, and the beads that they came from."""
    values = loaded.values
    beads = None
    with context.at(""):
        if values.dtype.kind == "c" and (spec.background is not None or spec.center or ratios or spec.beads):
            raise JobError("beads, background, center and resample need a real kernel.", "Leave them out.")
    if spec.beads:
        with context.at("beads"):
            values, beads = _of_beads(context, values, chosen, ratios)
        context.graph.corrects("0.3.0", "a PSF from beads lost its faint haze")
    noise = 0.0
    if spec.background is not None:
        with context.at("background"):
            values, noise = psf.without_background(values, spec.background)
    with context.at("center"):
        values = values if spec.center in (None, "middle") else psf.centred(values, spec.center)
    measured_voxels = float(loaded.values.size)
    if ratios:
        measured_voxels /= math.prod(ratios)
        with context.at("resample"):
            values = _resampled(context, spec, values, ratios)
    if spec.crop is not None:
        sizes = context.pixels(spec, "crop", chosen, limits.WEIGHTS_LENGTH)
        values = psf.cropped(values, tuple(max(1, round(size)) for size in sizes))
    kept_noise = noise * min(1, values.size / measured_voxels)
    faults = [*psf.noise_faults(values, kept_noise, loaded.name)]
    with context.at("normalize"):
        values = psf.normalised(values) if spec.normalize or spec.beads else values
    if not loaded.is_drawn and not spec.beads and psf.looks_like_psf(values):
        faults += psf.background_faults(values, loaded.name) if spec.background is None else ()
        faults += psf.centring_faults(values, loaded.name) if spec.center is None else ()
    return values, faults, beads


def _check_plane_distance(
    context: Context, spec: WeightsSettings, loaded: Loaded, chosen: list[int], planes: int
) -> None:
    """Refuse an upright PSF whose step is unknown. It is hardly ever the distance between the stack's planes."""
    position = chosen.index(planes)
    given = context.line_up(spec, "voxel_size", chosen, None)[position]
    if not given and not loaded.axes[position].spacing and spec.resample is not False:
        raise JobError(
            f"{loaded.name} doesn't state the distance between its planes.",
            f"Give its voxel_size, or resample: false if they lie {context.axes[planes].spacing} apart, as the "
            "stack's do.",
        )


class _Fitted(NamedTuple):
    values: Weights
    chosen: list[int]
    meaning: dict[str, Any]


def _fitted(
    context: Context, spec: WeightsSettings, loaded: Loaded, listed: list[int] | None, role: str, is_psf: bool
) -> _Fitted:
    """Pair the weights' axes with the volume's, and treat the weights. `role` names their channel, for the plan."""
    volume_axes = context.axes
    with context.at(""):
        loaded, listed = matched_by_name(loaded, context.axes, listed)
        if listed is None:
            check_no_channels(context, loaded)
        chosen, kept = per_axis.axes_of_weights(context.axes, loaded.values.shape, listed)
        values = loaded.values.reshape([loaded.values.shape[i] for i in kept])
        loaded = loaded._replace(values=values, axes=tuple(loaded.axes[i] for i in kept))
        per_axis.check_rank(context.axes, chosen, values.shape)
        check_several_times(context.axes, [axis for axis, n in zip(chosen, values.shape) if n > 1], context.volume)
        if listed is None:
            check_order(loaded, context.axes, chosen)
        # An upright PSF is treated on the stack's planes as if they lay straight above each other.
        to_skew = skewed_planes(context.axes, chosen) if spec.skewed is False else None
        if to_skew:
            context = dataclasses.replace(context, axes=to_skew.upright)
            _check_plane_distance(context, spec, loaded, chosen, to_skew.order[0])
        loaded = without_assumed_sizes(context, spec, loaded, chosen)
        ratios = resampling_ratios(context, spec, loaded, chosen)
        values, faults, beads = _treated(context, spec, loaded, chosen, ratios)
        if to_skew:
            values = skewed_psf(values, to_skew, chosen)
        elif is_psf and not faults and not loaded.is_drawn and spec.skewed is None:
            planes = skewed_planes(context.axes, chosen) if len(chosen) == 3 else None
            faults += slant_faults(values, planes, chosen, loaded.name) if planes else ()
    for fault in faults:
        fault.where = context.where("")
    if faults and is_psf:
        raise JobErrors(faults)
    # A convolution with such weights is still the one that was asked for.
    context.notes.warnings += map(str, faults)
    axes = tuple(label(context.axes, axis) for axis in chosen)
    resampling = resampling_in_words(context, loaded, chosen, ratios)
    applied = np.abs(values) ** 2 if spec.squared else values
    treated = TreatedWeights(f"{context.where('')}{role}: {loaded.name}{resampling}", axes, applied, beads=beads)
    if is_psf or beads:
        widths, voxel_sizes = upright_widths(values, volume_axes, chosen)
        treated = treated._replace(widths=widths, voxel_sizes=voxel_sizes)
    context.notes.used_weights.setdefault(treated_digest(applied), treated)
    context.notes.weights_by_name[treated.name] = treated
    treatments = {key: plain(getattr(spec, key)) for key in _TREATMENTS if getattr(spec, key) not in _UNTREATED}
    treatments |= {"skewed": False} if to_skew else {}
    described = {"axes": chosen, "weights_shape": list(values.shape), "weights_sha256": loaded.digest, **treatments}
    return _Fitted(values, chosen, described)


class _Fitter(NamedTuple):
    context: Context
    listed: list[int] | None
    make: Maker
    make_varying: VaryingMaker | None
    is_psf: bool

    def fit(self, spec: WeightsSettings, loaded: Loaded | None = None, role: str = "") -> Weighted:
        if spec.sets is not None:
            return self._fit_sets(spec, role)
        with self.context.at(""):
            loaded = loaded or _load(self.context, spec, self.listed)
        values, chosen, described = _fitted(self.context, spec, loaded, self.listed, role, self.is_psf)
        step, meaning = self.make(values, chosen)
        return Weighted(step, described | meaning)

    def _fit_sets(self, spec: WeightsSettings, role: str) -> Weighted:
        context = self.context
        with context.at("positions"):
            if self.make_varying is None:
                raise JobError("only convolve, correlate and deconvolve take kernels that vary.", "Use one of them.")
        grid = set_grid(context, spec)
        sets: list[_Fitted] = []
        for number, entry in enumerate(spec.sets):
            own = context.within(f"sets[{number}]")
            entry = entry.inheriting(spec)
            with own.at(""):
                sets.append(_fitted(own, entry, _load(own, entry, self.listed), self.listed, role, self.is_psf))
                if sets[-1].chosen != sets[0].chosen:
                    raise JobError("this kernel filters other axes than the first one.", "Give all the same axes.")
                if sum(fitted.values.size for fitted in sets) > limits.JOB_WEIGHTS:
                    raise JobError(f"the sets come to over {limits.JOB_WEIGHTS:,} values.", "Crop them, or give fewer.")
        step, meaning = self.make_varying([fitted.values for fitted in sets], sets[0].chosen, grid)
        positions = {label(context.axes, axis): list(pixels) for axis, pixels in zip(*grid)}
        described = {"axes": sets[0].chosen, "positions": positions, "sets": [fitted.meaning for fitted in sets]}
        return Weighted(step, described | meaning)


def _load(context: Context, spec: WeightsSettings, listed: list[int] | None) -> Loaded:
    if spec.is_named:
        return draw_weights(context, spec, listed)
    return load_weights(spec, context.where(""), context.notes.reads)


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
        sets = np.moveaxis(loaded.values, axis, 0)
        order = channels_in_image_order(context, loaded.axes[axis], len(sets))
        each = {i: (spec, loaded._replace(values=sets[own], axes=rest)) for i, own in enumerate(order)}
    else:
        entries = spec.channels.items() if isinstance(spec.channels, Mapping) else enumerate(spec.channels)
        each = {key: (entry.inheriting(spec), None) for key, entry in entries}
    return by_stored_channel(context, each if isinstance(spec.channels, Mapping) else list(each.values()), "kernels")


def weighted_step(
    context: Context,
    spec: WeightsSettings,
    listed: list[int] | None,
    make: Maker,
    make_varying: VaryingMaker | None = None,
    is_psf: bool = False,
    can_square: bool = False,
) -> Weighted:
    """Make a step from the weights that `spec` gives.

    `context` names the key that holds them. With `is_psf`, weights that would spoil a deconvolution are refused.
    `make` gets weights that are not yet squared. A caller that then squares them says so with `can_square`.
    """
    if spec.squared and not can_square:
        raise JobError(
            "a squared kernel gives a variance only in convolve and correlate.",
            "Leave squared out.",
            context.where("squared"),
        )
    fitter = _Fitter(context, listed, make, make_varying, is_psf)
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
            raise JobError("kernels by channel can't also reach across channels.", "Leave that axis out of axes.")
    meanings = {str(index): weighted.meaning for index, weighted in sorted(built.items())}
    return Weighted(step, {"axes": next(iter(built.values())).meaning["axes"], "channels": meanings})
