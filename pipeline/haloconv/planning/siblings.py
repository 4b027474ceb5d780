"""Lets passes that read the same source share each block's reading, and the steps that they have in common::

    as designed:  input -> deskew -> array 0          as planned:  input -> deskew -> array 0
                  input -> deskew -> max -> array 1                            \\-> max -> array 1

The pass on the finest grid *leads*, and the others are its *siblings*. A block of the leader covers one block of each
sibling. A sibling keeps its own block numbers in the ledger. If one of its blocks is missing, the leader's block is
computed again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction

import numpy as np

from haloconv.design.graph import PassGraph
from haloconv.design.passes import Pass
from haloconv.planning.costliest import BlockCosts
from haloconv.planning.grid import BlockGrid
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.sizing import Sizing
from haloconv_workers.core.region import Shape, ceil_div, round_up

_LARGEST_DENOMINATOR = 1 << 20
"""The ratio of two grids' voxel sizes is sought among the fractions with up to this denominator."""
_RATIO_TOLERANCE = 1e-9
"""The relative difference within which two grids have that ratio."""
_LEAST_PARALLELISM = 0.5
"""Blocks may grow for a sibling while this share of the threads stays busy, since a second reading costs as much."""
_HARMLESS_BLOCK = 32 << 20
"""A block of up to this many input values is quick, so it may grow for a sibling even if threads then stay idle."""


def families(graph: PassGraph, chains: Iterable[list[int]]) -> list[list[list[int]]]:
    """Group the chains whose first passes read the same source in the same stage. Each family has its leader first."""
    found: dict[Hashable, list[list[int]]] = {}
    for chain in chains:
        index = chain[0]
        array_pass = graph.passes[index]
        source = graph.origins[index][0], tuple(array_pass.source.picks.items())
        found.setdefault((graph.stage_of[index], source, array_pass.program.arithmetic), []).append(chain)

    def rank(chain: list[int]) -> tuple[float, int]:
        return graph.passes[chain[0]].source_share, -len(chain)

    return [sorted(family, key=rank) for family in found.values()]


def _ratios(leader: Pass, sibling: Pass) -> tuple[Fraction, ...] | None:
    """Along each axis, the sibling's voxel size divided by the leader's. None if their axes point different ways."""
    ratios = []
    for own, other in zip(np.array(leader.grid.matrix, float).T, np.array(sibling.grid.matrix, float).T):
        ratio = Fraction(float(own @ other / (own @ own))).limit_denominator(_LARGEST_DENOMINATOR)
        if ratio <= 0 or np.linalg.norm(own * float(ratio) - other) > _RATIO_TOLERANCE * np.linalg.norm(other):
            return None
        ratios.append(ratio)
    return tuple(ratios)


def _sibling_block(leader: PlannedPass, sibling: PlannedPass, block: Shape) -> Shape:
    """The shape of the sibling's blocks, if the leader's have this shape."""
    whole = map(round_up, sibling.array_pass.shape, sibling.unit)
    axes = zip(block, leader.array_pass.shape, sibling.ratios, whole)
    return tuple(own if size >= length else int(size / ratio) for size, length, ratio, own in axes)


def _with_sibling(leader: PlannedPass, other: PlannedPass) -> PlannedPass | None:
    """The leader with one more sibling, if each of its blocks can cover exactly one of the sibling's."""
    if (ratios := _ratios(leader.array_pass, other.array_pass)) is None:
        return None
    # A sibling encodes on the GPU only if the plan has room for the encoder already.
    encoding = other.encoding if leader.encoding.on_gpu else leader.encoding
    sibling = dataclasses.replace(other, decoding=leader.decoding, encoding=encoding, ratios=ratios)
    joined = dataclasses.replace(leader, siblings=(*leader.siblings, sibling))
    unit = joined.unit
    own_counts = map(ceil_div, leader.array_pass.shape, unit)
    counts = map(ceil_div, other.array_pass.shape, _sibling_block(leader, sibling, unit))
    return joined if list(counts) == list(own_counts) else None


def _busy_threads(sizing: Sizing) -> int:
    return min(sizing.threads * sizing.resources.workers, sizing.grid.size)


def _is_about_as_quick(joined: Sizing, plain: Sizing) -> bool:
    """True if the blocks that cover whole objects of one more sibling keep their codecs, and enough threads busy."""
    if (joined.planned.decoding, joined.planned.encoding) != (plain.planned.decoding, plain.planned.encoding):
        return False
    values = joined.grid.region(0).size * joined.array_pass.work_per_voxel
    return values <= _HARMLESS_BLOCK or _busy_threads(joined) >= _LEAST_PARALLELISM * _busy_threads(plain)


def joined_sizing(
    plain: Sizing, other: PlannedPass, grid: BlockGrid | None, size: Callable[[PlannedPass], Sizing]
) -> Sizing | None:
    """The sizing of a leader with one more sibling, or None if that doesn't pay. `grid` is the sibling's, if fixed."""
    if (planned := _with_sibling(plain.planned, other)) is None:
        return None
    sizing = size(planned)
    if not sizing.covers_units or not sizing.fits or not _is_about_as_quick(sizing, plain):
        return None
    if grid and grid.region(0) != planned.member_blocks(sizing.grid.region(0))[-1]:
        return None
    return sizing


def sibling_sizings(leader: Sizing, grids: Sequence[BlockGrid | None]) -> list[Sizing]:
    """For each sibling, a sizing with the grid of its own blocks. `grids` has the fixed ones."""
    sizings = []
    for sibling, grid in zip(leader.planned.siblings, grids):
        block = _sibling_block(leader.planned, sibling, leader.grid.block)
        own_grid = grid or BlockGrid(sibling.array_pass.shape, block, leader.grid.brick)
        # The leader's codecs may have moved to the host since the sibling joined it.
        planned = sibling if leader.planned.encoding.on_gpu else sibling.with_encoding(leader.planned.encoding)
        planned = dataclasses.replace(planned, decoding=leader.planned.decoding)
        costs = BlockCosts(planned, leader.resources.device)
        sizings.append(dataclasses.replace(leader, planned=planned, grid=own_grid, costs=costs))
    return sizings
