"""Finds out from a program whether its result is still the input's quantity, so that metadata stays true.

Each value of the program gets a `_Measure`, by the rules of dimensional analysis. Where those can't tell, the result is
another quantity: metadata is then dropped, and never wrong.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from haloconv.steps.arithmetic import COMPARISONS, Rules
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.steps.base import Step, UnaryStep
from haloconv_workers.steps.broadcast import Broadcast
from haloconv_workers.steps.crop import Crop
from haloconv_workers.steps.deconvolution.counts import Counts
from haloconv_workers.steps.deconvolution.step import Deconvolution
from haloconv_workers.steps.expression import Expression, Tree
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.per_index import PerIndex
from haloconv_workers.steps.pointwise import PointwiseStep
from haloconv_workers.steps.richardson_lucy import RichardsonLucy
from haloconv_workers.steps.unpack import Unpack
from haloconv_workers.steps.varying import Varying
from haloconv_workers.steps.window import WindowStep

ResultQuantity = Literal["stored", "same", "same units", "other"]
"""What a result is: the input's very values; its quantity, as a blur is; in its units, as an anomaly is; or neither."""

_GAIN_TOLERANCE = 0.01
"""Weights that were typed with a few digits, or cut off at their tails, sum to 1 only roughly."""


class _Measure(NamedTuple):
    """How one value of a program relates to the input."""

    kind: Literal["number", "units", "scaled", "extra", "ratio", "other"]
    """The kind of relation.

    `number` is a plain number, `units` is in the input's units, and `scaled` is proportional to the input. `extra`
    comes from an extra input alone. `ratio` comes from an extra input that has no unit, such as a primary beam.
    """
    gain: float = math.nan
    """The value that results from an input of 1 everywhere, or NaN if that isn't known. A number's gain is itself."""


_OTHER = _Measure("other")
_EXTRA = _Measure("extra")


def is_one(gain: float) -> bool:
    """Tell if a filter with this gain keeps the level of its source."""
    return abs(gain - 1) <= _GAIN_TOLERANCE


def _times(measure: _Measure, factor: float) -> _Measure:
    """The measure of a value times a number.

    Any factor but 1 and -1 may be a change of units, until the product is added to a value whose units are known.
    """
    is_scaled = measure.kind == "units" and not is_one(abs(factor))
    return _Measure("scaled" if is_scaled else measure.kind, measure.gain * factor)


def _sum(terms: Sequence[_Measure]) -> _Measure:
    """The measure of a sum, whose terms share their units. A number may change units, as from kelvin to Celsius."""
    kinds = {term.kind for term in terms}
    gain = sum(term.gain for term in terms)
    if len(kinds) == 1:
        return _Measure(terms[0].kind, gain)
    return _Measure("units", gain) if "units" in kinds and "number" not in kinds else _OTHER


def _either(choices: Sequence[_Measure]) -> _Measure:
    """The measure of a choice between values. A number among them masks or clips the others."""
    values = [choice for choice in choices if choice.kind != "number"]
    if not values:
        return _Measure("number", 1.0 if {choice.gain for choice in choices} == {0, 1} else math.nan)
    gains = [value.gain for value in values]
    is_alike = all(abs(gain - gains[0]) <= _GAIN_TOLERANCE for gain in gains)
    return _sum(values)._replace(gain=gains[0] if is_alike else math.nan)


def _operation(operation: str, operands: Sequence[_Measure]) -> _Measure:
    first, last = operands[0], operands[-1]
    match operation:
        case _ if operation in COMPARISONS:
            # As a factor, a comparison masks a value or leaves it as it is.
            return _Measure("number", 1.0)
        case "add":
            return _sum(operands)
        case "subtract":
            return _sum([first, _times(last, -1)])
        case "negative":
            return _times(first, -1)
        case "multiply" if first.kind == "number":
            return _times(last, first.gain)
        case "multiply" if last.kind == "number":
            return _times(first, last.gain)
        case "divide" if last.kind == "number" and last.gain:
            return _times(first, 1 / last.gain)
        case "multiply" | "divide" if last.kind == "ratio" and first.kind != "number":
            return first._replace(gain=math.nan)
        case "multiply" if first.kind == "ratio":
            return last._replace(gain=math.nan)
        case "where":
            return _either(operands[1:])
        case "min" | "max":
            return _either(operands)
        case "abs" | "real" | "imag" | "hypot":
            return _sum(operands)._replace(gain=math.nan)
    return _Measure("number") if all(operand.kind == "number" for operand in operands) else _OTHER


def _restores_holes(tree: Tree) -> bool:
    """Tell if a tree is `where(isnan(a), a, b)`, or the same with `nan` in place of the second `a`."""
    if tree.operation != "where" or tree.operands[0].operation != "isnan":
        return False
    test, then, _ = tree.operands
    return math.isnan(then.value.real) or (then.operation == "source" and then == test.operands[0])


def given_numbers(step: Step) -> Iterator[float]:
    """The numbers in an expression, and a filter's value beyond the faces. A NaN that restores holes is left out."""
    if isinstance(step, Linear | WindowStep) and step.boundary.has_constant:
        yield step.boundary.cval
    pending = list(step.trees) if isinstance(step, Expression) else []
    seen = set()
    while pending:
        tree = pending.pop()
        if tree.operation == "number":
            yield tree.value.real
        elif id(tree) not in seen:
            seen.add(id(tree))
            pending += tree.operands[2:] if _restores_holes(tree) else tree.operands


def _common_gain(steps: Sequence[Step]) -> float | None:
    gains = list(map(gain_of, steps))
    if None in gains:
        return None
    return 1.0 if all(gain is not None and is_one(gain) for gain in gains) else math.nan


@functools.singledispatch
def gain_of(step: Step) -> float | None:
    """The factor by which a step multiplies the level of its first source. None if its result is not proportional.

    A kind of step needs its own entry only if `of_constant` doesn't show that.
    """
    if not isinstance(step, UnaryStep):
        return None
    low, high = step.of_constant(1.0), step.of_constant(100.0)
    return low if low is not None and high is not None and math.isclose(high, 100 * low) else None


gain_of.register(Linear, lambda step: step.stencil.total)
gain_of.register(Gaps, lambda step: gain_of(step.linear))
gain_of.register(PerIndex, lambda step: _common_gain(step.steps))
gain_of.register(Varying, lambda step: _common_gain(step.sets))
for _kind in (Unpack, Counts, Deconvolution, RichardsonLucy):
    gain_of.register(_kind, lambda step: 1.0)


class TakenStatistic(NamedTuple):
    """A statistic that was taken along some axes, as CF's `cell_methods` records it."""

    name: str
    axes: tuple[int, ...]


class Effect(NamedTuple):
    """What a step that is not a linear filter does to the metadata of its first source."""

    quantity: Literal["same", "same units", "other"]
    """The result is the source's quantity, as a mean is; or it is only in its units, as a deviation is; or neither."""
    keeps_beam: bool = False
    """True if a radio image's beam still describes the result."""
    stays_in_range: bool = False
    """True if each result lies between the least and the greatest of the source's values."""
    makes_holes: bool = False
    """True if the result may have holes although the source has none."""
    statistic: TakenStatistic | None = None
    """Set if each result is a statistic of a box of the source's voxels."""


@functools.singledispatch
def effect_of(step: Step) -> Effect | None:
    """A step's effect, if the step's own module has registered one. Otherwise `gain_of` and its reach decide."""
    return None


def keeps_unit(step: Step) -> bool:
    """Tell if a step's result has the unit of its first source."""
    effect = effect_of(step)
    return effect.quantity != "other" if effect else is_one(gain_of(step) or 0)


def statistics_of(values: Sequence[Value], nodes: Sequence[Node]) -> tuple[TakenStatistic, ...]:
    """The statistics, in order, that were taken on every path from the inputs to these values."""
    found: dict[int, tuple[TakenStatistic, ...]] = {INPUT: ()}

    def common(values: Sequence[Value]) -> tuple[TakenStatistic, ...]:
        taken = {found[value.node] for value in values}
        return taken.pop() if len(taken) == 1 else ()

    for number, (step, sources) in enumerate(nodes):
        effect = effect_of(step)
        found[number] = common(sources) + ((effect.statistic,) if effect and effect.statistic else ())
    return common(values)


for _copy in (Broadcast, Crop):
    effect_of.register(_copy, lambda step: Effect("same", keeps_beam=True, stays_in_range=True))


class Radio(NamedTuple):
    """What is known of a job whose result is a radio image with a beam."""

    is_restored: bool
    """True if the job's filters bring the image to a beam, and so rescale values per beam to stay true."""
    ratios: Collection[int]
    """The positions of the extra inputs that have no unit."""
    peers: Collection[int]
    """The positions of the inputs that have the input's unit."""


class _MeasureRules(Rules[_Measure]):
    def __init__(self, radio: Radio | None) -> None:
        self._radio = radio

    def of_number(self, value: complex) -> _Measure:
        return _Measure("number", math.nan if value.imag else value.real)

    def of_operation(self, operation: str, operands: Sequence[_Measure]) -> _Measure:
        # No unit of brightness differs from another by an offset.
        if self._radio and operation in ("add", "subtract") and {o.kind for o in operands} == {"units", "number"}:
            return _Measure("units")
        return _operation(operation, operands)

    def of_filter(self, step: Step, sources: Sequence[_Measure]) -> _Measure:
        if effect := effect_of(step):
            in_units = sources[0]._replace(gain=math.nan)
            return {"same": sources[0], "same units": in_units, "other": _OTHER}[effect.quantity]
        is_rescaled = self._radio and self._radio.is_restored and not isinstance(step, PointwiseStep)
        gain = 1.0 if is_rescaled else gain_of(step)
        return _OTHER if gain is None else _times(sources[0], gain)

    def simplified(self, tree: Tree) -> Tree:
        return tree.operands[2] if _restores_holes(tree) else tree


def quantity_of(program: Program, radio: Radio | None = None, of: int = 0) -> ResultQuantity:
    """The relation that all of a program's results have to the input at the position `of`."""
    given = {Value(INPUT, position): _Measure("units", 1.0) for position in (of, *(radio.peers if radio else ()))}
    given |= {Value(INPUT, position): _Measure("ratio") for position in (radio.ratios if radio else ())}
    measures = _MeasureRules(radio).follow(program.nodes, given, _EXTRA)
    outputs = [measures.get(output, _EXTRA) for output in program.outputs]
    if all(output.kind in ("units", "scaled") and is_one(output.gain) for output in outputs):
        return "same" if program.nodes else "stored"
    return "same units" if all(output.kind == "units" for output in outputs) else "other"


def only_averages(program: Program) -> bool:
    """Tell if each result is sure to lie between the least and the greatest of the input's values."""

    def averages(step: Step) -> bool:
        if effect := effect_of(step):
            return effect.stays_in_range
        if isinstance(step, Gaps):
            return averages(step.linear)
        if isinstance(step, Expression):
            picks = (tree.operands[2] if _restores_holes(tree) else tree for tree in step.trees)
            return all(tree.operation == "source" for tree in picks)
        if not isinstance(step, Linear):
            return isinstance(step, Unpack)
        is_positive = all((part >= 0).all() for part in step.stencil.parts)
        return is_positive and math.isclose(step.stencil.total, 1, rel_tol=1e-6) and not step.boundary.has_constant

    reads_extras = any(value.node == INPUT and value.position for _, sources in program.nodes for value in sources)
    return not reads_extras and all(averages(step) for step, _ in program.nodes)
