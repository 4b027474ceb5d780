"""Filters a tile that has no holes by passes of compiled networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array, DType, Layout, Numbers
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.engines.cpu.rank.tiles import Tiling, grid_offsets, starts_covering
from haloconv_workers.engines.cpu.sizes import LINE_BYTES
from haloconv_workers.engines.selection_networks import Network

PassesFilter = Callable[[Array, Array, Array], None]
"""Takes a tile with its halo, the work memory, and the tile of the target that it fills."""

TILE_BYTES = 512 << 10
"""A tile with its halo should fit a core's second cache."""
ROW_COST = 512
"""Starting a row costs as much as this many values do."""
_MOST_STREAMS = 32
"""A CPU fetches ahead along about this many rows at once. A pass that reads more of them needs a gathered tile."""

_SECONDS_PER_OPERATION = 0.35e-9
"""For one vector of `LINE_BYTES`, as is the next."""
_SECONDS_PER_ACCESS = 0.7e-9


class NetworkPass(NamedTuple):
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


def copies_for(passes: Sequence[NetworkPass]) -> int:
    """How many arrays the work memory must hold."""
    return 1 + max(each.into or 0 for each in passes)


def passes_scratch(tiling: Tiling, passes: Sequence[NetworkPass]) -> int:
    """The bytes of the work memory, of a tile's result, and of each pass's table of rows."""
    rows = tiling.size // tiling.shape[-1]
    result = rows * max(tiling.shape[-1] * tiling.problem.dtype.itemsize, LINE_BYTES)
    tables = sum(2 * 8 * math.prod(each.shape[:-1]) for each in passes)
    return tiling.work_bytes(copies_for(passes)) + result + 2 * tables


def _has_plain_rows(layout: Layout) -> bool:
    """Tell if vectors can read and write an array's rows."""
    itemsize = layout.dtype.itemsize
    return layout.strides[-1] == itemsize and not any(stride % itemsize for stride in layout.strides)


def _value_strides(layout: Layout) -> Numbers:
    return np.array([stride // layout.dtype.itemsize for stride in layout.strides])


def can_read_source(tiling: Tiling, passes: Sequence[NetworkPass]) -> bool:
    """Tell if the first pass can read each tile where it lies in the source, so that none is gathered."""
    problem = tiling.problem
    covered = problem.covered(Region.whole(problem.target.shape))
    return (
        covered.intersection(Region.whole(problem.source.shape)) == covered
        and _has_plain_rows(problem.source)
        and tiling.shape[-1] * problem.dtype.itemsize >= LINE_BYTES
        and passes[0].network.rows <= _MOST_STREAMS
        # In any other footprint, several passes read the tile.
        and (len(passes) == 1 or problem.is_box)
    )


def _bind_pass(
    each: NetworkPass, dtype: DType, source_strides: Numbers, target_strides: Numbers
) -> Callable[[int, int], None]:
    """A function of the addresses of the pass's source and result. It writes at least a vector to each row."""
    from haloconv_workers.cpu.machine_code import lanes_of
    from haloconv_workers.engines.cpu.rank.vector_code import compiled_network

    code = compiled_network(each.network, dtype)
    length = max(each.shape[-1], lanes_of(dtype))
    group = (each.group or (1,) * len(each.shape))[:-1]
    corners = list(map(starts_covering, each.shape, group))
    starts = np.stack([grid_offsets(corners, strides) for strides in (source_strides, target_strides)])
    offsets = np.concatenate([np.array(each.rows, np.int64), grid_offsets(list(map(range, group)), target_strides)])
    offsets_pointer, starts_pointer = offsets.ctypes, starts.ctypes
    count = starts.shape[1]
    return lambda source, result: code(source, result, offsets_pointer.data, starts_pointer.data, count, length)


def bind_passes(tiling: Tiling, passes: Sequence[NetworkPass], reads_source: bool = False) -> PassesFilter:
    """The filter of one tile. With `reads_source`, its values lie in the source, and otherwise in the work memory.

    The last pass writes into the target itself, if the target's rows are contiguous and hold a whole vector.
    """
    from haloconv_workers.cpu.machine_code import lanes_of

    target = tiling.problem.target
    dtype = target.dtype
    lanes = lanes_of(dtype)
    width = tiling.shape[-1]
    writes_target = _has_plain_rows(target) and width >= lanes
    result_layout = target if writes_target else Layout.contiguous((*tiling.shape[:-1], max(width, lanes)), dtype)
    source_strides = [tiling.strides] * len(passes)
    target_strides = [*source_strides[1:], _value_strides(result_layout)]
    if reads_source:
        source_strides[0] = _value_strides(tiling.problem.source)
        rows = source_strides[0] @ np.array(np.unravel_index(np.array(passes[0].rows), tiling.padded))
        passes = [passes[0]._replace(rows=rows.tolist()), *passes[1:]]
    *earlier, last = map(_bind_pass, passes, [dtype] * len(passes), source_strides, target_strides)
    result_offsets = [(each.into or 0) * tiling.pitch * dtype.itemsize for each in passes]

    def filter_tile(values: Array, work: Array, out: Array) -> None:
        source = values.ctypes.data
        if earlier:
            address = work.ctypes.data
            for sweep, result_offset in zip(earlier, result_offsets):
                sweep(source, address + result_offset)
                source = address
        if writes_target:
            last(source, out.ctypes.data)
            return
        result = np.empty(result_layout.shape, dtype)
        last(source, result.ctypes.data)
        out[...] = result[..., :width]

    return filter_tile
