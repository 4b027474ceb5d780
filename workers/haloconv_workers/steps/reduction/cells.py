"""The base of the steps that make, merge or read summaries. See core/summaries.py."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.summaries import by_field
from haloconv_workers.steps.base import Call, Estimate, Slab, Step


@dataclass(frozen=True)
class CellStep(Step):
    """A step that makes one summary from each box of `factors` summaries. A voxel is a summary with one field."""

    factors: Shape
    axis: int
    """The axis along which the fields lie."""

    takes_complex = False

    @property
    @abstractmethod
    def fields(self) -> tuple[int, int]:
        """The number of fields in each summary of the sources, and in each of the result."""

    @abstractmethod
    def bind_cells(self, runtime: Runtime, source: Layout, target: Layout) -> Call:
        """A function of the sources and the target, which each have their fields on a new first axis.

        The layouts are those of the arrays without that axis.
        """

    @abstractmethod
    def scratch_bytes(self, device: Device, source: Layout, target: Layout) -> int:
        """The temporary memory on the device."""

    def _along_axis(self, count: int) -> Shape:
        return tuple(count if axis == self.axis else 1 for axis in range(len(self.factors)))

    def grain(self, ndim: int) -> Shape:
        return self._along_axis(self.fields[1])

    @property
    def _read(self) -> Shape:
        """The box of the source that one summary of the result is made from."""
        return tuple(factor * count for factor, count in zip(self.factors, self._along_axis(self.fields[0])))

    def grid_map(self, volume: Shape) -> GridMap:
        axes = list(zip(volume, self._read, self.grain(len(volume))))
        shape = tuple(ceil_div(length, read) * grain for length, read, grain in axes)
        scales = [read / grain if read % grain else read // grain for _, read, grain in axes]
        return GridMap.along_axes(shape, scales, (0,) * len(shape))

    def needs(self, wanted: Region, volume: Shape) -> Region:
        axes = zip(wanted.spans, volume, self._read, self.grain(len(volume)))
        return Region.of(
            [
                (a, b) if read == grain == 1 else (a // grain * read, min(length, ceil_div(b, grain) * read))
                for (a, b), length, read, grain in axes
            ]
        )

    def bind(self, runtime: Runtime, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Call:
        (target,) = targets
        read, made = self.fields
        if any(end % made for end in target.region.spans[self.axis]):
            raise ValueError(f"The region {target.region} cuts through a summary of {made} fields.")
        needed = self.needs(target.region, volume)
        windows = [needed.slices(source.region) for source in sources]
        fill = self.bind_cells(runtime, sources[0].part(needed).layout, target.layout)

        def run(*arrays: Array) -> None:
            views = (by_field(array[window], self.axis, read) for array, window in zip(arrays, windows))
            fill(*views, by_field(arrays[-1], self.axis, made))

        return run

    def estimate(self, device: Device, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Estimate:
        source = sources[0].part(self.needs(targets[0].region, volume))
        return Estimate((), 0.0, self.scratch_bytes(device, source.layout, targets[0].layout))

    def of_constants(self, values: Sequence[float]) -> float | None:
        return None
