"""Filters a tile that has no holes by passes of compiled networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.engines.cpu.rank.tiles import TileFilter, Tiling, grid_offsets, starts_covering
from haloconv_workers.engines.cpu.sizes import LINE_BYTES
from haloconv_workers.engines.selection_networks import Network

TILE_BYTES = 512 << 10
"""A tile with its halo should fit a core's second cache."""
ROW_COST = 512
"""Starting a row costs as much as so many values do."""

_SECONDS_PER_OPERATION = 0.35e-9
"""For one vector of `LINE_BYTES`, as is the next."""
_SECONDS_PER_ACCESS = 0.7e-9


class Pass(NamedTuple):
    """One sweep of a network over the work memory, which holds several arrays with the shape of a tile and its halo."""

    network: Network
    rows: Sequence[int]
    """Where in the work memory each of the network's rows begins, for the first output."""
    shape: Shape
    """The shape of the pass's result."""
    into: int | None = None
    """Which array of the work memory takes the result. None stands for the target."""
    group: Shape | None = None
    """The box of outputs that the network gives at once, if there are several."""

    def seconds(self, itemsize: int) -> float:
        network = self.network
        groups = math.prod(map(ceil_div, self.shape[:-1], self.group or (1,) * len(self.shape)))
        vectors = groups * ceil_div(self.shape[-1] * itemsize, LINE_BYTES)
        accesses = len(network.inputs) + len(network.outputs)
        return vectors * (len(network.operations) * _SECONDS_PER_OPERATION + accesses * _SECONDS_PER_ACCESS)


def copies_for(passes: Sequence[Pass]) -> int:
    """How many arrays the work memory must hold."""
    return 1 + max(each.into or 0 for each in passes)


def passes_scratch(tiling: Tiling, passes: Sequence[Pass]) -> int:
    """The bytes of the work memory, of a tile's result, and of each pass's table of rows."""
    rows = tiling.size // tiling.shape[-1]
    result = rows * max(tiling.shape[-1] * tiling.problem.dtype.itemsize, LINE_BYTES)
    tables = sum(2 * 8 * math.prod(each.shape[:-1]) for each in passes)
    return tiling.work_bytes(copies_for(passes)) + result + 2 * tables


def _bind_pass(tiling: Tiling, each: Pass, target_strides: Sequence[int], length: int) -> Callable[[int, int], None]:
    """A function of the addresses of the work memory and of the pass's result."""
    from haloconv_workers.engines.cpu.rank.vector_code import compiled_network

    code = compiled_network(each.network, tiling.problem.dtype)
    group = (each.group or (1,) * len(each.shape))[:-1]
    corners = list(map(starts_covering, each.shape, group))
    starts = np.stack([grid_offsets(corners, strides) for strides in (tiling.strides, target_strides)])
    offsets = np.concatenate([np.array(each.rows, np.int64), grid_offsets(list(map(range, group)), target_strides)])
    offsets_pointer, starts_pointer = offsets.ctypes, starts.ctypes
    count = starts.shape[1]
    return lambda work, result: code(work, result, offsets_pointer.data, starts_pointer.data, count, length)


def bind_passes(tiling: Tiling, passes: Sequence[Pass]) -> TileFilter:
    """The last pass writes into the target itself, if the target's rows are contiguous and hold a whole vector."""
    from haloconv_workers.engines.cpu.rank.vector_code import lanes_of

    target = tiling.problem.target
    dtype = target.dtype
    lanes = lanes_of(dtype)
    *earlier, last = passes
    width = tiling.shape[-1]
    has_whole_strides = not any(stride % dtype.itemsize for stride in target.strides)
    writes_target = has_whole_strides and target.strides[-1] == dtype.itemsize and width >= lanes
    result_layout = target if writes_target else Layout.contiguous((*tiling.shape[:-1], max(width, lanes)), dtype)
    finish = _bind_pass(tiling, last, [stride // dtype.itemsize for stride in result_layout.strides], max(width, lanes))
    array_bytes = tiling.pitch * dtype.itemsize
    sweeps = [
        (_bind_pass(tiling, each, tiling.strides, max(each.shape[-1], lanes)), (each.into or 0) * array_bytes)
        for each in earlier
    ]

    def filter_tile(work: Array, out: Array) -> None:
        address = work.ctypes.data
        for sweep, result_offset in sweeps:
            sweep(address, address + result_offset)
        if writes_target:
            finish(address, out.ctypes.data)
            return
        result = np.empty(result_layout.shape, dtype)
        finish(address, result.ctypes.data)
        out[...] = result[..., :width]

    return filter_tile
