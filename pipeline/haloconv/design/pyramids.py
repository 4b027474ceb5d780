"""Gives each coarser level of a pyramid a pass, which bins the level before it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from haloconv.design.passes import Pass
from haloconv.design.sinks import ArraySink
from haloconv.inputs.model.image import View
from haloconv.outputs.arrangement import Arrangement
from haloconv.outputs.image import OutputImage
from haloconv_workers.core.region import Region
from haloconv_workers.program import binning_program


def level_passes(output: OutputImage) -> Iterator[Pass]:
    """The passes for all levels of an image but the full one. Holes are left out of their means."""
    for finer, level in itertools.pairwise(output.levels):
        array = level.array
        hole = math.nan if array.dtype.kind in "fc" else output.hole
        program = binning_program(level.halving, array.dtype, hole)
        sink = ArraySink(array, Arrangement(tuple(range(len(array.shape)))))
        yield Pass(View(finer.array), program, Region.whole(array.shape), sink=sink)


def bins_declared_holes(output: OutputImage, keeps_holes: bool) -> bool:
    """True if an image has a pyramid, and its nodata value, its fill value or a filter's `nan` declares holes."""
    if len(output.levels) == 1:
        return False
    array = output.levels[0].array
    if array.dtype.kind in "iu":
        return output.hole is not None
    return bool(array.fill != array.fill) or keeps_holes


def bins_undeclared_holes(output: OutputImage, keeps_holes: bool) -> bool:
    """True if an image has a pyramid of floats, in which nothing declares the NaN that it may hold."""
    has_float_levels = len(output.levels) > 1 and output.layout.dtype.kind in "fc"
    return has_float_levels and not bins_declared_holes(output, keeps_holes)
