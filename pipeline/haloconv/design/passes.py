"""A pass computes one output array from one input array, block by block."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv.array_io.zarr_array import ZarrArray
from haloconv.inputs.extra import ExtraInput
from haloconv.inputs.image import View
from haloconv.outputs.arrangement import Arrangement
from haloconv_workers import executor
from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.executor import BlockCost, Tally
from haloconv_workers.program import Program
from haloconv_workers.steps import halving
from haloconv_workers.steps.base import Slab


class Reach(NamedTuple):
    """Along one axis, outputs `[a, b)` read `[a * scale + offset - halo, b * scale + offset + halo)`."""

    scale: int
    offset: int
    halo: int
    wraps: bool = False
    """Whether the halo goes on round the faces."""


class Work(ABC):
    """The arithmetic of a pass. Blocks are in the output's coordinates, and what they need is in the input's."""

    @abstractmethod
    def reaches(self) -> tuple[Reach, ...]: ...

    @abstractmethod
    def needs(self, block: Region) -> Region: ...

    @abstractmethod
    def compute(self, runtime: Runtime, inputs: Sequence[Array], held: Region, block: Region, out: Array) -> Tally: ...

    @abstractmethod
    def estimate(self, device: Device, dtypes: Sequence[DType], block: Region) -> BlockCost: ...

    @abstractmethod
    def of_constant(self, value: float) -> float | None:
        """The result, before conversion, where the input is `value` all round."""


@dataclass(frozen=True)
class Filtering(Work):
    program: Program
    volume: Shape
    corner: Shape
    """Where in the volume the output begins."""

    def reaches(self) -> tuple[Reach, ...]:
        ndim = len(self.volume)
        return tuple(Reach(1, *axis) for axis in zip(self.corner, self.program.halo(ndim), self.program.wraps(ndim)))

    def needs(self, block: Region) -> Region:
        return self.program.needs(block.moved(self.corner), self.volume)

    def compute(self, runtime: Runtime, inputs: Sequence[Array], held: Region, block: Region, out: Array) -> Tally:
        return executor.compute(self.program, runtime, self.volume, inputs, held, block.moved(self.corner), out)

    def estimate(self, device: Device, dtypes: Sequence[DType], block: Region) -> BlockCost:
        sources = [Slab.contiguous(self.needs(block), dtype) for dtype in dtypes]
        return executor.estimate(self.program, device, self.volume, sources, block.moved(self.corner))

    def of_constant(self, value: float) -> float | None:
        return self.program.of_constant(value)


@dataclass(frozen=True)
class Halving(Work):
    """One level of a pyramid from the level before."""

    factors: Shape
    volume: Shape
    hole: float | None
    """The value that is left out of the mean."""
    has_declared_holes: bool = True
    """Whether the input or a filter's `nan` says that there are holes. Floats can also hold them unannounced."""

    def reaches(self) -> tuple[Reach, ...]:
        return tuple(Reach(factor, 0, 0) for factor in self.factors)

    def needs(self, block: Region) -> Region:
        return Region.of([(a * k, min(n, b * k)) for (a, b), k, n in zip(block.spans, self.factors, self.volume)])

    def compute(self, runtime: Runtime, inputs: Sequence[Array], held: Region, block: Region, out: Array) -> Tally:
        halving.halve(runtime, inputs[0][self.needs(block).slices(held)], self.factors, self.hole, out)
        return Tally()

    def estimate(self, device: Device, dtypes: Sequence[DType], block: Region) -> BlockCost:
        return BlockCost({}, halving.peak_bytes(self.needs(block).size, dtypes[0], self.hole is not None))

    def of_constant(self, value: float) -> float | None:
        return value


@dataclass(frozen=True)
class Pass:
    stage: int
    """A pass starts when those of earlier stages are complete."""
    source: View
    work: Work
    target: ZarrArray
    arrangement: Arrangement
    shape: Shape
    """What the blocks cover."""
    strict: bool = False
    """Whether a missing input chunk is an error."""
    extras: tuple[ExtraInput, ...] = ()

    @property
    def input_dtypes(self) -> list[DType]:
        return [self.source.array.dtype, *(extra.view.array.dtype for extra in self.extras)]

    @property
    def unit(self) -> Shape:
        """The smallest block that covers whole objects of the target."""
        return self.arrangement.covering(self.target.objects)

    @property
    def halves_holes(self) -> bool:
        """Whether it makes a level of a pyramid, and leaves holes out of the means."""
        return isinstance(self.work, Halving) and self.work.hole is not None

    @property
    def halves_declared_holes(self) -> bool:
        return isinstance(self.work, Halving) and self.halves_holes and self.work.has_declared_holes

    def output_bytes(self, block: Shape) -> int:
        return math.prod(self.arrangement.result_shape(block)) * self.target.dtype.itemsize

    @property
    def leaves_fill(self) -> bool:
        """Whether an input that is all fill value gives an output that is all fill value."""
        fill = self.target.fill
        dtype = self.target.dtype
        result = None if isinstance(self.source.array.fill, complex) else self.work.of_constant(self.source.array.fill)
        # Some readers give a format 2 array that has no fill value anything at all for a missing chunk.
        if result is None or self.target.metadata["fill_value"] is None or isinstance(fill, complex):
            return False
        if math.isnan(result):
            return math.isnan(fill)
        return math.isclose(result, fill, rel_tol=float(np.finfo(dtype).eps) / 2 if dtype.kind == "f" else 1e-12)
