"""Compiles a formula of plain arithmetic to one loop in vector instructions. Its results are NumPy's, bit for bit."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from haloconv_workers.core.formula import Formula, Instruction
from haloconv_workers.core.layout import Array, DType, Layout, Numbers
from haloconv_workers.cpu.machine_code import INDEX, POINTER, Function, MachineCode, Pointer, lanes_of, scalar_type

_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
_COMPILED = {*_ARITHMETIC, *_INTRINSICS, *_COMPARISONS, "not_equal", "isnan", "min", "max", "where"}
"""The operations whose results IEEE 754 fixes. The others are left to NumPy."""
_MOST_INSTRUCTIONS = 256
"""A longer formula would be slow to compile."""
_TABLE_COLUMNS = 4
"""An array's entry in a table is its address, and then the strides of its planes, rows and columns in bytes."""
_BYTE = ir.IntType(8)
_NAME = "formula"
_STRIDED = -1
"""Stands for every stride along a row that is neither zero nor one value's size. Such rows are not read in vectors."""
_ROWS_AHEAD = 2
"""Rows are fetched this many rows before their turn, since a CPU doesn't foresee the jump from one to the next."""


def can_compile(formula: Formula, sources: Sequence[Layout], targets: Sequence[Layout], dtype: DType) -> bool:
    """Tell if `CompiledFormula` takes this formula on such arrays, with arithmetic in `dtype`."""
    dtypes = [dtype, *(source.dtype for source in sources)]
    return (
        len(formula.instructions) <= _MOST_INSTRUCTIONS
        and all(step.is_leaf or step.operation in _COMPILED for step in formula.instructions)
        and all(own.isnative and (own.kind in "iu" or own in (np.float32, np.float64)) for own in dtypes)
        and dtype.kind == "f"
        and all(target.dtype == dtype for target in targets)
    )


class _Emitter:
    """Writes the function that `CompiledFormula` describes."""

    def __init__(self, formula: Formula, dtypes: Sequence[DType], strides: Sequence[int]) -> None:
        """`dtypes` and `strides` are those of each array along its rows. The last dtype is the arithmetic's."""
        self._scalar = scalar_type(dtypes[-1])
        self.module = ir.Module()
        self._code = code = Function(self.module, _NAME, [INDEX, self._scalar, None, None, None, None])
        self._builder = code.builder
        self._formula = formula
        self._dtypes = dtypes
        self._strides = strides
        table, constants, first_plane, end_plane, rows, columns = code.arguments
        self._constants = [(constants + i).load() for i in range(len(formula.constants))]
        entries = [table + _TABLE_COLUMNS * array for array in range(len(dtypes))]
        firsts = [Pointer(code.builder, entry.load(POINTER), _BYTE) for entry in entries]
        by_plane, by_row, by_column = ([entry[i] for entry in entries] for i in range(1, _TABLE_COLUMNS))
        lanes = lanes_of(dtypes[-1])
        has_vectors = _STRIDED not in strides and all(strides[-len(formula.results) :])
        in_vectors = columns // lanes * lanes if has_vectors else 0
        with code.loop(first_plane, end_plane) as plane, code.loop(0, rows) as row:
            starts = [first + plane * a + row * b for first, a, b in zip(firsts, by_plane, by_row)]
            if has_vectors:
                with code.loop(0, in_vectors, lanes) as column:
                    addresses = [start + column * stride for start, stride in zip(starts, strides)]
                    for address, stride, pitch in zip(addresses, strides, by_row):
                        if stride:
                            code.prefetch(address + pitch * _ROWS_AHEAD)
                    self._apply(addresses, lanes)
            with code.loop(in_vectors, columns) as column:
                self._apply([start + column * stride for start, stride in zip(starts, by_column)], 1)
        code.builder.ret_void()

    def _load(self, array: int, address: Pointer, lanes: int) -> Any:
        """A source's values in the arithmetic's dtype."""
        builder = self._builder
        dtype = self._dtypes[array]
        stored = scalar_type(dtype)
        if self._strides[array]:
            values = address.load(ir.VectorType(stored, lanes))
        else:
            values = self._code.spread(address.load(stored), lanes)
        # Between equal types, these conversions do nothing.
        resized = builder.fpext if dtype.itemsize < self._dtypes[-1].itemsize else builder.fptrunc
        convert = {"f": resized, "i": builder.sitofp, "u": builder.uitofp}[dtype.kind]
        return convert(values, ir.VectorType(self._scalar, lanes))

    def _operate(self, operation: str, operands: Sequence[Any]) -> Any:
        builder = self._builder
        a, b = operands[0], operands[-1]
        vector = a.type
        if operation in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[operation])(*operands)
        if operation in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[operation]}.v{vector.count}{self._scalar.intrinsic_name}"
            return self._code.intrinsic(name, vector, a)
        if operation == "where":
            return builder.select(builder.fcmp_unordered("!=", a, vector(None)), *operands[1:])
        if operation in ("min", "max"):
            # NaN wins on either side, as it does in NumPy.
            chosen = builder.select(builder.fcmp_ordered("<" if operation == "min" else ">", a, b), a, b)
            return builder.select(builder.fcmp_unordered("uno", a, a), a, chosen)
        if operation in _COMPARISONS:
            return builder.uitofp(builder.fcmp_ordered(_COMPARISONS[operation], a, b), vector)
        # isnan is not_equal with the same value on both sides.
        return builder.uitofp(builder.fcmp_unordered("!=", a, b), vector)

    def _apply(self, addresses: Sequence[Pointer], lanes: int) -> None:
        """Compute this many neighbouring positions. Every source is read before any target is written."""
        values: list[Any] = []
        for operation, arguments in self._formula.instructions:
            if operation == "source":
                values.append(self._load(arguments[0], addresses[arguments[0]], lanes))
            elif operation == "constant":
                values.append(self._code.spread(self._constants[arguments[0]], lanes))
            else:
                values.append(self._operate(operation, [values[argument] for argument in arguments]))
        results = self._formula.results
        for result, address in zip(results, addresses[-len(results) :]):
            address.store(values[result])


@functools.lru_cache(maxsize=256)
def _machine_code(
    instructions: tuple[Instruction, ...],
    constants: int,
    results: tuple[int, ...],
    dtypes: tuple[DType, ...],
    strides: tuple[int, ...],
) -> MachineCode:
    """Formulas that differ only in the values of their constants share their code."""
    return MachineCode(_Emitter(Formula(instructions, (0.0,) * constants, results), dtypes, strides).module)


class CompiledFormula:
    """A formula for 3-D arrays: its sources and then its targets, whose rows lie as those of `layouts` do.

    The code at `address` takes a `table_of` the arrays, `constants`, the first plane, the end of the planes, and the
    numbers of rows and columns.
    """

    def __init__(self, formula: Formula, layouts: Sequence[Layout]) -> None:
        dtypes = tuple(layout.dtype for layout in layouts)
        strides = tuple(own.strides[-1] if own.strides[-1] in (0, own.dtype.itemsize) else _STRIDED for own in layouts)
        self._code = _machine_code(formula.instructions, len(formula.constants), formula.results, dtypes, strides)
        self.address = self._code.addresses[_NAME]
        with np.errstate(over="ignore"):
            self.constants = np.array(formula.constants, dtypes[-1])

    def __call__(self, arrays: Sequence[Array]) -> None:
        self._code.call(_NAME, table_of(arrays), self.constants, 0, *arrays[-1].shape)


def table_of(arrays: Sequence[Array]) -> Numbers:
    """Where some 3-D arrays lie in memory."""
    return np.array([(array.ctypes.data, *array.strides) for array in arrays], np.int64)
