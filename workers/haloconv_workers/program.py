"""A chain of steps with its dtypes: all that a worker needs to know of a job's arithmetic."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from haloconv_workers.layout import DType
from haloconv_workers.region import Region, Shape
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.combination import Bank


def arithmetic_dtype(source: DType, output: DType | None) -> DType:
    """float32, unless that would lose digits of the input or float64 is asked for."""
    wide = source.itemsize >= {"f": 8, "c": 16}.get(source.kind, 4)
    return np.dtype(np.float64 if wide or output in (np.float64, np.complex128) else np.float32)


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    arithmetic: DType
    """Always real."""
    output: DType
    fill: float = 0.0
    """What NaN becomes in an integer output."""

    @property
    def wraps(self) -> bool:
        return any(step.wraps for step in self.steps)

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the bank that it ends with, if it does."""
        return self.steps[-1].names if isinstance(self.steps[-1], Bank) else ()

    def result_shape(self, shape: Shape) -> Shape:
        return (len(self.names), *shape) if self.names else shape

    def halo(self, ndim: int) -> Shape:
        """How far a block's input reaches beyond it on each axis, at most."""
        return tuple(map(sum, zip((0,) * ndim, *(step.reach(ndim) for step in self.steps))))

    def regions(self, wanted: Region, volume: Shape) -> list[Region]:
        """The input region, then each step's output region, derived backwards from `wanted`."""
        regions = [wanted]
        for step in reversed(self.steps):
            regions.insert(0, step.needs(regions[0], volume))
        return regions

    def needs(self, wanted: Region, volume: Shape) -> Region:
        return self.regions(wanted, volume)[0]

    def of_constant(self, value: float) -> float | None:
        """The result, before conversion, for a volume that is `value` everywhere. None where it isn't known."""
        start: float | None = value
        return functools.reduce(lambda v, step: None if v is None else step.of_constant(v), self.steps, start)
