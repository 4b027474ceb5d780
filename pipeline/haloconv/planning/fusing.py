"""Fuses passes, so that one block also computes the blocks that read only its result, and nothing is read back::

    as designed:  input -> pass 0 -> array 0 -> pass 1 -> array 1

    fused:        input -> pass 0 -> pass 1
                             |         |
                          array 0   array 1

A fused pass keeps its own block numbers in the ledger. Any of its blocks that is missing when its stage begins is
computed from the stored array, as if nothing were fused. The `followers` of a pass are the chain of passes that could
be fused to it, in order.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from haloconv.design.graph import FromPass, PassGraph
from haloconv.design.passes import Pass
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.sizing import Sizing
from haloconv_workers.core.region import Region, Shape, ceil_div

_MOST_GROWTH = 2
"""The factor by which a block may have to grow, to cover whole objects of the fused passes."""
_MOST_EXTRA_WORK = 1.2
"""The factor by which the reshaped blocks may read and decode more than the plain ones."""


def _reads_only_its_block(array_pass: Pass) -> bool:
    """True if the blocks of a pass cut its one input into boxes that don't overlap, and are stored as they are."""
    if array_pass.extras or array_pass.source.picks or not array_pass.sink.keeps_axes:
        return False
    reaches = array_pass.reaches
    boxes = tuple(ceil_div(length, reach.scale) for length, reach in zip(array_pass.source.shape, reaches))
    return array_pass.window == Region.whole(boxes) and not any(reach.halo or reach.offset for reach in reaches)


def chains(graph: PassGraph) -> list[list[int]]:
    """Cut the graph into chains of passes, by index. Each pass in a chain could be fused to the one before it."""
    found: list[list[int]] = []
    by_last_pass: dict[int, list[int]] = {}
    for index, (array_pass, (origin, *_)) in enumerate(zip(graph.passes, graph.origins)):
        if isinstance(origin, FromPass) and origin.index in by_last_pass and _reads_only_its_block(array_pass):
            chain = by_last_pass.pop(origin.index)
        else:
            found.append(chain := [])
        chain.append(index)
        by_last_pass[index] = chain
    return found


def _values(block: Shape, planned: PlannedPass) -> int:
    return math.prod(map(min, block, planned.array_pass.shape))


def _work(sizing: Sizing) -> float:
    return sizing.traffic().held_in_all * max(1.0, sizing.decodes)


def _fuse(planned: PlannedPass, followers: Sequence[PlannedPass]) -> PlannedPass:
    """A fused pass encodes on the GPU only if the plan has room for the encoder already."""
    if not planned.encoding.on_gpu:
        followers = [dataclasses.replace(follower, encoding=planned.encoding) for follower in followers]
    return dataclasses.replace(planned, fused=tuple(followers))


def reshaped_for_fusing(
    plain: Sizing, followers: Sequence[PlannedPass], size: Callable[[PlannedPass], Sizing]
) -> Sizing:
    """The sizing whose blocks cover whole objects of the most followers, if that costs little beside the plain one."""
    most_values = _MOST_GROWTH * _values(plain.grid.block, plain.planned)
    enough_blocks = min(plain.grid.size, plain.threads * plain.resources.workers)
    for count in range(len(followers), 0, -1):
        planned = _fuse(plain.planned, followers[:count])
        if _values(planned.unit, planned) > most_values:
            continue
        sizing = size(planned)
        is_as_parallel = sizing.threads >= plain.threads and sizing.grid.size >= enough_blocks
        if sizing.fits and is_as_parallel and _work(sizing) <= _MOST_EXTRA_WORK * _work(plain):
            return sizing
    return plain


def blocks_of_followers(sizing: Sizing, followers: Sequence[PlannedPass]) -> Iterator[Shape]:
    """The shape that one block covers of each follower, for as long as that is whole objects."""
    for count in range(1, len(followers) + 1):
        planned = _fuse(sizing.planned, followers[:count])
        if not dataclasses.replace(sizing, planned=planned).covers_units:
            return
        *_, (_, region) = planned.fused_blocks(sizing.grid.region(0))
        yield region.shape


def with_fused(sizing: Sizing, followers: Sequence[Sizing]) -> Sizing:
    """Fuse those followers whose blocks line up with the pass's own, as far as there is memory for them."""
    passes = [follower.planned for follower in followers]
    found = dataclasses.replace(sizing, planned=_fuse(sizing.planned, []))
    for count, (follower, block) in enumerate(zip(followers, blocks_of_followers(sizing, passes)), 1):
        more = dataclasses.replace(sizing, planned=_fuse(sizing.planned, passes[:count]))
        if follower.grid.region(0).shape != block or not more.fits:
            break
        found = more
    return found
