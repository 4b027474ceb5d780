"""The engine for small windows, which compiles a selection network for each footprint and rank. See rank_network.cu."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.region import Shape
from haloconv_workers.cuda.frame import Frame
from haloconv_workers.cuda.kernel import Kernel
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.cuda.rank.launch import (
    Launches,
    OutputBoxes,
    keys_a_word,
    pack_keys,
    rank_table,
    rank_unit,
    word_bytes,
)
from haloconv_workers.engines.selection_networks import Network, selection_network

_WARP = 32
_MOST_VOXELS = 125
"""The largest window for which a network is tried."""
_MOST_TAPS = 64
"""The longest window along one axis, so that a row of the tile has no more columns than there are threads."""
_MOST_STEPS = 4200
"""The longest network, in steps on 32 bits. A longer one takes over two seconds to compile."""

# The costs besides the network's steps, counted in integer instructions.
_COST_OF_THREAD = 100
_COST_OF_INPUT = 1.5
_COST_OF_TILE_KEY = 8
_COST_OF_OUTPUT = 3


class _NetworkGeometry(NamedTuple):
    outputs: Shape
    """A thread's outputs along z and y."""
    warps: Shape
    """A thread block's warps along z and y."""

    @property
    def threads(self) -> int:
        return _WARP * math.prod(self.warps)

    def box(self, packed: int) -> Shape:
        return self.outputs[0] * self.warps[0], self.outputs[1] * self.warps[1], _WARP * packed

    def tile(self, taps: Shape) -> Shape:
        return tuple(length + k - 1 for length, k in zip(self.box(1), taps))


_FLAT_GEOMETRIES = tuple(_NetworkGeometry((1, rows), (1, 4)) for rows in (16, 8, 4))
_DEEP_GEOMETRIES = (
    _NetworkGeometry((4, 4), (2, 2)),
    _NetworkGeometry((2, 4), (2, 2)),
    _NetworkGeometry((2, 2), (2, 4)),
)
"""More outputs for each thread share more of the work, but make a longer network."""

_network = functools.lru_cache(maxsize=64)(selection_network)


def _offset(position: Shape, tile: Shape) -> int:
    z, y, x = position
    return (z * tile[1] + y) * tile[2] + x


def _steps(network: Network, rows: list[Shape], tile: Shape) -> Iterator[str]:
    """The steps of the macro NETWORK. An input is read just before its first use, to spare registers."""
    unread = {number: _offset(rows[row], tile) + x for number, (row, x) in enumerate(network.inputs)}
    for number, (pick, a, b) in enumerate(network.operations, len(network.inputs)):
        yield from (f"READ({value},{unread.pop(value)})" for value in (a, b) if value in unread)
        yield f"{pick.upper()}({number},{a},{b})"
    yield from (f"RESULT({output},{value})" for output, value in enumerate(network.outputs))


def _bind(problem: RankProblem, boxes: OutputBoxes, kernel: Kernel, runtime: CudaRuntime) -> Operation:
    return boxes.launcher(runtime, kernel, pack_keys(problem), runtime.constant(rank_table(problem)))


def schemes(gpu: Gpu, problem: RankProblem) -> Iterator[Scheme]:
    if not 1 < problem.count <= _MOST_VOXELS or max(problem.stencil.shape) > _MOST_TAPS or problem.is_one_of_many:
        return
    frame = Frame.of(problem).filled()
    kz, ky, kx = frame.taps
    window = tuple(map(tuple, np.argwhere(frame.arrange(problem.stencil.dense)).tolist()))
    packed = keys_a_word(gpu, problem)
    registers_a_word = word_bytes(problem) // 4
    for geometry in _DEEP_GEOMETRIES if kz > 1 else _FLAT_GEOMETRIES:
        network, rows = _network(window, problem.rank, (*geometry.outputs, 1))
        tile = geometry.tile(frame.taps)
        shared = tile[0] * tile[1] * (8 + tile[2] * word_bytes(problem))
        if len(network.operations) * registers_a_word > _MOST_STEPS or shared > gpu.shared_per_block:
            continue
        (rz, ry), (wz, wy) = geometry
        sizes = {"KZ": kz, "KY": ky, "KX": kx, "RZ": rz, "RY": ry, "WZ": wz, "WY": wy, "PACKED": packed}
        steps = "".join(_steps(network, rows, tile))
        offsets = ",".join(str(_offset(voxel, tile)) for voxel in window)
        unit = rank_unit("rank_network.cu", problem, **sizes, NETWORK=steps, WINDOW=offsets)
        kernel = Kernel(unit, "rank_network", geometry.threads, shared)
        boxes = OutputBoxes(frame, geometry.box(packed))
        cost_of_thread = len(network.operations) * registers_a_word**2 + _COST_OF_INPUT * len(network.inputs)
        instructions = (
            geometry.threads * (cost_of_thread + _COST_OF_THREAD)
            + _COST_OF_TILE_KEY * packed * math.prod(tile)
            + _COST_OF_OUTPUT * math.prod(boxes.shape)
        )
        detail = f"tiles of {'x'.join(map(str, boxes.shape))}, {rz}x{ry} a thread"
        launches = Launches(
            detail, boxes.seconds(gpu, problem, instructions), functools.partial(_bind, problem, boxes, kernel)
        )
        yield launches.scheme("network", gpu, problem)
