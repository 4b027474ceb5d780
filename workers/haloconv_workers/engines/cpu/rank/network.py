"""Any rank of a small window, by one pass of a sorting network."""

from __future__ import annotations

import functools

import numpy as np

from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import Shape
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.cpu.rank.passes import ROW_COST, TILE_BYTES, NetworkPass
from haloconv_workers.engines.cpu.rank.tiles import Tiling
from haloconv_workers.engines.selection_networks import Network, selection_network

_MOST_VOXELS = 232
_MOST_OPERATIONS = 8000
"""A larger network would take over a second or two to compile."""
_MOST_OUTPUTS = 8


@functools.lru_cache(maxsize=64)
def _network(stencil: Stencil, taps: Shape, rank: int, group: Shape) -> tuple[Network, list[Shape]]:
    window = [tuple(voxel) for voxel in np.argwhere(stencil.dense.reshape(taps)).tolist()]
    return selection_network(window, rank, group)


def _group(tiling: Tiling) -> Shape:
    """The box of windows that share their work. It grows across the rows, until it is about as large as a window."""
    taps = tiling.problem.taps
    group = [1] * len(taps)
    most = _MOST_OUTPUTS if tiling.problem.count <= 27 else _MOST_OUTPUTS // 2
    for _ in range(most.bit_length() - 1):
        axes = [
            axis for axis in range(len(taps) - 1) if group[axis] < taps[axis] and 2 * group[axis] <= tiling.shape[axis]
        ]
        if axes:
            group[max(axes, key=lambda axis: taps[axis] / group[axis])] *= 2
    return tuple(group)


def network_passes(problem: RankProblem) -> tuple[Tiling, list[NetworkPass]] | None:
    """The tiles and the one pass for a problem, or None if its network would take too long to compile."""
    if problem.count > _MOST_VOXELS or problem.is_one_of_many:
        return None
    tiling = Tiling.within(problem, TILE_BYTES // problem.dtype.itemsize, ROW_COST)
    group = _group(tiling)
    network, rows = _network(problem.stencil, problem.taps, problem.rank, group)
    if len(network.operations) > _MOST_OPERATIONS:
        return None
    return tiling, [NetworkPass(network, (np.array(rows) @ tiling.strides).tolist(), tiling.shape, group=group)]
