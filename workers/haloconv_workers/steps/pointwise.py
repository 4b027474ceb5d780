"""The base of the steps that are one formula on their sources, fused into one pass over memory."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.formula import Formula, Recording, Term
from haloconv_workers.core.layout import Array, DType, Layout
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cpu.pointwise import TEMPORARY_VALUES, bind_formula
from haloconv_workers.steps.base import Call, Estimate, Slab, Step, common_constant


class Scalar(NamedTuple):
    """A real or complex value in a formula."""

    real: Term
    imaginary: Term | None = None


def _parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _part_layouts(layout: Layout) -> list[Layout]:
    return [layout.real_part] * 2 if layout.dtype.kind == "c" else [layout]


class PointwiseStep(Step):
    """It computes in float64 if a source or a result is that wide."""

    @abstractmethod
    def compute(self, sources: Sequence[Scalar]) -> Sequence[Scalar]:
        """Do the step's arithmetic on terms, which records it."""

    def _record(self, sources: Sequence[DType]) -> tuple[Formula, bool]:
        """The formula on the sources' real and imaginary parts, and whether the results are complex."""
        recording = Recording()
        positions = itertools.count()
        numbers = [
            Scalar(*(recording.emit("source", next(positions)) for _ in range(2 if dtype.kind == "c" else 1)))
            for dtype in sources
        ]
        results = self.compute(numbers)
        if all(result.imaginary is None for result in results):
            return recording.finish([result.real for result in results]), False
        return recording.finish([part or 0.0 for result in results for part in result]), True

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        may_be_complex = self.takes_complex and self._record(sources)[1]
        return np.result_type(real, np.complex64) if may_be_complex else real

    def bind(self, runtime: Runtime, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Call:
        region = targets[0].region
        formula, _ = self._record([source.layout.dtype for source in sources])
        dtype = np.result_type(*(arithmetic_dtype(slab.layout.dtype, None) for slab in (*sources, *targets)))
        read = [part for source in sources for part in _part_layouts(source.part(region).layout)]
        written = [part for target in targets for part in _part_layouts(target.layout)]
        launch = runtime.pointwise(formula, read, written, dtype)
        slabs = [*sources, *targets]
        if len(read) + len(written) == len(slabs) and all(slab.region == region for slab in sources):
            return launch
        windows = [region.slices(slab.region) for slab in slabs]
        return lambda *arrays: launch(
            *(part for array, window in zip(arrays, windows) for part in _parts(array[window]))
        )

    def estimate(self, device: Device, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Estimate:
        return Estimate((), 0.0, 8 * TEMPORARY_VALUES if device.kind == "cpu" else 0)

    def of_constants(self, values: Sequence[float]) -> float | None:
        wide = np.dtype(np.float64)
        formula, is_complex = self._record([wide] * len(values))
        if is_complex:
            return None
        results = np.empty((len(formula.results), 1))
        bind_formula(formula, len(values), (1,), wide)(*np.array(values, wide)[:, None], *results)
        return common_constant(results[:, 0].tolist())
