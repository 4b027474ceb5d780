"""Disks and rings whose radius is a distance on the Earth."""

from __future__ import annotations

from haloconv.axes import ground
from haloconv.axes.axis import spatial
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.linear import filter_meaning
from haloconv.steps.settings import FilterSettings, WindowSettings
from haloconv.steps.sphere import Globe, mean_across_holes, varying_distances
from haloconv.steps.weights.settings import WeightsSettings
from haloconv_workers.core.errors import JobError
from haloconv_workers.steps.sphere_windows import Ring

_WITHOUT_EFFECT = {"disk", "annulus", "normalize"}


def ring_on_earth(
    context: Context, spec: WindowSettings, weights: WeightsSettings, origin: object, key: str
) -> tuple[Ring, list[int]] | None:
    """The window of a `disk` or an `annulus` with its axes, if its pixels differ with the latitude.

    `key` is the one that holds the weights.
    """
    inner, outer = weights.annulus or (None, weights.disk)
    if outer is None:
        return None
    chosen = context.listed(spec) or spatial(context.axes)[-2:]
    with context.at(key):
        distances = varying_distances(context, chosen, [outer] * len(chosen))
        if not distances:
            return None
        globe = Globe.of(context)
        if globe.meridians is None or not set(chosen) == set(distances) == {globe.row_axis, globe.column_axis}:
            raise JobError("a disk on the Earth lies along latitude and longitude.", "Give just those two axes.")
        if treatments := sorted(key for key in weights.model_fields_set - _WITHOUT_EFFECT if getattr(weights, key)):
            raise JobError(
                f"a disk on the Earth differs with the latitude, so {treatments[0]} can't apply.", "Leave it out."
            )
        hole = ground.in_metres(context.axes, globe.row_axis, inner)
        if hole is None and inner is not None and getattr(inner, "value", inner) != 0:
            raise JobError("one radius is a distance and the other is not.", "Give both in m or km.")
        ring = Ring(globe.parallels, globe.meridians, distances[globe.row_axis], None if inner is None else hole or 0.0)
        globe.check_reach(key, [ring])
        if not ring.surveyed_counts.all():
            raise JobError(
                f"at some latitudes, no voxel lies beyond {inner} and within {outer}.",
                "Give the inner radius first, or widen the ring.",
            )
    if origin != 0:
        raise JobError("a disk on the Earth is centred on its voxel.", "Leave origin out.", context.where("origin"))
    return ring, chosen


def mean_in_ring(context: Context, spec: FilterSettings, weights: WeightsSettings, origin: object) -> Built | None:
    """A convolution with a `disk` or an `annulus`. None if the same weights serve at every latitude."""
    if not (found := ring_on_earth(context, spec, weights, origin, "weights")):
        return None
    ring, chosen = found
    globe = Globe.of(context)
    globe.check(spec, "weights", [ring])
    boundary = context.boundary(spec, chosen)
    result = mean_across_holes(
        context, spec, context.source(), boundary, lambda value, beyond: globe.through(value, [ring], beyond)
    )
    return Built(result, {"axes": chosen, "radii_m": [ring.inner, ring.outer]} | filter_meaning(context, spec, chosen))
