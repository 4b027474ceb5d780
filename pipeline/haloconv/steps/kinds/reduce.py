"""`reduce`: one statistic along whole axes, such as a projection or an image's median."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from haloconv.axes import per_axis
from haloconv.axes.axis import assumptions
from haloconv.settings.fields import AnyCase, Model, Number
from haloconv.steps import reduce_reference  # noqa: F401
from haloconv.steps.combined_units import keeps_unit_when_combined
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.input_beams import check_one_beam
from haloconv.steps.kind import StepKind
from haloconv.steps.quantity import Effect, TakenStatistic, effect_of
from haloconv.steps.settings import AxisList
from haloconv.steps.single_times import check_several_times
from haloconv_workers.core.errors import JobError
from haloconv_workers.steps.reduction.statistics import STATISTICS
from haloconv_workers.steps.reduction.step import Reduce

if TYPE_CHECKING:
    _StatisticName = str
else:
    _StatisticName = Literal[tuple(STATISTICS)]


class ReduceSettings(Model):
    statistic: Annotated[_StatisticName, AnyCase]
    """What to take. Holes are left out."""
    axes: AxisList = None
    """The axes to reduce, by name or position. By default they are all the spatial axes."""
    q: Annotated[Number, Field(ge=0, le=100)] | None = None
    """For `statistic: percentile`: which one, from 0 to 100."""

    @model_validator(mode="after")
    def _q_with_percentile(self) -> Self:
        if self.statistic == "percentile" and self.q is None:
            raise JobError("the statistic percentile needs q.", "Give it, from 0 to 100, as in q: 99.5.")
        if self.statistic != "percentile" and self.q is not None:
            raise JobError(f"q is for a percentile, and the statistic is {self.statistic}.", "Leave q out.")
        return self


def _reduced_axes(context: Context, spec: ReduceSettings) -> tuple[int, ...]:
    with context.at("axes"):
        listed = None if spec.axes is None else per_axis.listed_axes(context.axes, spec.axes)
        chosen = per_axis.axes_of_sizes(context.axes, None, listed)
        if not chosen:
            raise JobError("no axis is named.", "Name at least one, or leave the key out for all spatial axes.")
        if len(chosen) == 1:
            check_several_times(context.axes, chosen, context.volume)
    if listed is None:
        guesses = assumptions(context.axes, chosen)
        context.notes.assumptions += guesses
        context.notes.warnings += guesses
    return tuple(sorted(chosen))


def _build(context: Context, spec: ReduceSettings) -> Built:
    source = context.source()
    axes = _reduced_axes(context, spec)
    lengths = context.graph.grid(source).window.shape
    merged = [axis for axis in axes if lengths[axis] > 1]
    check_one_beam(context, source, merged)
    # Any statistic but a sum tells of the source's own pixels, and so is in their unit.
    is_total = STATISTICS[spec.statistic].measures == "total"
    keeps_unit = not is_total or keeps_unit_when_combined(context, source, "sum", merged)
    step = Reduce(spec.statistic, axes, math.prod(lengths[axis] for axis in axes), spec.q, keeps_unit)
    meaning = {"statistic": spec.statistic, "axes": list(axes)} | ({} if spec.q is None else {"q": spec.q})
    return Built(context.graph.add(step, context.cropped(source, axes)), meaning)


@effect_of.register
def _effect(step: Reduce) -> Effect:
    is_level = step.recipe.measures == "level"
    return Effect(
        "other" if not step.keeps_unit else "same" if is_level else "same units",
        keeps_beam=step.keeps_unit,
        stays_in_range=is_level,
        statistic=TakenStatistic(step.statistic, step.axes),
    )


REDUCE = StepKind(
    ReduceSettings,
    _build,
    "Takes one statistic along whole axes, such as a maximum projection or an image's median.",
    changes_grid=True,
)
