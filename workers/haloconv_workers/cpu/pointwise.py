"""Runs a formula with NumPy, a strip at a time, so that its temporaries stay in the cache and memory is passed once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from haloconv_workers.core.formula import OPERATIONS, Formula
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, slab_shape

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


def bind_formula(formula: Formula, sources: int, shape: Shape, dtype: DType) -> Callable[..., None]:
    """The result takes the sources and then the targets, all of this shape. `dtype` is the arithmetic's."""
    with np.errstate(over="ignore"):
        constants = np.array(formula.constants, dtype)
    strip = slab_shape(shape, STRIP_VALUES)
    spent = _last_uses(formula)

    def run(*arrays: Array) -> None:
        with np.errstate(all="ignore"):
            for part in Region.whole(shape).split(strip):
                window = part.slices()
                values: list[Any] = []
                for (operation, arguments), unused in zip(formula.instructions, spent):
                    if operation == "source":
                        value = arrays[arguments[0]][window]
                    elif operation == "constant":
                        value = constants[arguments[0]]
                    else:
                        value = OPERATIONS[operation](*[values[argument] for argument in arguments])
                    values.append(value.astype(dtype, copy=False))
                    for position in unused:
                        values[position] = None
                for target, result in zip(arrays[sources:], formula.results):
                    target[window] = values[result]

    return run
