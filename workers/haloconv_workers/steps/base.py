"""What every step provides."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import DType, Layout, Operation
from haloconv_workers.core.region import Region, Shape, round_up
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.choice import Choice

_MOST_PIECES = 4096
"""A region may run over this many copies of a volume that wraps."""


class Slab(NamedTuple):
    """An array that holds `region` of a volume."""

    region: Region
    layout: Layout

    @classmethod
    def contiguous(cls, region: Region, dtype: DType) -> Slab:
        return cls(region, Layout.contiguous(region.shape, dtype))

    def part(self, region: Region) -> Slab:
        return Slab(region, self.layout.view(region.shape))


class Estimate(NamedTuple):
    """What a step costs on one block.

    The memory must also hold for every other block of that shape which lies alike toward the volume's faces. So a step
    whose weights depend on the position counts the costliest weights, wherever they apply.
    """

    choices: tuple[Choice, ...]
    seconds: float
    scratch: int
    """Bytes of temporary memory on the device."""
    host_scratch: int = 0
    """Bytes of temporary memory on the host, for a step that leaves the device."""
    spectra: int = 0
    """Bytes of transformed weights that the step may leave in the CPU's cache."""

    @classmethod
    def of_choice(cls, choice: Choice) -> Estimate:
        scheme = choice.scheme
        return cls((choice,), scheme.seconds, scheme.scratch, spectra=scheme.spectra)

    @classmethod
    def in_turn(cls, parts: Sequence[Estimate], held: int = 0) -> Estimate:
        """The cost of parts that run one after another, while `held` bytes stay allocated."""
        choices = tuple(choice for part in parts for choice in part.choices)
        return cls(
            choices,
            seconds=sum(part.seconds for part in parts),
            scratch=held + max(part.scratch for part in parts),
            host_scratch=max(part.host_scratch for part in parts),
            spectra=sum(part.spectra for part in parts),
        )


class CostClass(NamedTuple):
    """What a step's cost depends on. It spares a plan one estimate for each of thousands of channels or images."""

    key: Hashable
    nonzero: int = 0
    """The count of non-zero weights. Of the steps with one key, the one with the most is the first to need an FFT."""


Call = Callable[..., None]
"""A bound step. It takes an array for each source, and then one to fill for each result."""


def common_constant(values: Iterable[float | None]) -> float | None:
    """The value that all of these have, if there is one. NaN counts as equal to NaN."""
    first, *rest = values
    return first if all(repr(value) == repr(first) for value in rest) else None


def cut_at_faces(region: Region, lengths: Sequence[int | None]) -> list[Region]:
    """Cut a region that runs over several copies of a volume at their faces. An axis with no length is not cut."""
    cuts = []
    for (start, stop), length in zip(region.spans, lengths):
        faces = range((start // length + 1) * length, stop, length) if length else ()
        cuts.append(list(itertools.pairwise([start, *faces, stop])))
    if math.prod(map(len, cuts)) > _MOST_PIECES:
        raise JobError(
            f"a step in wrap mode reaches over more than {_MOST_PIECES:,} copies of the volume, and follows a step "
            "in another mode.",
            "Use a smaller kernel, or run the two as separate jobs.",
        )
    return list(map(Region.of, itertools.product(*cuts)))


class Step(ABC):
    """One node of a program. Steps are immutable and picklable, and hold nothing of a device.

    In every method, `volume` is the shape of the grid that the step's sources share. The results lie on that grid too,
    unless the step overrides `grid_map`, and with it `needs`.
    """

    @property
    def results(self) -> int:
        """How many arrays the step makes. All have one grid and one dtype."""
        return 1

    @property
    def takes_complex(self) -> bool:
        return True

    @property
    def is_independent_of_blocks(self) -> bool:
        """True if the step surely gives the same result in blocks as on a whole volume."""
        return True

    @property
    def is_view(self) -> bool:
        """True if the result is the region `needs` of the one source, repeated along its axes of length 1."""
        return False

    @property
    def cost_class(self) -> CostClass:
        return CostClass(self)

    @property
    def result_nodata(self) -> int | None:
        """For a step that writes integers itself: the value that marks its holes, and that valid results avoid."""
        return None

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        """The dtype that the step writes, when the arithmetic is `real`."""
        return np.result_type(real, np.complex64) if any(source.kind == "c" for source in sources) else real

    def grid_map(self, volume: Shape) -> GridMap:
        """How the grid of the step's results lies on that of its sources."""
        return GridMap.identity(volume)

    def grain(self, ndim: int) -> Shape:
        """The box of results that can only be computed together, as the fields of a summary are."""
        return (1,) * ndim

    def reach(self, ndim: int) -> Shape:
        """How many voxels of its source a result reads beyond those that it covers, on either side of each axis."""
        return (0,) * ndim

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        """For each axis, whether the step looks round the faces to the other side."""
        return (False,) * ndim

    @abstractmethod
    def bind(self, runtime: Runtime, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Call:
        """Prepare to fill the targets, which hold one region, from sources that each cover what that region needs."""

    @abstractmethod
    def estimate(self, device: Device, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Estimate:
        """The methods that `bind` would choose, and their cost."""

    @abstractmethod
    def of_constants(self, values: Sequence[float]) -> float | None:
        """For sources that each have one value everywhere: the value of all results, if that is known."""

    def constant_in(self, wanted: Region, volume: Shape, sources: Sequence[float | None]) -> float | None:
        """The one value that all results have in `wanted`, if that is known. `sources` has the same for each source."""
        known = [value for value in sources if value is not None]
        return self.of_constants(known) if len(known) == len(sources) else None

    def needs(self, wanted: Region, volume: Shape) -> Region:
        """The region of each source that `wanted` needs. It stops at a face, unless the step must wrap round it."""
        ndim = len(volume)
        spans = []
        for (start, stop), length, reach, wraps in zip(wanted.spans, volume, self.reach(ndim), self.wraps(ndim)):
            if wraps and (start, stop) != (0, length):
                spans.append((start - reach, stop + reach))
            else:
                spans.append((max(start - reach, start // length * length), min(stop + reach, round_up(stop, length))))
        return Region.of(spans)

    def pieces(self, wanted: Region, volume: Shape) -> list[Region]:
        """Cut `wanted` at the faces where the step has a boundary. `wanted` has faces inside if a later step wraps."""
        ndim = len(volume)
        axes = zip(volume, self.reach(ndim), self.wraps(ndim))
        return cut_at_faces(wanted, [length if reach and not wraps else None for length, reach, wraps in axes])


class UnaryStep(Step):
    """A step with one source and one result."""

    @abstractmethod
    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation: ...

    @abstractmethod
    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate: ...

    @abstractmethod
    def of_constant(self, value: float) -> float | None: ...

    def bind(self, runtime: Runtime, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Call:
        return self.bind_unary(runtime, volume, sources[0], targets[0])

    def estimate(self, device: Device, volume: Shape, sources: Sequence[Slab], targets: Sequence[Slab]) -> Estimate:
        return self.estimate_unary(device, volume, sources[0], targets[0])

    def of_constants(self, values: Sequence[float]) -> float | None:
        return self.of_constant(values[0])


AnyStep = TypeVar("AnyStep", bound=Step)


def costliest_of_each_class(steps: Iterable[AnyStep]) -> dict[Hashable, tuple[AnyStep, int]]:
    """By the key of each cost class: the step that stands for the class, and how many different steps are in it."""
    classes: dict[Hashable, list[AnyStep]] = {}
    for step in dict.fromkeys(steps):
        classes.setdefault(step.cost_class.key, []).append(step)
    return {
        key: (max(members, key=lambda step: step.cost_class.nonzero), len(members)) for key, members in classes.items()
    }
