"""Describes a formula to the kernels that apply it as they store. See store.cuh."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv_workers.core.layout import Array
from haloconv_workers.core.problem import Finish, Problem
from haloconv_workers.cuda.frame import Frame, Struct, record, struct
from haloconv_workers.cuda.kernel import Kernel
from haloconv_workers.cuda.pointwise import formula_body
from haloconv_workers.cuda.runtime import CudaRuntime


class FinishedStore:
    def __init__(self, finish: Finish, problem: Problem, frame: Frame, is_flat: bool) -> None:
        """With `is_flat`, a thread's values lie along x, and otherwise along y."""
        self._finish = finish
        axes = [None if dim.axis is None else problem.stencil.axes[dim.axis] for dim in frame.dims]
        self._strides = [
            [0 if axis is None else layout.strides[axis] // layout.dtype.itemsize for axis in axes]
            for layout in (*finish.operands, *finish.results)
        ]
        self._hops = [strides[2 if is_flat else 1] for strides in self._strides]
        self._steady = sum(1 << operand for operand, hop in enumerate(self._hops[: len(finish.operands)]) if hop == 0)
        self._constants = np.array(finish.formula.constants or (0.0,), np.float32)
        count = len(self._strides)
        self._dtype = struct(
            ("arrays", "u8", (count,)),
            ("strides", "i8", (count, 3)),
            ("hops", "i4", (count,)),
            ("constants", "f4", self._constants.shape),
        )

    def kernel(self, plain: Kernel) -> Kernel:
        """The same kernel with this store. It puts no NaN back, since its source is finite."""
        macros: dict[str, int | str] = {
            "FINISH": 1,
            "BODY": formula_body(self._finish.formula),
            "OPERAND_COUNT": len(self._finish.operands),
            "RESULT_COUNT": len(self._finish.results),
            "CONSTANT_COUNT": len(self._constants),
            "STEADY": self._steady,
        }
        return plain._replace(unit=plain.unit._replace(macros=(*plain.unit.macros, *macros.items())))

    def argument(self, runtime: CudaRuntime, arrays: Sequence[Array]) -> Struct:
        """What the kernel takes in place of its target."""
        return record(self._dtype, list(map(runtime.address, arrays)), self._strides, self._hops, self._constants)
