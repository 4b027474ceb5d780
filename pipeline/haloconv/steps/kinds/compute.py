"""`compute`: arithmetic on results and inputs, value by value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from haloconv.settings.fields import shown
from haloconv.steps.context import Context
from haloconv.steps.graph import Built
from haloconv.steps.kind import StepKind
from haloconv.steps.reference import Exact, Sampler, exact_results, through, with_fft_rounding
from haloconv.steps.syntax import parse_expression
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.formula import OPERATIONS
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.expression import Expression, Tree


def _text(value: Any) -> str:
    if not isinstance(value, str):
        cause = f'expected an expression as text, as in "x / flat", got {shown(value)}.'
        raise JobError(cause, "Put quotes round it.")
    parse_expression(value)
    return value


def _build(context: Context, text: str) -> Built:
    parsed = parse_expression(text)
    with context.at(""):
        named = {str(reference): context.scope.value(reference) for reference in parsed.references}
    sources = context.aligned(named)
    step = Expression((parsed.tree,), where=context.where(""))
    return Built(context.graph.add(step, *sources), {"expression": parsed.text})


_FUNCTIONS: dict[str, Callable[..., Any]] = {**OPERATIONS, "square": np.square, "real": np.real, "imag": np.imag}
_JUMPS = ("less", "less_equal", "equal", "not_equal", "floor_divide", "remainder")
_DOUBTFUL_CONDITION = 1e-4
"""A condition may be zero but for rounding if it is under this share of its size."""


def _exact(tree: Tree, sources: Sequence[Exact]) -> Exact:
    """The float64 value of a tree, by NumPy's own complex arithmetic."""
    if tree.operation == "source":
        return sources[int(tree.value.real)]
    if tree.operation == "number":
        return Exact(np.array(tree.value), np.array(0.0))
    operands = [_exact(operand, sources) for operand in tree.operands]
    if tree.operation == "where":
        condition, chosen, other = operands
        is_true = condition.values != 0
        unsure = (np.abs(condition.values) < _DOUBTFUL_CONDITION * condition.size) | np.isinf(condition.size)
        size = np.where(unsure, np.inf, np.where(is_true, chosen.size, other.size))
        return Exact(np.where(is_true, chosen.values, other.values), size)
    function = _FUNCTIONS[tree.operation]
    return through(lambda *values: function(*values) * 1.0, operands, may_jump=tree.operation in _JUMPS)


@exact_results.register
def _expression(step: Expression, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    operands = [with_fft_rounding(source, region) for source in sources]
    results = (_exact(tree, operands) for tree in step.trees)
    return [Exact(*(np.broadcast_to(array, region.shape).copy() for array in result)) for result in results]


COMPUTE = StepKind(
    Annotated[str, BeforeValidator(_text)], _build, "An expression of x, input, earlier steps' names and extra inputs."
)
