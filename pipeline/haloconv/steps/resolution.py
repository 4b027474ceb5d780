"""Follows a radio image's resolution through the steps, so that a header never states a beam that no longer holds."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes, spatial
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions.beams import SIGMA_A_FWHM, Beam, loses_beam, with_beam, without_beam
from haloconv.inputs.model.description import Selected
from haloconv.inputs.model.image import Image
from haloconv.steps.arithmetic import COMPARISONS, Rules
from haloconv.steps.quantity import effect_of, gain_of, is_one
from haloconv_workers.program import INPUT, Node, Value
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.binning import Bin
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear

_BACKGROUND_PEAK = 0.05
"""A smoothed term is a background if it holds less than this share of a point source's peak."""


class Restored(NamedTuple):
    """The beam of a result that doesn't simply have the input's."""

    beam: Beam
    unit: str = ""
    """The unit of its values, if that is known."""


Resolution = Restored | Literal["input", "unknown"]


class PointSource(NamedTuple):
    """What a point source looks like in one value of a program."""

    beam: Beam | Literal["input", "unstated", "unknown"] | None = None
    """The beam, or None for a value without sources, such as a primary beam. "unstated" agrees with any beam."""
    width: float = math.inf
    """The major axis in degrees."""
    peak: float = 1.0
    """The source's height as a share of its height in the input, or NaN if that isn't known. A number has its size."""
    role: Literal["image", "factor", "mask", "number"] = "image"
    """The part that the value plays.

    A factor has no unit, and may be a primary beam that has an image's header. A factor's beam counts only in a sum.
    """


def _joined(operands: Sequence[PointSource]) -> PointSource:
    """A point source in a result that these operands all shape. A mask counts only if no image does."""
    shown = [operand for operand in operands if operand.beam]
    shown = [operand for operand in shown if operand.role != "mask"] or shown
    if not shown:
        return PointSource(peak=math.nan)
    stated = [operand for operand in shown if operand.beam != "unstated"] or shown
    peak = sum(operand.peak for operand in shown)
    if len({operand.beam for operand in stated}) > 1:
        return PointSource("unknown", peak=peak)
    return max(stated, key=lambda operand: operand.role == "image")._replace(peak=peak)


def _is_background(term: PointSource, others: Sequence[PointSource]) -> bool:
    return term.beam == "unknown" and any(o.beam and term.peak < _BACKGROUND_PEAK * o.peak for o in others)


class _PointSourceRules(Rules[PointSource]):
    def __init__(self, axes: Axes) -> None:
        self._axes = axes

    def of_number(self, value: complex) -> PointSource:
        return PointSource(peak=abs(value), role="number")

    def of_operation(self, operation: str, operands: Sequence[PointSource]) -> PointSource:
        first, last = operands[0], operands[-1]
        match operation:
            case "add" | "subtract":
                return _joined([term for term in operands if not _is_background(term, operands)])
            case "multiply" if "number" in (first.role, last.role):
                return _joined(operands)._replace(peak=first.peak * last.peak)
            case "divide" if last.role == "number" and last.peak:
                return first._replace(peak=first.peak / last.peak)
            case "multiply" | "divide" if len(images := [o for o in operands if o.beam and o.role == "image"]) == 1:
                return images[0]
            case "where":
                return _joined([first._replace(role="mask"), *operands[1:]])
            case "min" | "max" | "negative":
                return _joined(operands)
        joined = _joined(operands)._replace(peak=math.nan)
        return joined._replace(role="mask") if operation in COMPARISONS else joined

    def _covered(self, axis: int, length: int, width: float) -> float:
        """The sum of a point source with a peak of 1 along a window of this length, at most."""
        spacing = self._axes[axis].spacing
        pixels = (spacing and Quantity(width, "deg").in_units_of(spacing)) or math.inf
        return min(length, max(1.0, math.sqrt(2 * math.pi) * SIGMA_A_FWHM * pixels))

    def _kept_peak(self, step: Step, width: float) -> float:
        """A bound on the share of a point source's peak that a step keeps."""
        if isinstance(step, Bin) and step.statistic in ("mean", "median"):
            return math.prod(
                self._covered(axis, step.factors[axis], width) / step.factors[axis] for axis in spatial(self._axes)
            )
        if effect := effect_of(step):
            return 1.0 if effect.stays_in_range else math.nan
        linear = step.linear if isinstance(step, Gaps) else step
        if not isinstance(linear, Linear):
            return math.nan
        stencil = linear.stencil
        sizes = [np.abs(part) for part in stencil.parts]
        covered = math.prod(self._covered(axis, length, width) for axis, length in zip(stencil.axes, stencil.shape))
        largest, total = (math.prod(float(measure(size)) for size in sizes) for measure in (np.max, np.sum))
        return min(covered * largest, total)

    def of_filter(self, step: Step, sources: Sequence[PointSource]) -> PointSource:
        own = _joined(sources)
        if not own.beam:
            return own
        effect = effect_of(step)
        if effect and effect.keeps_beam:
            return own._replace(peak=own.peak * self._kept_peak(step, own.width))
        reach = step.reach(len(self._axes))
        if effect or any(reach[axis] for axis in spatial(self._axes)):
            return PointSource("unknown", peak=own.peak * self._kept_peak(step, own.width), role=own.role)
        return own if is_one(gain_of(step) or 0) else own._replace(peak=math.nan)


def beam_of(
    values: Iterable[Value], nodes: Sequence[Node], given: Mapping[Value, PointSource], axes: Axes
) -> Beam | Literal["input", "unknown"]:
    """The beam that all these values have. `given` has the inputs and the results of `beam` steps."""
    found = _PointSourceRules(axes).follow(nodes, given, PointSource())
    beams = {found.get(value, PointSource()).beam for value in values} - {None}
    beam = beams.pop() if len(beams) == 1 else None
    return "input" if beam == "unstated" else beam or "unknown"


def ancestors_of(values: Iterable[Value], nodes: Sequence[Node], ends: Container[Value] = ()) -> set[Value]:
    """The given values and all that they are computed from. The search stops at the values in `ends`."""
    pending = list(values)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value.node != INPUT and value not in ends:
            pending += set(nodes[value.node].sources) - seen
            seen.update(nodes[value.node].sources)
    return seen


def inputs_of(values: Iterable[Value], nodes: Sequence[Node], ends: Container[Value] = ()) -> set[int]:
    """The positions of the inputs among the ancestors of these values."""
    return {value.position for value in ancestors_of(values, nodes, ends) if value.node == INPUT}


def follow_resolution(selected: Selected, resolution: Resolution) -> Selected:
    """The description of a result that has this resolution."""
    if isinstance(resolution, Restored):
        return with_beam(selected, *resolution)
    return without_beam(selected) if resolution == "unknown" else selected


def resolution_warnings(image: Image, resolution: Resolution) -> list[str]:
    """The warning for a result that has lost its beam."""
    if resolution != "unknown" or not loses_beam(image.description.fits, image.axes):
        return []
    return [
        "The steps change the resolution or mix beams, so the output states no beam, and no unit per beam. To keep "
        "those, smooth each radio image with the step beam."
    ]
