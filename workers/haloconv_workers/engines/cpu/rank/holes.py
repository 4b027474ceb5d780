"""Makes a scheme from passes, which know nothing of holes. Only the tiles that have a hole take longer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.problem import RankMethod, Scheme
from haloconv_workers.core.rank_problem import MAXIMUM, MINIMUM, RankProblem, holes_in
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.cpu.rank.histogram import histogram_scheme
from haloconv_workers.engines.cpu.rank.passes import (
    NetworkPass,
    PassesFilter,
    bind_passes,
    can_read_source,
    copies_for,
    passes_scratch,
)
from haloconv_workers.engines.cpu.rank.running import running_passes
from haloconv_workers.engines.cpu.rank.tiles import Shortcut, TileFilter, Tiling

_BYTE = np.dtype(np.uint8)


def _range_of(dtype: DType) -> tuple[float, float]:
    return (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _has_holes(problem: RankProblem, values: Array) -> bool:
    if problem.nodata is not None:
        return bool(holes_in(values, problem.nodata).any())
    # The maximum is NaN if any value is, and NumPy finds it without a temporary array.
    return problem.may_have_holes and bool(np.isnan(values.max()))


def _spreading_scheme(tiling: Tiling) -> Scheme:
    """The scheme that finds, from a mask of a tile's holes, the windows that have any hole, or else only holes."""
    problem = tiling.tile_problem(Layout.contiguous(tiling.shape, _BYTE))
    percent = MAXIMUM if problem.hole_rule == "propagate" else MINIMUM
    return scheme_of_passes("running", *running_passes(problem._replace(percent=percent, nodata=None)))


def _masking(tiling: Tiling, filter_tile: PassesFilter, spread: Operation) -> TileFilter:
    """Filter a tile as if its holes were values, and then mark the results that are holes."""
    problem = tiling.problem
    lowest, highest = _range_of(problem.dtype)
    never_chosen = highest if problem.percent == MINIMUM else lowest

    def run(work: Array, out: Array) -> None:
        values = tiling.gathered(work)
        holes = holes_in(values, problem.nodata)
        values[holes] = never_chosen
        filter_tile(values, work, out)
        lost = np.empty(tiling.shape, bool)
        spread(holes.view(_BYTE), lost.view(_BYTE))
        if problem.hole_rule == "preserve":
            lost |= holes[tiling.own_voxels]
        out[lost] = problem.hole

    return run


def _shortcut(tiling: Tiling, passes: Sequence[NetworkPass]) -> Shortcut:
    """Filter a tile where it lies in the source, unless it has holes."""
    filter_tile = bind_passes(tiling, passes, reads_source=True)

    def run(values: Array, work: Array, out: Array) -> bool:
        if _has_holes(tiling.problem, values):
            return False
        filter_tile(values, work, out)
        return True

    return run


def scheme_of_passes(method: RankMethod, tiling: Tiling, passes: Sequence[NetworkPass]) -> Scheme:
    """The estimated time is that for a source without holes, and the memory that for any source."""
    problem = tiling.problem
    reads_source = can_read_source(tiling, passes)
    seconds = tiling.seconds(sum(each.seconds(problem.dtype.itemsize) for each in passes), not reads_source)
    scratch = passes_scratch(tiling, passes)
    # Other ranks depend on how many values are valid, which only the histogram counts.
    counts_valid = problem.hole_rule != "propagate" and not problem.is_extreme
    if problem.may_have_holes:
        helper = histogram_scheme(tiling.tile_problem(problem.target)) if counts_valid else _spreading_scheme(tiling)
        scratch += 2 * tiling.padded_size + helper.scratch

    def bind(runtime: Runtime) -> Operation:
        without_holes = bind_passes(tiling, passes)
        bound_helper: Callable[[], Operation] = functools.cache(lambda: helper.bind(runtime))

        def filter_tile(work: Array, out: Array) -> None:
            values = tiling.gathered(work)
            if not _has_holes(problem, values):
                without_holes(values, work, out)
            elif counts_valid:
                bound_helper()(values, out)
            else:
                _masking(tiling, without_holes, bound_helper())(work, out)

        return tiling.bind(filter_tile, copies_for(passes), _shortcut(tiling, passes) if reads_source else None)

    return Scheme(method, tiling.detail, seconds, scratch, bind)
