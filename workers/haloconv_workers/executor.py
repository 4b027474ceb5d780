"""Runs a program on one block. The array API and both halo routes come through here."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from haloconv_workers.device import Device
from haloconv_workers.layout import Array, Layout, Operation
from haloconv_workers.program import Program
from haloconv_workers.region import Region, Shape
from haloconv_workers.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab


class Tally(NamedTuple):
    """Values that an integer output couldn't hold."""

    clipped: int = 0
    filled: int = 0


class BlockCost(NamedTuple):
    steps: tuple[Estimate, ...]
    peak: int
    """Bytes on the device, the input and output included."""

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


def _slabs(program: Program, volume: Shape, source: Slab, target: Slab) -> list[Slab]:
    """The source, then what each step writes. The last step writes the target itself if no conversion follows."""
    regions = program.regions(target.region, volume)[1:]
    slabs = [source, *(Slab(region, Layout.contiguous(region.shape, program.arithmetic)) for region in regions)]
    if program.steps and program.output == program.arithmetic:
        slabs[-1] = target
    return slabs


def bind(
    program: Program, runtime: Runtime, volume: Shape, source: Slab, target: Slab, tally: Array | None = None
) -> Operation:
    """Prepare to fill `target` from `source`, which covers `program.needs(target.region)`."""
    slabs = _slabs(program, volume, source, target)
    links = [(step.bind(runtime, volume, a, b), b.layout) for step, a, b in zip(program.steps, slabs, slabs[1:])]
    if slabs[-1] is not target:
        convert = runtime.conversion(slabs[-1].part(target.region).layout, target.layout, program.fill)
        window = target.region.slices(slabs[-1].region)
        links.append((lambda x, out: convert(x[window], out, tally), target.layout))
    return runtime.chain(links)


def estimate(program: Program, device: Device, volume: Shape, source: Slab, wanted: Region) -> BlockCost:
    """The methods that `bind` would choose, and their time and memory."""
    target = Slab(wanted, Layout.contiguous(wanted.shape, program.output))
    slabs = _slabs(program, volume, source, target)
    steps = tuple(step.estimate(device, volume, a, b) for step, a, b in zip(program.steps, slabs, slabs[1:]))
    held = [0 if slab is source or slab is target else slab.layout.nbytes for slab in slabs]
    passing = max((a + b + step.scratch for (a, b), step in zip(itertools.pairwise(held), steps)), default=0)
    return BlockCost(steps, source.layout.nbytes + target.layout.nbytes + passing)


def compute(
    program: Program, runtime: Runtime, volume: Shape, x: Array, held: Region, wanted: Region, out: Array
) -> Tally:
    """Fill `out` with `wanted` from `x`, which holds `held`. Both arrays are on the device. Waits for the result."""
    tally = runtime.upload(np.zeros(2, np.uint64))
    bind(program, runtime, volume, Slab(held, Layout.of(x)), Slab(wanted, Layout.of(out)), tally)(x, out)
    return Tally(*map(int, runtime.download(tally)))


def run_block(
    program: Program, runtime: Runtime, volume: Shape, data: Array, held: Region, wanted: Region, out: Array
) -> None:
    """As `compute`, for host arrays. `out` is contiguous."""

    def attempt() -> None:
        result = runtime.stand_in(out)
        compute(program, runtime, volume, runtime.upload(data), held, wanted, result)
        runtime.download(result, out)

    runtime.persist(attempt, f"the block {wanted}")
