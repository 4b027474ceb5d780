"""A pass runs a program on its inputs, block by block, and gives the result to a sink."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from haloconv.design.sinks import ArraySink
from haloconv.inputs.model.image import View
from haloconv.inputs.selection.extra import ExtraInput
from haloconv_workers import executor
from haloconv_workers.constants import constant_in, has_constant_regions
from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap, Reach
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.executor import BlockCost, Tally
from haloconv_workers.program import INPUT, Program, Value, pruned, result_dtypes
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.unpack import storable
from haloconv_workers.steps.where import Where

_DETERMINANT_DIGITS = 9
"""A determinant is rounded to this many decimals, so that one of whole factors is whole."""


class Constant(NamedTuple):
    """The value that a whole region of a result is stored as."""

    stored: float
    is_filled_hole: bool = False
    """True if it stands for NaN in an integer output, which a run counts."""


class Mask(NamedTuple):
    """The `where` of a pass, if it comes from one extra input alone."""

    value: Value
    """The mask on the result's grid."""
    position: int
    """The position of the input that it is made from."""
    outside: float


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
    """True if a missing chunk of the source is an error."""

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

    @functools.cached_property
    def grid(self) -> GridMap:
        """How the grid of the program's result lies on the source's."""
        return self.program.output_grid(self.source.shape)

    @functools.cached_property
    def source_share(self) -> float:
        """The volume of a voxel of the result, in voxels of the source."""
        return round(abs(float(np.linalg.det(np.array(self.grid.matrix, float)))), _DETERMINANT_DIGITS)

    @property
    def work_per_voxel(self) -> float:
        """The voxels that are handled for each voxel of the result. They exceed 1 if the source is finer."""
        return max(1.0, self.source_share)

    @property
    def handled_voxels(self) -> float:
        """The number of voxels in the result, or in the source where that is finer."""
        return math.prod(self.shape) * self.work_per_voxel

    def wanted(self, block: Region) -> Region:
        """The region of the program's result that a block stands for."""
        return block.moved(self.window.start)

    def needs(self, block: Region) -> Region:
        """The region of the source that a block is computed from."""
        return self.program.needs(self.wanted(block), self.source.shape)

    def input_regions(self, block: Region) -> tuple[Region, ...]:
        """The region of each input that a block is computed from. It has the source's axes."""
        regions = self.program.input_regions(self.wanted(block), self.source.shape)
        return regions + regions[:1] * (len(self.inputs) - len(regions))

    def compute(
        self, runtime: Runtime, inputs: Sequence[Array], held: Region | Sequence[Region], block: Region, out: Array
    ) -> Tally:
        """Fill `out` with a block, from inputs on the device. `held` is the region that they hold, or one for each."""
        return executor.compute(self.program, runtime, self.source.shape, inputs, held, self.wanted(block), out)

    def estimate(self, device: Device, block: Region) -> BlockCost:
        """The methods, time and memory that a block would take."""
        slabs = list(map(Slab.contiguous, self.input_regions(block), self.input_dtypes))
        return executor.estimate(self.program, device, self.source.shape, slabs, self.wanted(block))


@dataclass(frozen=True)
class Pass(Computation):
    """A computation whose result is stored. Its inputs are the job's own, or the sinks of other passes."""

    sink: ArraySink = field(kw_only=True)

    @classmethod
    def of(cls, computation: Computation, sink: ArraySink) -> Pass:
        """The pass that gives a computation's result to a sink."""
        return cls(**{own.name: getattr(computation, own.name) for own in fields(Computation)}, sink=sink)

    @property
    def stored_bytes(self) -> int:
        """The bytes of the whole result, before compression."""
        return self.sink.block_bytes(self.shape)

    @functools.cached_property
    def leaves_fill(self) -> bool:
        """True if a source that is all fill value gives a result that needn't be stored."""
        fill = self.source.array.fill
        result = None if isinstance(fill, complex) else self.program.of_constant(fill)
        return result is not None and self.sink.leaves_out(result)

    @functools.cached_property
    def has_constant_regions(self) -> bool:
        """True if some regions of the result may be known without reading the source."""
        return any(has_constant_regions(step) for step, _ in self.program.nodes)

    @functools.cached_property
    def _has_empty_regions(self) -> bool:
        """True if some regions of the result may be known without reading any input, not even a mask."""
        return any(has_constant_regions(step) and not isinstance(step, Where) for step, _ in self.program.nodes)

    def _stored_as(self, value: float | None) -> Constant | None:
        """What a result is stored as. None if that takes rounding or clipping, or is refused."""
        program = self.program
        if value is None:
            return None
        if program.output.kind not in "fc" and math.isnan(value):
            return None if program.hole_refusal else Constant(program.nodata or 0, is_filled_hole=True)
        stored = storable(value, program.output)
        return None if stored is None or stored == program.nodata else Constant(stored)

    def constant_in(self, block: Region) -> Constant | None:
        """The value of a whole block whatever the inputs hold, as where no plane of a skewed stack reaches."""
        if not self._has_empty_regions:
            return None
        program = self.program
        return self._stored_as(constant_in(program, self.source.shape, program.outputs, self.wanted(block), {}))

    @functools.cached_property
    def mask(self) -> Mask | None:
        """The mask that applies to all of the result, if reading one extra input shows which blocks lie outside."""
        nodes = self.program.nodes
        last = [nodes[value.node] for value in self.program.outputs if value.node != INPUT]
        masks = {(sources[1], step) for step, sources in last if isinstance(step, Where)}
        if len(masks) != 1 or sum(isinstance(step, Where) for step, _ in last) < len(self.program.outputs):
            return None
        ((value, step),) = masks
        positions = [read.position for read in pruned(nodes, [value]).read]
        return Mask(value, positions[0], step.outside) if len(positions) == 1 and positions[0] else None

    def mask_region(self, block: Region) -> Region:
        """The region of the mask's input that decides which voxels of a block are inside."""
        assert self.mask is not None
        return self.program.input_regions({self.mask.value: self.wanted(block)}, self.source.shape)[self.mask.position]

    def mask_value(self, block: Region, stored: float) -> float | None:
        """The mask's value throughout a block, if that is known because its input holds only `stored` there."""
        mask = self.mask
        assert mask is not None
        return constant_in(self.program, self.source.shape, [mask.value], self.wanted(block), {mask.position: stored})

    @property
    def outside(self) -> Constant | None:
        """The value of a region that lies wholly outside the mask."""
        return self._stored_as(self.mask.outside) if self.mask else None

    @functools.cached_property
    def within_mask(self) -> Pass:
        """The pass for a block that lies wholly inside the mask. It stores the same values, and applies no mask."""
        program = self.program
        unmasked = [program.nodes[value.node].sources[0] for value in program.outputs]
        dtypes = result_dtypes(program.nodes, self.input_dtypes, program.arithmetic)
        # The mask makes floats of integers, and they are then converted by other rules.
        if any(dtypes[before] != dtypes[after] for before, after in zip(unmasked, program.outputs)):
            return self
        kept = pruned(program.nodes, unmasked)
        outputs = tuple(kept.values[value] for value in unmasked)
        return replace(self, program=replace(program, nodes=kept.nodes, outputs=outputs))
