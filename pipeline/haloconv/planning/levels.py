"""Shapes blocks so that each makes the next levels of a pyramid from its own result, and none is read back.

The levels keep their own passes, and their own block numbers in the ledger. A block of a level that is missing when
its stage begins is made from the stored level before it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from haloconv.design.passes import Pass
from haloconv.planning.sizing import Sizing
from haloconv.planning.traffic import Traffic
from haloconv_workers.core.region import Shape

_MOST_GROWTH = 2
_MOST_EXTRA_WORK = 1.2


def _values(block: Shape, array_pass: Pass) -> int:
    return math.prod(map(min, block, array_pass.shape))


def _work(sizing: Sizing) -> float:
    return Traffic(sizing.array_pass, sizing.grid.block).held_in_all * max(1.0, sizing.decodes)


def _carrying(array_pass: Pass, levels: Sequence[Pass]) -> Pass:
    """A level is encoded on the GPU only if the plan has room for the encoder already."""
    if not array_pass.encoding.on_gpu:
        levels = [dataclasses.replace(level, encoding=array_pass.encoding) for level in levels]
    return dataclasses.replace(array_pass, levels=tuple(levels))


def reshaped_for_levels(plain: Sizing, levels: Sequence[Pass], size: Callable[[Pass], Sizing]) -> Sizing:
    """The sizing whose blocks hold whole objects of the most levels, if that costs little beside the plain one."""
    most_values = _MOST_GROWTH * _values(plain.grid.block, plain.array_pass)
    for count in range(len(levels), 0, -1):
        array_pass = _carrying(plain.array_pass, levels[:count])
        if _values(array_pass.unit, array_pass) > most_values:
            continue
        sizing = size(array_pass)
        as_parallel = sizing.threads >= plain.threads and sizing.grid.size >= min(
            plain.grid.size, plain.threads * plain.resources.workers
        )
        if sizing.fits and as_parallel and _work(sizing) <= _MOST_EXTRA_WORK * _work(plain):
            return sizing
    return plain


def blocks_of_levels(sizing: Sizing, levels: Sequence[Pass]) -> Iterator[Shape]:
    """What one block covers of each level, for as long as that is whole objects."""
    for count in range(1, len(levels) + 1):
        array_pass = _carrying(sizing.array_pass, levels[:count])
        if any(
            size < length and size % unit
            for size, length, unit in zip(sizing.grid.block, array_pass.shape, array_pass.unit)
        ):
            return
        _, region = list(array_pass.level_blocks(sizing.grid.region(0)))[-1]
        yield region.shape


def with_levels(sizing: Sizing, levels: Sequence[Sizing]) -> Sizing:
    """Give a pass those levels whose blocks line up with its own, as far as there is memory for them."""
    passes = [level.array_pass for level in levels]
    found = dataclasses.replace(sizing, array_pass=_carrying(sizing.array_pass, []))
    for count, (level, block) in enumerate(zip(levels, blocks_of_levels(sizing, passes)), 1):
        more = dataclasses.replace(sizing, array_pass=_carrying(sizing.array_pass, passes[:count]))
        if level.grid.region(0).shape != block or not more.fits:
            break
        found = more
    return found
