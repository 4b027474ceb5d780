"""Any rank of any window, with or without holes, by a histogram that slides.

A tile is sorted once, and each value is replaced by its place in that order. A window's histogram then has one bit for
each place, whatever the dtype. The window moves one voxel at a time on a winding path, and only the values on its two
faces change. So the cost grows with the window's face, and hardly depends on the values.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv_workers.core.layout import Array, Flags, Numbers
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.rank_problem import RankProblem, holes_in
from haloconv_workers.engines.cpu.rank.tiles import TileFilter, Tiling

_TILE_VALUES = 1 << 15
"""A larger tile spreads a window's bits more thinly, which makes the search among them longer."""
_SECONDS_PER_SORTED_BYTE = 4e-9
_SECONDS_PER_VOXEL = 15e-9
_SECONDS_PER_FACE_VOXEL = 1.5e-9
_BYTES_PER_PADDED_VOXEL = 24
"""For the order, the ordinals and the sort's own memory. With holes, the valid values and their positions double it."""
_BYTES_PER_VOXEL = 112
"""For the path, with the temporaries that make it, and the result."""
_BYTES_PER_WINDOW_VOXEL = 128


def _face_sizes(footprint: Flags) -> list[int]:
    """For each axis, how many voxels enter the window when it moves along that axis."""
    return [
        int(np.count_nonzero(np.diff(footprint, axis=axis, prepend=False, append=False))) // 2
        for axis in range(footprint.ndim)
    ]


def _winding(shape: Sequence[int], strides: Numbers, axes: Sequence[int]) -> Numbers:
    """The flat offsets of a path that visits every voxel of a box by single steps. It runs along `axes[0]` first."""
    path = np.zeros(1, np.int64)
    for axis in axes:
        laps = np.add.outer(np.arange(shape[axis]) * strides[axis], path)
        laps[1::2] = laps[1::2, ::-1].copy()
        path = laps.ravel()
    return path


def _route(tiling: Tiling, window: Numbers) -> tuple[Numbers, Numbers]:
    """The arguments `path` and `faces` of the loop `slide`."""
    face_sizes = _face_sizes(tiling.footprint())
    axes = sorted((axis for axis, length in enumerate(tiling.shape) if length > 1), key=face_sizes.__getitem__)
    corners = _winding(tiling.shape, tiling.strides, axes)
    results = _winding(tiling.shape, np.cumprod([1, *tiling.shape[:0:-1]])[::-1], axes)
    moves, kinds = np.unique(np.diff(corners, prepend=0), return_inverse=True)
    faces = [np.stack([np.setdiff1d(window - move, window), np.setdiff1d(window, window - move)], 1) for move in moves]
    ends = np.cumsum([0, *map(len, faces)])
    return np.stack([corners, results, ends[kinds], ends[kinds + 1]], 1), np.concatenate(faces)


def _sorting_order(values: Array) -> Numbers:
    """NumPy's stable sort is a radix sort for up to 16 bits, and its other sort is quicker for wider values."""
    order: Numbers = np.argsort(values, kind="stable" if values.itemsize <= 2 else None)
    return order


def _tile_filter(tiling: Tiling) -> TileFilter:
    from haloconv_workers.engines.cpu.rank.histogram_loop import slide

    problem = tiling.problem
    window = np.argwhere(tiling.footprint()) @ tiling.strides
    path, faces = _route(tiling, window)
    ranks = problem.ranks()
    if problem.hole_rule == "propagate":
        ranks[:-1] = -1

    def filter_tile(work: Array, out: Array) -> None:
        values = work[: tiling.padded_size]
        holes = holes_in(values, problem.nodata) if problem.may_have_holes else None
        if holes is None or not holes.any():
            holes, order = None, _sorting_order(values)
        else:
            valid = np.flatnonzero(~holes)
            order = valid[_sorting_order(values[valid])]
            # The position -1 stands for a result that is a hole.
            work[-1] = problem.hole
        chosen = np.empty(tiling.size, np.int64)
        slide(order, values.size, window, path, faces, ranks, chosen)
        out[...] = work.take(chosen).reshape(tiling.shape)
        if holes is not None and problem.hole_rule == "preserve":
            out[tiling.gathered(holes)[tiling.own_voxels]] = problem.hole

    return filter_tile


def histogram_scheme(problem: RankProblem) -> Scheme:
    tiling = Tiling.within(problem, _TILE_VALUES)
    face_sizes = _face_sizes(tiling.footprint())
    face = min((size for size, length in zip(face_sizes, tiling.shape) if length > 1), default=0)
    sorting = tiling.padded_size * problem.dtype.itemsize * _SECONDS_PER_SORTED_BYTE
    seconds = tiling.seconds(sorting + tiling.size * (_SECONDS_PER_VOXEL + face * _SECONDS_PER_FACE_VOXEL))
    scratch = tiling.work_bytes(1) + tiling.size * _BYTES_PER_VOXEL
    scratch += tiling.padded_size * _BYTES_PER_PADDED_VOXEL * (2 if problem.may_have_holes else 1)
    scratch += problem.stencil.size * _BYTES_PER_WINDOW_VOXEL

    def run(source: Array, target: Array) -> None:
        # The path is made anew for each call, since it is too large to keep for every shape of block.
        tiling.bind(_tile_filter(tiling))(source, target)

    return Scheme("histogram", tiling.detail, seconds, scratch, lambda _: run)
