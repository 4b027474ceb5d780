"""`median`, `percentile`, `minimum`, `maximum` and `tophat`: the rank filters of `scipy.ndimage`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from haloconv.axes.per_axis import is_list
from haloconv.base import limits
from haloconv.settings.fields import AnyCase, Number
from haloconv.steps import window_reference  # noqa: F401
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.quantity import Effect, effect_of
from haloconv.steps.windows import FootprintSettings, WindowStatistic, window_step
from haloconv_workers.core.problem import RankMethod
from haloconv_workers.core.rank_problem import MAXIMUM, MEDIAN, MINIMUM
from haloconv_workers.program import INPUT, Value
from haloconv_workers.steps.by_latitude import ByLatitude
from haloconv_workers.steps.rank import Rank
from haloconv_workers.steps.top_hat import TopHat
from haloconv_workers.steps.unpack import Unpack


class RankSettings(FootprintSettings):
    method: Annotated[RankMethod, AnyCase] = "auto"
    """The [algorithm](rank-filters.md#methods). It changes the speed, not the answer."""


class PercentileSettings(RankSettings):
    q: Annotated[Number, Field(ge=0, le=100)]
    """The percentile, from 0 to 100."""


class TopHatSettings(RankSettings):
    bright: bool = True
    """`true` keeps bright features. `false` keeps dark ones, as positive values."""


def _has_constant_face(spec: RankSettings) -> bool:
    modes = spec.mode.values() if isinstance(spec.mode, Mapping) else spec.mode if is_list(spec.mode) else [spec.mode]
    return "constant" in modes


def _deferred_unpacking(context: Context, spec: RankSettings, source: Value) -> Unpack | None:
    """The step that unpacks the source, if it gives the same result when it follows the rank filter.

    It must keep the order of the values, and mark holes by one value at most. A `cval` is no stored value.
    """
    step = None if source.node == INPUT else context.graph.nodes[source.node].step
    if not isinstance(step, Unpack) or _has_constant_face(spec):
        return None
    return step if step.scale > 0 and step.valid is None and len(step.nodata) <= 1 else None


def _ranked(
    context: Context, spec: RankSettings, source: Value, percent: float, is_flipped: bool = False
) -> tuple[Value, dict[str, Any]]:
    """Add a rank filter, and give its result and meaning. It sorts stored integers if it can, which is quicker."""
    is_extreme = percent in (MINIMUM, MAXIMUM)
    most_voxels = limits.WINDOW if is_extreme else limits.RANK_WINDOW
    unpack = _deferred_unpacking(context, spec, source)
    nodata = unpack.nodata[0] if unpack and unpack.nodata else None
    assert spec.nan is not None
    make = functools.partial(Rank, hole_rule=spec.nan, percent=percent, method=spec.method, nodata=nodata)
    step, meaning = window_step(context, spec, WindowStatistic(make, most_voxels, is_extreme, is_flipped))
    if unpack is None:
        return context.graph.add(step, source), meaning
    (stored,) = context.graph.nodes[source.node].sources
    return context.graph.add(unpack, context.graph.add(step, stored)), meaning


def _build_rank(context: Context, spec: RankSettings, percent: float) -> Built:
    return Built(*_ranked(context, spec, context.source(), percent))


def _build_percentile(context: Context, spec: PercentileSettings) -> Built:
    result, meaning = _ranked(context, spec, context.source(), spec.q)
    return Built(result, meaning | {"q": spec.q})


def _build_top_hat(context: Context, spec: TopHatSettings) -> Built:
    """An opening is the maximum of minima, and a closing the minimum of maxima. A maximum's window is mirrored."""
    source = context.source()
    first, second = (MINIMUM, MAXIMUM) if spec.bright else (MAXIMUM, MINIMUM)
    # A window that is centred on a hole may hold few values, and would fit into any feature beside the hole.
    keeping = spec if spec.nan == "propagate" else spec.model_copy(update={"nan": "preserve"})
    halfway, _ = _ranked(context, keeping, source, first, is_flipped=first == MAXIMUM)
    background, meaning = _ranked(context, spec, halfway, second, is_flipped=second == MAXIMUM)
    result = context.graph.add(TopHat(spec.bright, fills_holes=spec.nan == "interpolate"), source, background)
    return Built(result, meaning | {"bright": spec.bright})


effect_of.register(Rank, lambda step: Effect("same", stays_in_range=not step.boundary.has_constant))
effect_of.register(TopHat, lambda step: Effect("same units"))
effect_of.register(ByLatitude, lambda step: effect_of(step.step))

MEDIAN_FILTER = StepKind(
    RankSettings,
    functools.partial(_build_rank, percent=MEDIAN),
    "Takes the median of each voxel's window, which removes hot pixels and speckle.",
)
MINIMUM_FILTER = StepKind(
    RankSettings,
    functools.partial(_build_rank, percent=MINIMUM),
    "Takes the least value in each voxel's window, which is a grey erosion.",
)
MAXIMUM_FILTER = StepKind(
    RankSettings,
    functools.partial(_build_rank, percent=MAXIMUM),
    "Takes the greatest value in each voxel's window, which is a grey dilation.",
)
PERCENTILE = StepKind(
    PercentileSettings,
    _build_percentile,
    "Takes a percentile of each voxel's window. A low one estimates the background.",
)
TOP_HAT = StepKind(
    TopHatSettings, _build_top_hat, "Removes the background, and keeps the features that are smaller than the window."
)
