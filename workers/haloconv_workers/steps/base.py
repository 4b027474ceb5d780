"""What every step provides."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.device import Device
from haloconv_workers.engines.choice import Choice
from haloconv_workers.errors import JobError
from haloconv_workers.layout import DType, Layout, Operation
from haloconv_workers.region import Region, Shape, round_up
from haloconv_workers.runtime import Runtime

_MOST_PIECES = 4096


class Slab(NamedTuple):
    """An array that holds `region` of a volume."""

    region: Region
    layout: Layout

    def part(self, region: Region) -> Slab:
        return Slab(region, self.layout.view(region.shape))


class Estimate(NamedTuple):
    """What a step costs on one block."""

    choices: tuple[Choice, ...]
    seconds: float
    scratch: int

    @classmethod
    def in_turn(cls, parts: Sequence[Estimate], held: int = 0) -> Estimate:
        """Parts that run one after another, while `held` bytes stay allocated."""
        choices = tuple(choice for part in parts for choice in part.choices)
        return cls(choices, sum(part.seconds for part in parts), held + max(part.scratch for part in parts))


def common_constant(steps: Sequence[Step], value: float) -> float | None:
    """`of_constant`, if it is the same for all the steps."""
    results = [step.of_constant(value) for step in steps]
    return results[0] if len(set(map(repr, results))) == 1 else None


class Step(ABC):
    """One link of a chain. Steps are immutable and picklable, and hold nothing of a device."""

    @property
    def takes_complex(self) -> bool:
        return True

    def result_dtype(self, source: DType, real: DType) -> DType:
        """The dtype that it writes, when the arithmetic is `real`."""
        return np.result_type(real, np.complex64) if source.kind == "c" else real

    @property
    @abstractmethod
    def wraps(self) -> bool:
        """Whether the step treats the volume as periodic."""

    @abstractmethod
    def reach(self, ndim: int) -> Shape:
        """How far an output looks along each axis, on either side."""

    @abstractmethod
    def bind(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        """Prepare to fill `target` from `source`, which covers `needs(target.region)`."""

    @abstractmethod
    def estimate(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        """What `bind` would choose, and its cost."""

    @abstractmethod
    def of_constant(self, value: float) -> float | None:
        """The result for a volume that is `value` everywhere, if that result is the same everywhere."""

    def needs(self, wanted: Region, volume: Shape) -> Region:
        """The input for `wanted`. It stops at a face, unless the step must wrap round it."""
        spans = []
        for (a, b), n, reach in zip(wanted.spans, volume, self.reach(len(volume))):
            if self.wraps and (a, b) != (0, n):
                spans.append((a - reach, b + reach))
            else:
                spans.append((max(a - reach, a // n * n), min(b + reach, round_up(b, n))))
        return Region.of(spans)

    def pieces(self, wanted: Region, volume: Shape) -> list[Region]:
        """Cut `wanted` at the faces, which lie inside it when a later step wraps."""
        if self.wraps:
            return [wanted]
        pieces = list(itertools.islice(wanted.split(volume), _MOST_PIECES + 1))
        if len(pieces) > _MOST_PIECES:
            raise JobError(
                f"a step in wrap mode reaches over more than {_MOST_PIECES:,} copies of the volume, and follows a step "
                "in another mode. Use smaller weights, or run the two as separate jobs."
            )
        return pieces
