"""Vector instructions for numba's intrinsics. LLVM cuts a long vector into as many registers as it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_INDEX = ir.IntType(32)


class Vectors:
    """Emits code for vectors of this many floats."""

    def __init__(self, context: Any, builder: Any, dtype: Any, lanes: int) -> None:
        self._builder = builder
        self._alignment = dtype.bitwidth // 8
        self._type = ir.VectorType(context.get_value_type(dtype), lanes)
        self._multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(self._type, [self._type] * 3), f"llvm.fmuladd.v{lanes}f{dtype.bitwidth}"
        )

    def _pointer(self, array: Any, index: Any) -> Any:
        return self._builder.bitcast(self._builder.gep(array.data, [index]), self._type.as_pointer())

    def load(self, array: Any, index: Any) -> Any:
        return self._builder.load(self._pointer(array, index), align=self._alignment)

    def store(self, vector: Any, array: Any, index: Any) -> None:
        self._builder.store(vector, self._pointer(array, index), align=self._alignment)

    def shuffled(self, vector: Any, lanes: Sequence[int]) -> Any:
        return self._builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, len(lanes)), list(lanes)))

    def zipped(self, a: Any, b: Any) -> list[Any]:
        """Their values in turn, as two vectors."""
        count = self._type.count
        lanes = [lane for i in range(count) for lane in (i, count + i)]
        masks = (ir.Constant(ir.VectorType(_INDEX, count), half) for half in (lanes[:count], lanes[count:]))
        return [self._builder.shuffle_vector(a, b, mask) for mask in masks]

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self._builder.call(self._multiply_add, [a, b, c])

    def spread(self, value: Any) -> Any:
        first = self._builder.insert_element(ir.Constant(self._type, None), value, _INDEX(0))
        return self.shuffled(first, [0] * self._type.count)

    def total(self) -> Any:
        """A variable that starts at zero."""
        return cgutils.alloca_once_value(self._builder, ir.Constant(self._type, None))

    def accumulate(self, total: Any, a: Any, b: Any) -> None:
        self._builder.store(self.multiply_add(a, b, self._builder.load(total)), total)
