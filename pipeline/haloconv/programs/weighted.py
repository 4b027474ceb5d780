"""Fits a step's weights to a volume: loads them, places them on its axes, and treats them as the job asks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from haloconv import limits
from haloconv.axes import find_axis, label
from haloconv.job import steps as specs
from haloconv.job.fields import plain
from haloconv.programs import placement
from haloconv.programs.context import Built, Context
from haloconv.weights import psf
from haloconv.weights.load import Loaded, load_weights, treated_digest
from haloconv_workers.stencil import Weights
from haloconv_workers.steps.per_index import PerIndex

Maker = Callable[[Weights, list[int]], Built]
"""Makes a step from weights and the volume's axis for each of theirs."""

_TREATMENTS = ("background", "center", "resample", "voxel_size", "crop", "normalize")
"""Those that the fingerprint names. The list is closed: `Context.used_weights` covers whatever a treatment does."""


def _ratios(context: Context, spec: specs.Weights, loaded: Loaded, chosen: Sequence[int]) -> list[float]:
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


def _fitted(context: Context, spec: specs.Weights, loaded: Loaded, listed: list[int] | None, make: Maker) -> Built:
    with context.at(""):
        chosen, kept = placement.axes_of_weights(context.axes, loaded.values.shape, listed)
        values = loaded.values.reshape([loaded.values.shape[i] for i in kept])
        loaded = Loaded(values, tuple(loaded.axes[i] for i in kept), loaded.name)
        placement.check_rank(context.axes, chosen, values.shape)
        if values.dtype.kind == "c" and (spec.background is not None or spec.center or spec.resample):
            raise ValueError("background, center and resample need real weights. Leave them out.")
    with context.at("background"):
        values = values if spec.background is None else psf.without_background(values, spec.background)
    with context.at("center"):
        values = values if spec.center is None else psf.centred(values, spec.center)
    if spec.resample:
        ratios = _ratios(context, spec, loaded, chosen)
        with context.at("resample"):
            values = psf.resampled(values, ratios)
    if spec.crop is not None:
        sizes = context.pixels(spec, "crop", chosen, limits.WEIGHTS_LENGTH)
        values = psf.cropped(values, tuple(max(1, round(size)) for size in sizes))
    with context.at("normalize"):
        values = psf.normalised(values) if spec.normalize else values
    remarks = [*psf.warnings(values, loaded.name), None if spec.resample else _mismatch(context, loaded, chosen)]
    context.warnings += [f"{context.place('')}: {remark}" for remark in remarks if remark]
    context.used_weights.append(treated_digest(values))
    step, meaning = make(values, chosen)
    treatments = {key: plain(getattr(spec, key)) for key in _TREATMENTS if getattr(spec, key) not in (None, False)}
    described = {"axes": chosen, "weights_shape": list(values.shape), "weights_sha256": loaded.digest, **treatments}
    return Built(step, described | meaning)


def _by_channel(context: Context, spec: specs.Weights) -> tuple[int, dict[int, tuple[specs.Weights, Loaded]]]:
    """The volume's channel axis, and weights for each stored channel that has some."""
    found = [i for i, axis in enumerate(context.axes) if axis.channels]
    if len(found) != 1:
        raise ValueError(
            f"weights by channel need one channel axis, and {context.volume} has {len(found)}. Name one c."
        )
    channels = context.axes[found[0]].channels
    assert channels is not None
    each: dict[Any, tuple[specs.Weights, Loaded]]
    if spec.channels is None:
        assert spec.channel_axis is not None
        loaded = load_weights(spec)
        axis = find_axis(loaded.axes, spec.channel_axis)
        rest = loaded.axes[:axis] + loaded.axes[axis + 1 :]
        each = {i: (spec, Loaded(one, rest, loaded.name)) for i, one in enumerate(np.moveaxis(loaded.values, axis, 0))}
    else:
        shared = {key: getattr(spec, key) for key in spec.model_fields_set - {"channels"}}
        each = {}
        for key, one in spec.channels.items() if isinstance(spec.channels, Mapping) else enumerate(spec.channels):
            merged = one.model_copy(update={k: v for k, v in shared.items() if k not in one.model_fields_set})
            each[key] = merged, load_weights(merged)
    if not isinstance(spec.channels, Mapping) and len(each) != len(channels.names):
        raise ValueError(
            f"there are {len(each)} sets of weights for {len(channels.names)} channels. Give one for each."
        )
    indexed = {channels.find(key): value for key, value in each.items()}
    if missing := [channels.names[i] for i in channels.wanted if i not in indexed]:
        raise ValueError(f"there are no weights for the channels {', '.join(missing)}. Add them, or select the others.")
    return found[0], indexed


def weighted_step(context: Context, spec: specs.Weights, listed: list[int] | None, make: Maker) -> Built:
    """`context` names the key that holds the weights."""
    if spec.channels is None and spec.channel_axis is None:
        with context.at(""):
            loaded = load_weights(spec)
        return _fitted(context, spec, loaded, listed, make)
    with context.at(""):
        axis, weights = _by_channel(context, spec)
    built = {index: _fitted(context, one, loaded, listed, make) for index, (one, loaded) in weights.items()}
    channels, first = context.axes[axis].channels, next(iter(built.values()))
    assert channels is not None
    step = PerIndex(axis, tuple(built.get(index, first).step for index in channels.stored))
    with context.at(""):
        if step.reach(len(context.axes))[axis]:
            raise ValueError("weights by channel can't also reach across channels. Leave that axis out of axes.")
    return Built(
        step, {"axes": first.meaning["axes"], "channels": {str(i): one.meaning for i, one in sorted(built.items())}}
    )
