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


def _layouts(program: Program, regions: list[Region], source: Layout, target: Layout) -> list[Layout]:
    """What each step writes. The last writes the target itself if no conversion follows."""
    layouts, dtype = [], source.dtype
    for step, region in zip(program.steps, regions):
        dtype = step.result_dtype(dtype, program.arithmetic)
        layouts.append(Layout.contiguous(region.shape, dtype))
    return [*layouts[:-1], target if dtype == target.dtype else Layout.contiguous(target.shape, dtype)]


def _slabs(source: Slab, regions: list[Region], layouts: list[Layout]) -> list[Slab]:
    """A bank sees the layout of one of its results."""
    ndim = len(source.region.shape)
    return [
        source,
        *(Slab(r, Layout(one.shape[-ndim:], one.strides[-ndim:], one.dtype)) for r, one in zip(regions, layouts)),
    ]


def bind(
    program: Program, runtime: Runtime, volume: Shape, source: Slab, target: Slab, tally: Array | None = None
) -> Operation:
    """Prepare to fill `target` from `source`, which covers `program.needs(target.region)`."""
    regions = program.regions(target.region, volume)[1:]
    layouts = _layouts(program, regions, source.layout, target.layout)
    slabs = _slabs(source, regions, layouts)
    links = [
        (step.bind(runtime, volume, a, b), one) for step, a, b, one in zip(program.steps, slabs, slabs[1:], layouts)
    ]
    if layouts[-1] is not target.layout:
        convert = runtime.conversion(layouts[-1], target.layout, program.fill)
        links.append((lambda x, out: convert(x, out, tally), target.layout))
    return runtime.chain(links)


def estimate(program: Program, device: Device, volume: Shape, source: Slab, wanted: Region) -> BlockCost:
    """The methods that `bind` would choose, and their time and memory."""
    target = Layout.contiguous(program.result_shape(wanted.shape), program.output)
    regions = program.regions(wanted, volume)[1:]
    layouts = _layouts(program, regions, source.layout, target)
    slabs = _slabs(source, regions, layouts)
    steps = tuple(step.estimate(device, volume, a, b) for step, a, b in zip(program.steps, slabs, slabs[1:]))
    held = [0, *(0 if layout is target else layout.nbytes for layout in layouts)]
    passing = max(a + b + step.scratch for (a, b), step in zip(itertools.pairwise(held), steps))
    return BlockCost(steps, source.layout.nbytes + target.nbytes + passing)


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
