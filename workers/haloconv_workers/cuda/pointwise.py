"""Runs a formula as one kernel. See pointwise.cu."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from haloconv_workers.core.errors import JobError
from haloconv_workers.core.formula import Formula
from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.region import Region, Shape, ceil_div, slab_shape
from haloconv_workers.cuda.frame import DIVISOR, divisor, record, struct
from haloconv_workers.cuda.kernel import Kernel, Unit, c_type

_THREADS = 256
_MOST_VALUES = 1 << 30
"""In one launch, so that positions fit a `Divisor`."""
_LOADS_A_THREAD = 16
_INSTRUCTIONS_A_THREAD = 200
_PARAMETER_BYTES = 4096

Launcher = Callable[..., Callable[..., None]]
"""A runtime's `launcher`."""


def formula_body(formula: Formula) -> str:
    """The macro BODY of formula.cuh."""
    statements = []
    for position, (operation, arguments) in enumerate(formula.instructions):
        if operation in ("source", "constant"):
            value = f"{'in' if operation == 'source' else 'constants'}[{arguments[0]}]"
        else:
            value = f"op_{operation}({', '.join(f't{argument}' for argument in arguments)})"
        statements.append(f"const Real t{position} = {value};")
    statements += [f"out[{number}] = t{result};" for number, result in enumerate(formula.results)]
    return " ".join(statements)


def _merged_axes(shape: Shape, layouts: Sequence[Layout]) -> list[tuple[int, list[int]]]:
    """Each axis's length and its stride in every array, fastest first. Axes that continue each other are joined."""
    axes: list[tuple[int, list[int]]] = []
    for axis in reversed([axis for axis, length in enumerate(shape) if length > 1] or [0]):
        strides = [layout.strides[axis] // layout.dtype.itemsize for layout in layouts]
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1]]:
            axes[-1] = axes[-1][0] * shape[axis], axes[-1][1]
        else:
            axes.append((shape[axis], strides))
    return axes


def _array_list(layouts: Sequence[Layout]) -> str:
    return " ".join(f"ARRAY({number}, {c_type(layout.dtype)})" for number, layout in enumerate(layouts))


def _launch(
    launcher: Launcher,
    formula: Formula,
    sources: Sequence[Layout],
    targets: Sequence[Layout],
    shape: Shape,
    dtype: DType,
) -> Callable[..., None]:
    axes = _merged_axes(shape, [*sources, *targets])
    arrays = len(sources) + len(targets)
    each = max(1, min(8, _LOADS_A_THREAD // len(sources), _INSTRUCTIONS_A_THREAD // len(formula.instructions)))
    constants = formula.constants or (0.0,)
    unit = Unit.of(
        "pointwise.cu", dtype, dtype,
        SOURCES=_array_list(sources), TARGETS=_array_list(targets), BODY=formula_body(formula),
        RANK=len(axes), EACH=each,
        SOURCE_COUNT=len(sources), TARGET_COUNT=len(targets), CONSTANT_COUNT=len(constants),
    )  # fmt: skip
    count = math.prod(shape)
    geometry = record(
        struct(("strides", "i8", (arrays, len(axes))), ("sizes", DIVISOR, (len(axes),)), ("count", "u4")),
        np.transpose([strides for _, strides in axes]),
        [divisor(length) for length, _ in axes],
        count,
    )
    with np.errstate(over="ignore"):
        values = record(struct(("values", dtype, (len(constants),))), np.array(constants, dtype))
    if 8 * arrays + geometry.nbytes + values.nbytes > _PARAMETER_BYTES:
        raise JobError("An expression has too many operands and axes for one kernel.", "Split it into two steps.")
    return launcher(Kernel(unit, "pointwise", _THREADS), ceil_div(count, _THREADS * each), geometry, values)


def bind_formula(
    launcher: Launcher, formula: Formula, sources: Sequence[Layout], targets: Sequence[Layout], dtype: DType
) -> Callable[..., None]:
    shape = targets[0].shape
    parts = list(Region.whole(shape).split(slab_shape(shape, _MOST_VALUES)))
    launches = [_launch(launcher, formula, sources, targets, part.shape, dtype) for part in parts]
    if len(parts) == 1:
        return launches[0]

    def run(*arrays: Array) -> None:
        for part, launch in zip(parts, launches):
            launch(*(array[part.slices()] for array in arrays))

    return run
