"""Gives each coarser level of a pyramid a pass, which bins the level before it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from haloconv.design.passes import Pass
from haloconv.design.sinks import ArraySink
from haloconv.inputs.model.image import View
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.image import Level, OutputImage
from haloconv.steps.overviews import area_program, nearest_program
from haloconv_workers.core.region import Region
from haloconv_workers.program import Program, binning_program


def _level_program(output: OutputImage, finer: Level, level: Level) -> Program:
    dtype = level.array.dtype
    axes = [axis for axis, factor in enumerate(level.halving) if factor > 1]
    if output.overviews == "nearest":
        return nearest_program(axes, dtype, finer.array.shape)
    # Only along an odd length does an overview differ from bins, which can be made from the block in hand.
    if output.overviews and any(finer.array.shape[axis] % 2 for axis in axes):
        return area_program(axes, dtype, output.hole)
    return binning_program(level.halving, dtype, math.nan if dtype.kind in "fc" else output.hole)


def level_passes(output: OutputImage) -> Iterator[Pass]:
    """The passes for all levels of an image but the full one. Holes are left out of their means."""
    for finer, level in itertools.pairwise(output.levels):
        array = level.array
        program = _level_program(output, finer, level)
        sink = ArraySink(array, Arrangement(tuple(range(len(array.shape)))))
        yield Pass(View(finer.array), program, Region.whole(array.shape), sink=sink)


def bins_declared_holes(output: OutputImage, keeps_holes: bool) -> bool:
    """True if an image has a pyramid, and its nodata value, its fill value or a filter's `nan` declares holes."""
    if len(output.own_levels) == 1:
        return False
    array = output.levels[0].array
    if array.dtype.kind in "iu":
        return output.hole is not None
    return bool(array.fill != array.fill) or keeps_holes


def bins_undeclared_holes(output: OutputImage, keeps_holes: bool) -> bool:
    """True if an image has a pyramid of floats, in which nothing declares the NaN that it may hold."""
    has_float_levels = len(output.own_levels) > 1 and output.layout.dtype.kind in "fc"
    return has_float_levels and not bins_declared_holes(output, keeps_holes)
