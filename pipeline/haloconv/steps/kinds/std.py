"""`std`: the standard deviation in a window."""

from __future__ import annotations

import functools

from haloconv.base import limits
from haloconv.steps import window_reference  # noqa: F401
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.quantity import Effect, effect_of
from haloconv.steps.windows import FootprintSettings, WindowStatistic, window_step
from haloconv_workers.steps.deviation import Deviation


def _build(context: Context, spec: FootprintSettings) -> Built:
    source = context.source()
    assert spec.nan is not None
    statistic = WindowStatistic(functools.partial(Deviation, hole_rule=spec.nan), limits.WINDOW)
    step, meaning = window_step(context, spec, statistic)
    return Built(context.graph.add(step, source), meaning)


effect_of.register(Deviation, lambda step: Effect("same units"))

STD = StepKind(
    FootprintSettings, _build, "Takes the standard deviation of each voxel's window, which measures noise or roughness."
)
