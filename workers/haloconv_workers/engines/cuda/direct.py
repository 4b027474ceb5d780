"""The tiled direct engine. Weights too large for one launch are cut into pieces, whose results add up."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import Region, Shape, ceil_div, even_share
from haloconv_workers.cuda.frame import Frame
from haloconv_workers.cuda.runtime import CudaRuntime, on_cuda
from haloconv_workers.engines.cuda import volume
from haloconv_workers.engines.cuda.tiles import MAX_LENGTH, Tiles, pack_weights, tilings

_PIECE_TAPS = 256
_PARAMETER_BYTES = 3200
"""What a launch's 4 KB of parameters leave for weights."""


def _piece_shapes(taps: Shape, itemsize: int) -> Iterator[Shape]:
    """All of the weights if they are flat and might fit a launch, and flat pieces that fit on any card."""
    whole = taps[0] == 1 and max(taps) <= MAX_LENGTH and math.prod(taps) * itemsize <= _PARAMETER_BYTES
    if whole:
        yield taps
    _, ky, kx = taps
    for longest in (MAX_LENGTH, 32):
        px = even_share(kx, min(longest, max(16, _PIECE_TAPS // ky)))
        piece = 1, even_share(ky, min(longest, _PIECE_TAPS // px)), px
        if not whole or piece != taps:
            yield piece


def _bind(problem: Problem, frame: Frame, piece: Shape, tiles: Tiles, runtime: CudaRuntime) -> Operation:
    weights = frame.arrange(problem.stencil.dense)
    launches: list[Operation] = []
    for part in Region.whole(weights.shape).split(piece):
        values = np.zeros(piece)
        values[part.slices(part)] = weights[part.slices()]
        if values.any() or not launches:
            z, y, x = (dim._replace(shift=dim.shift + start) for dim, start in zip(frame.dims, part.start))
            moved = frame._replace(z=z, y=y, x=x)
            arguments = moved.pack(problem.dtype), tiles.pack(bool(launches)), pack_weights(values, problem.dtype)
            launches.append(runtime.launcher(tiles.kernel, tiles.blocks, *arguments))
    if len(launches) == 1:
        return launches[0]

    def run(source: Array, target: Array) -> None:
        for launch in launches:
            launch(source, target)

    return run


def _bind_volume(problem: Problem, frame: Frame, tiles: Tiles, runtime: CudaRuntime) -> Operation:
    weights = pack_weights(frame.arrange(problem.stencil.dense).T, problem.dtype)
    return runtime.launcher(tiles.kernel, tiles.blocks, frame.pack(problem.dtype), tiles.pack(), weights)


def schemes(gpu: Gpu, problem: Problem) -> Iterator[Scheme]:
    frame = Frame.of(problem).filled()
    stencil = problem.stencil
    if stencil.size * problem.dtype.itemsize <= _PARAMETER_BYTES:
        for tiles in volume.tilings(gpu, problem, frame, "direct", stencil.nonzero < stencil.size):
            yield Scheme("direct", tiles.detail, tiles.seconds, 0, on_cuda(_bind_volume, problem, frame, tiles))
    for piece in dict.fromkeys(_piece_shapes(frame.taps, problem.dtype.itemsize)):
        pieces = math.prod(map(ceil_div, frame.taps, piece))
        skip_zeros = problem.stencil.nonzero < pieces * math.prod(piece)
        for tiles in tilings(gpu, problem, frame, "direct", piece, skip_zeros):
            detail = tiles.detail + (f", weights in {pieces} pieces" if pieces > 1 else "")
            seconds = tiles.seconds * (1 + 1.2 * (pieces - 1))
            yield Scheme("direct", detail, seconds, 0, on_cuda(_bind, problem, frame, piece, tiles))
