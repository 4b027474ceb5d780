"""Runs a formula on the CPU, in one pass over memory.

Plain arithmetic on a large array is compiled. Otherwise NumPy does a strip at a time, so that its temporaries stay in
the cache.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from haloconv_workers.core.formula import OPERATIONS, Formula
from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.region import Region, Shape, slab_shape
from haloconv_workers.cpu.helpers import share_out

TEMPORARY_VALUES = 1 << 20
"""About the most values that all the temporaries of one strip hold together."""
_SHORTEST_STRIP = 1 << 15
"""In values. Under this, the calls to NumPy cost more than the arithmetic."""
_LONGEST_STRIP = 1 << 17
"""In values. Over this, even a few temporaries leave the cache."""
_LEAST_COMPILED = 1 << 19
"""In values. A smaller array doesn't repay the compiling."""
_COMPILED_STRIP = 1 << 20
"""The values that a core takes at a time of a compiled formula."""
_SHORTEST_ROW = 16
"""Shorter rows can't fill a vector, unless they follow each other in every array."""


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


def _joined(layouts: Sequence[Layout]) -> list[Layout]:
    """Layouts of one shape, with the fewest axes that describe all of them, and at least three."""
    shape = layouts[0].shape
    lengths = [1, 1, 1]
    strides = [(0,) * len(layouts)] * 3
    for axis in (axis for axis, length in enumerate(shape) if length > 1):
        own = tuple(layout.strides[axis] for layout in layouts)
        follows = strides[-1] == tuple(stride * shape[axis] for stride in own)
        if follows:
            strides.pop()
        lengths.append(shape[axis] * (lengths.pop() if follows else 1))
        strides.append(own)
    count = max(3, len(lengths) - 3)
    return [Layout(tuple(lengths[-count:]), own, layout.dtype) for own, layout in zip(zip(*strides[-count:]), layouts)]


def bind_quickest(
    formula: Formula, sources: Sequence[Layout], targets: Sequence[Layout], dtype: DType
) -> Callable[..., None]:
    """As `bind_formula`, but in compiled code where that is possible and worth it."""
    with_numpy = bind_formula(formula, len(sources), targets[0].shape, dtype)
    if targets[0].size < _LEAST_COMPILED:
        return with_numpy

    def run(*arrays: Array) -> None:
        from haloconv_workers.cpu.formula_code import CompiledFormula, can_compile

        # Compiled code checks no index, so it goes by the arrays themselves and not by the layouts that were promised.
        layouts = _joined([Layout.of(np.broadcast_to(array, arrays[-1].shape)) for array in arrays])
        shape = layouts[0].shape
        has_long_rows = shape[-1] >= _SHORTEST_ROW and math.prod(shape[-3:]) >= _SHORTEST_STRIP
        if not has_long_rows or not can_compile(formula, layouts[: len(sources)], layouts[len(sources) :], dtype):
            with_numpy(*arrays)
            return
        compiled = CompiledFormula(formula, layouts)
        views = [np.lib.stride_tricks.as_strided(array, shape, own.strides) for array, own in zip(arrays, layouts)]
        outer = len(shape) - 3

        def compute(strips: Iterator[Region]) -> None:
            for strip in strips:
                window: tuple[Any, ...] = (*strip.start[:outer], *strip.slices()[outer:])
                compiled([view[window] for view in views])

        share_out(compute, list(Region.whole(shape).split((1,) * outer + slab_shape(shape[-3:], _COMPILED_STRIP))))

    return run
