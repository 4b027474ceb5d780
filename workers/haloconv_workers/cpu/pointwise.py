"""Runs a formula with NumPy, a strip at a time, so that its temporaries stay in the cache and memory is passed once."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from haloconv_workers.core.formula import OPERATIONS, Formula
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape, slab_shape

TEMPORARY_VALUES = 1 << 20
"""About the most values that all the temporaries of one strip hold together."""
_SHORTEST_STRIP = 1 << 15
"""In values. Under this, the calls to NumPy cost more than the arithmetic."""
_LONGEST_STRIP = 1 << 17
"""In values. Over this, even a few temporaries leave the cache."""


def _strip_values(formula: Formula) -> int:
    """How many values a strip has. A formula with few temporaries can afford longer strips."""
    temporaries = sum(operation != "source" for operation, _ in formula.instructions)
    return min(max(TEMPORARY_VALUES // max(temporaries, 1), _SHORTEST_STRIP), _LONGEST_STRIP)


def _last_uses(formula: Formula) -> list[list[int]]:
    """For each instruction, the results that are not needed after it."""
    last: dict[int, int] = {}
    for position, instruction in enumerate(formula.instructions):
        if not instruction.is_leaf:
            last |= dict.fromkeys(instruction.arguments, position)
    spent: list[list[int]] = [[] for _ in formula.instructions]
    for argument, position in last.items():
        if argument not in formula.results:
            spent[position].append(argument)
    return spent


def _is_ufunc(operation: str) -> bool:
    """Tell if NumPy can write an operation's result into a given array."""
    return isinstance(OPERATIONS.get(operation), np.ufunc)


def _overwritten(formula: Formula, spent: list[list[int]]) -> dict[int, int]:
    """By instruction, the temporary that it writes its result over, since nothing needs that afterwards."""
    temporaries: set[int] = set()
    from_sources: set[int] = set()
    overwritten = {}
    for position, instruction in enumerate(formula.instructions):
        if instruction.operation == "source":
            from_sources.add(position)
        # What is computed from constants alone may be a scalar, which can't be written to.
        elif not instruction.is_leaf and from_sources.intersection(instruction.arguments):
            from_sources.add(position)
            temporaries.add(position)
        if _is_ufunc(instruction.operation) and (free := temporaries.intersection(spent[position])):
            overwritten[position] = min(free)
    return overwritten


def _compared_constants(formula: Formula) -> set[int]:
    """The numbers of the constants that `min` or `max` reads."""
    compared = (arguments for operation, arguments in formula.instructions if operation in ("min", "max"))
    operands = (formula.instructions[position] for arguments in compared for position in arguments)
    return {arguments[0] for operation, arguments in operands if operation == "constant"}


def bind_formula(formula: Formula, sources: int, shape: Shape, dtype: DType) -> Callable[..., None]:
    """Make a function of the sources and then the targets, which all have this shape. It computes in `dtype`."""
    with np.errstate(over="ignore"):
        constants = np.array(formula.constants, dtype)
    strip = slab_shape(shape, _strip_values(formula))
    cuts = [[slice(start, start + step) for start in range(0, length, step)] for length, step in zip(shape, strip)]
    spent = _last_uses(formula)
    overwritten = _overwritten(formula, spent) if shape else {}
    compared = _compared_constants(formula)
    last = len(formula.instructions) - 1
    ends_in_result = formula.results == (last,) and _is_ufunc(formula.instructions[last].operation)

    def run(*arrays: Array) -> None:
        # The last instruction then writes into the target itself, which saves a copy.
        writes_directly = ends_in_result and arrays[sources].dtype == dtype
        # NumPy's minimum and maximum take three times as long with a scalar as with an array.
        filled = {number: np.full(strip, constants[number]) for number in compared}
        with np.errstate(all="ignore"):
            for window in itertools.product(*cuts, [...]):
                first_target = arrays[sources][window]
                values: list[Any] = []
                for position, (operation, arguments) in enumerate(formula.instructions):
                    if operation == "source":
                        value = arrays[arguments[0]][window]
                    elif operation == "constant" and arguments[0] in filled:
                        value = filled[arguments[0]][tuple(map(slice, first_target.shape))]
                    elif operation == "constant":
                        value = constants[arguments[0]]
                    elif writes_directly and position == last:
                        value = OPERATIONS[operation](*[values[a] for a in arguments], out=first_target)
                    elif position in overwritten:
                        value = OPERATIONS[operation](
                            *[values[a] for a in arguments], out=values[overwritten[position]]
                        )
                    else:
                        value = OPERATIONS[operation](*[values[a] for a in arguments])
                    values.append(value.astype(dtype, copy=False))
                    for unused in spent[position]:
                        values[unused] = None
                if not writes_directly:
                    for target, result in zip(arrays[sources:], formula.results):
                        target[window] = values[result]

    return run
