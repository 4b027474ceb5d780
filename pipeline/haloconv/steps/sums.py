"""Follows the units that a job's inputs state, and refuses to add or compare values whose units differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from haloconv.axes.value_units import conversion_factor, is_temperature
from haloconv.inputs.model.image import Image
from haloconv.steps.arithmetic import COMPARISONS, Rules
from haloconv.steps.quantity import keeps_unit
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.program import Node, Value
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.expression import Expression

_SUMS = ("add", "subtract")
_OF_ONE_UNIT = (*_SUMS, "min", "max", "hypot", "where", "abs", "negative", "real", "imag", *COMPARISONS)
"""The operations whose operands share a unit."""


class _StatedUnit(NamedTuple):
    """The unit of one value of a program."""

    text: str = ""
    """The unit as a file states it, or an empty text if the unit is not known."""
    is_number: bool = False


def stated_unit(image: Image) -> str:
    """The unit of an image's values, or an empty text."""
    header = image.description.fits
    unit = header.by_keyword().get("BUNIT") if header else image.attributes.get("units")
    return unit.strip() if isinstance(unit, str) else ""


def _check_same_unit(first: str, second: str) -> None:
    if (factor := conversion_factor(second, first)) in (None, 1):
        return
    assert factor is not None
    remedy = f"Multiply the term in {second} by {factor:.9g}."
    if is_temperature(first) and is_temperature(second) and math.isnan(factor):
        remedy = "Convert one term first, as (x - 273.15) does from K to degC."
    elif math.isnan(factor):
        remedy = "Convert one term first. The step beam does that for a model in Jy/pixel."
    raise JobError(
        f"it adds or compares values in {first} and values in {second}.",
        f"{remedy} If the numbers already agree, write 1 * before one term.",
    )


class _UnitRules(Rules[_StatedUnit]):
    """The rules for units. A term that the job has scaled has no known unit, since the factor may convert it."""

    def of_number(self, value: complex) -> _StatedUnit:
        return _StatedUnit(is_number=True)

    def of_operation(self, operation: str, operands: Sequence[_StatedUnit]) -> _StatedUnit:
        if operation not in _OF_ONE_UNIT:
            return _StatedUnit()
        terms = operands[1:] if operation == "where" else operands
        known = [term.text for term in terms if term.text]
        for pair in itertools.pairwise(known):
            _check_same_unit(*pair)
        if not known or operation in COMPARISONS:
            return _StatedUnit()
        is_shifted = operation in _SUMS and any(term.is_number for term in terms)
        return _StatedUnit() if is_shifted and is_temperature(known[0]) else _StatedUnit(known[0])

    def of_filter(self, step: Step, sources: Sequence[_StatedUnit]) -> _StatedUnit:
        return sources[0] if any(source.text for source in sources) and keeps_unit(step) else _StatedUnit()

    def of_step(self, step: Step, sources: Sequence[_StatedUnit]) -> list[_StatedUnit]:
        with located(step.where if isinstance(step, Expression) else "steps"):
            return super().of_step(step, sources)


def follow_units(nodes: Sequence[Node], stated: Mapping[Value, str]) -> dict[Value, str]:
    """The units that are known, given those of the inputs and of the results of `beam`. Raises JobError."""
    units = _UnitRules().follow(nodes, {value: _StatedUnit(text) for value, text in stated.items()}, _StatedUnit())
    return {value: unit.text for value, unit in units.items() if unit.text}
