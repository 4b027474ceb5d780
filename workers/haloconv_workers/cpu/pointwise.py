"""Runs a formula with NumPy, a strip at a time, so that its temporaries stay in the cache and memory is passed once."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from haloconv_workers.core.formula import OPERATIONS, Formula
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape, slab_shape

STRIP_VALUES = 1 << 15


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


def _ends_in_its_result(formula: Formula) -> bool:
    """Whether the last instruction gives the only result, and NumPy can write that into a given array."""
    is_last = formula.results == (len(formula.instructions) - 1,)
    return is_last and isinstance(OPERATIONS.get(formula.instructions[-1].operation), np.ufunc)


def bind_formula(formula: Formula, sources: int, shape: Shape, dtype: DType) -> Callable[..., None]:
    """The result takes the sources and then the targets, all of this shape. `dtype` is the arithmetic's."""
    with np.errstate(over="ignore"):
        constants = np.array(formula.constants, dtype)
    strip = slab_shape(shape, STRIP_VALUES)
    cuts = [[slice(start, start + step) for start in range(0, length, step)] for length, step in zip(shape, strip)]
    spent = _last_uses(formula)
    ends_in_result = _ends_in_its_result(formula)

    def run(*arrays: Array) -> None:
        # The last instruction then writes into the target itself, which saves a copy.
        writes_directly = ends_in_result and arrays[sources].dtype == dtype
        instructions = formula.instructions[:-1] if writes_directly else formula.instructions
        with np.errstate(all="ignore"):
            for window in itertools.product(*cuts, [...]):
                values: list[Any] = []
                for (operation, arguments), unused in zip(instructions, spent):
                    if operation == "source":
                        value = arrays[arguments[0]][window]
                    elif operation == "constant":
                        value = constants[arguments[0]]
                    else:
                        value = OPERATIONS[operation](*[values[argument] for argument in arguments])
                    values.append(value.astype(dtype, copy=False))
                    for position in unused:
                        values[position] = None
                if writes_directly:
                    operation, arguments = formula.instructions[-1]
                    OPERATIONS[operation](*[values[argument] for argument in arguments], out=arrays[sources][window])
                    continue
                for target, result in zip(arrays[sources:], formula.results):
                    target[window] = values[result]

    return run
