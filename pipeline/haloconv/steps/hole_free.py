"""Finds the programs whose result has no holes whatever their inputs hold, as a mask has none."""

from __future__ import annotations

import math
from collections.abc import Sequence

from haloconv.steps.arithmetic import COMPARISONS
from haloconv_workers.program import Program, Value
from haloconv_workers.steps.expression import Expression, Tree
from haloconv_workers.steps.linear import Linear

_MAKE_NO_HOLES = ("add", "subtract", "multiply", "negative", "square", "abs", "min", "max")


def _free_results(step: Expression, sources: Sequence[bool]) -> list[bool]:
    # A tree may use one branch many times over.
    known: dict[int, bool] = {}

    def is_free(tree: Tree) -> bool:
        if id(tree) not in known:
            known[id(tree)] = is_free_anew(tree)
        return known[id(tree)]

    def is_free_anew(tree: Tree) -> bool:
        operation, operands, value = tree
        match operation:
            case "source":
                return sources[int(value.real)]
            case "number":
                return math.isfinite(abs(value))
            case "where":
                return all(map(is_free, operands[1:]))
            case "divide":
                return operands[1].operation == "number" and operands[1].value != 0 and all(map(is_free, operands))
        return operation in COMPARISONS or (operation in _MAKE_NO_HOLES and all(map(is_free, operands)))

    return list(map(is_free, step.trees))


def is_free_of_holes(program: Program) -> bool:
    """Tell if every result is made of comparisons and numbers alone, by steps that can't give NaN."""
    free: set[Value] = set()
    for number, (step, sources) in enumerate(program.nodes):
        if isinstance(step, Expression):
            results = _free_results(step, [source in free for source in sources])
        else:
            results = [isinstance(step, Linear) and math.isfinite(step.boundary.cval) and free.issuperset(sources)]
        free |= {Value(number, position) for position, is_free in enumerate(results) if is_free}
    return free.issuperset(program.outputs)
