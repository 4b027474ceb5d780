"""A pass runs a program on its inputs, block by block, and gives the result to a sink."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from haloconv.design.sinks import ArraySink
from haloconv.inputs.model.image import View
from haloconv.inputs.selection.extra import ExtraInput
from haloconv_workers import executor
from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import Reach
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.executor import BlockCost, Tally
from haloconv_workers.program import Program
from haloconv_workers.steps.base import Slab


@dataclass(frozen=True)
class Computation:
    """A program with its inputs, apart from where its result goes.

    A block counts from the corner of `window`, and the region that it needs counts from the corner of the source::

        source   |. . . . . . . . . . . .|
        window         |0 1 2 3 4 5|
        block              |2 3|
        needs            |4 5 6 7|
    """

    source: View
    program: Program
    window: Region
    """The part of the program's result that is wanted."""
    extras: tuple[ExtraInput, ...] = ()
    strict: bool = False
    """Whether a missing chunk of the source is an error."""

    @property
    def shape(self) -> Shape:
        """The shape that the blocks cover."""
        return self.window.shape

    @property
    def inputs(self) -> tuple[View, ...]:
        """The source, and then each extra input."""
        return self.source, *(extra.view for extra in self.extras)

    @property
    def input_dtypes(self) -> list[DType]:
        return [view.array.dtype for view in self.inputs]

    @functools.cached_property
    def reaches(self) -> tuple[Reach, ...]:
        """For each axis, the most that a block reads of the source."""
        axes = zip(self.program.reaches(self.source.shape), self.window.start)
        return tuple(reach._replace(offset=reach.offset + start * reach.scale) for reach, start in axes)

    def wanted(self, block: Region) -> Region:
        """The region of the program's result that a block stands for."""
        return block.moved(self.window.start)

    def needs(self, block: Region) -> Region:
        """The region of the source that a block is computed from."""
        return self.program.needs(self.wanted(block), self.source.shape)

    def compute(self, runtime: Runtime, inputs: Sequence[Array], held: Region, block: Region, out: Array) -> Tally:
        """Fill `out` with a block, from inputs on the device that hold the region `held`."""
        return executor.compute(self.program, runtime, self.source.shape, inputs, held, self.wanted(block), out)

    def estimate(self, device: Device, block: Region) -> BlockCost:
        """The methods, time and memory that a block would take."""
        needed = self.needs(block)
        slabs = [Slab.contiguous(needed, dtype) for dtype in self.input_dtypes]
        return executor.estimate(self.program, device, self.source.shape, slabs, self.wanted(block))


@dataclass(frozen=True)
class Pass(Computation):
    """A computation whose result is stored. Its inputs are the job's own, or the sinks of other passes."""

    sink: ArraySink = field(kw_only=True)

    @functools.cached_property
    def leaves_fill(self) -> bool:
        """Whether a source that is all fill value gives a result that needn't be stored."""
        fill = self.source.array.fill
        result = None if isinstance(fill, complex) else self.program.of_constant(fill)
        return result is not None and self.sink.leaves_out(result)
