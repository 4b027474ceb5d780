"""A statistic along whole axes, as NumPy's `nanmax`, `nanmean` and the like give it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep
from haloconv_workers.steps.reduction.phases import BOX_VALUES, SOURCE, Phase, PhaseList
from haloconv_workers.steps.reduction.statistics import STATISTICS, Recipe


@dataclass(frozen=True)
class Reduce(UnaryStep):
    """One statistic of the valid voxels along some axes, which stay with length 1.

    The step runs all its phases on a block that holds those axes whole. A job runs each phase as a pass instead, with
    the same result. See reductions.py.
    """

    statistic: str
    """A key of `STATISTICS`."""
    axes: tuple[int, ...]
    count: int
    """The number of voxels that each result is made from."""
    percent: float | None = None
    keeps_unit: bool = True
    """False if the source's unit is untrue of the result, as Jy/pixel is of a mean. This changes no value."""

    takes_complex = False

    @property
    def recipe(self) -> Recipe:
        return STATISTICS[self.statistic]

    @property
    def sorts_whole_axes(self) -> bool:
        """True if even the phases need blocks that hold the reduced axes whole."""
        return self.recipe.sorts and self.count <= BOX_VALUES

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return self.recipe.dtype(sources[0], self.count, real)

    def grid_map(self, volume: Shape) -> GridMap:
        return GridMap.of_boxes(volume, tuple(n if axis in self.axes else 1 for axis, n in enumerate(volume)))

    def needs(self, wanted: Region, volume: Shape) -> Region:
        return Region.of([(0, volume[axis]) if axis in self.axes else span for axis, span in enumerate(wanted.spans)])

    def phases(self, volume: Shape, source: DType, result: DType) -> list[Phase]:
        """The phases for a source of this shape and dtype. The last one has the result's shape."""
        phases = PhaseList(volume, self.axes, source.newbyteorder("="), result)
        self.recipe.add_phases(phases, self.percent)
        return phases.phases

    def _laid_out(self, volume: Shape, source: Slab, target: Slab) -> tuple[list[Phase], dict[int, Slab]]:
        """The phases, and the array of each by its number."""
        phases = self.phases(volume, source.layout.dtype, target.layout.dtype)
        slabs = {SOURCE: source}
        for number, (step, sources, grid, _) in enumerate(phases):
            dtype = step.result_dtype([slabs[own].layout.dtype for own in sources], target.layout.dtype)
            region = self.needs(target.region, grid.shape)
            slabs[number] = Slab.contiguous(region, dtype)
            if step.is_view:
                strides = (0 if axis in self.axes else n for axis, n in enumerate(slabs[sources[0]].layout.strides))
                slabs[number] = Slab(region, Layout(region.shape, tuple(strides), dtype))
        return phases, slabs | {len(phases) - 1: target}

    @staticmethod
    def _arguments(
        phases: list[Phase], slabs: dict[int, Slab], number: int, volume: Shape
    ) -> tuple[Shape, list[Slab], list[Slab]]:
        """The volume, the sources and the targets of one phase."""
        sources = phases[number].sources
        shape = volume if sources[0] == SOURCE else phases[sources[0]].grid.shape
        return shape, [slabs[own] for own in sources], [slabs[number]]

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        phases, slabs = self._laid_out(volume, source, target)
        calls = [
            None if phase.step.is_view else phase.step.bind(runtime, *self._arguments(phases, slabs, number, volume))
            for number, phase in enumerate(phases)
        ]

        def run(x: Array, out: Array) -> None:
            held = {SOURCE: x, len(phases) - 1: out}
            for number, (phase, call) in enumerate(zip(phases, calls)):
                layout = slabs[number].layout
                if call is None:
                    held[number] = runtime.xp.broadcast_to(held[phase.sources[0]], layout.shape)
                    continue
                if number not in held:
                    held[number] = runtime.empty(layout.shape, layout.dtype)
                call(*(held[own] for own in (*phase.sources, number)))

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        phases, slabs = self._laid_out(volume, source, target)
        computed = [number for number, phase in enumerate(phases) if not phase.step.is_view]
        parts = [phases[own].step.estimate(device, *self._arguments(phases, slabs, own, volume)) for own in computed]
        return Estimate.in_turn(parts, sum(slabs[number].layout.nbytes for number in computed[:-1]))

    def of_constant(self, value: float) -> float | None:
        return self.recipe.of_constant(value, self.count)
