"""Finds which indices of an image's stored array a job reads, so that only those are listed and checked."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from haloconv.design.passes import Computation
from haloconv.inputs.model.image import Image
from haloconv.inputs.model.reads import Needed
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.region import Region


def _read_region(computation: Computation) -> Region:
    """The region of the input's view that a computation may read. It may reach beyond the faces."""
    program = computation.program
    source_shape = computation.source.shape
    reaches = program.reaches(source_shape)
    if program.output_grid(source_shape) == GridMap.identity(source_shape) and all(reach.is_exact for reach in reaches):
        return computation.window.grown([reach.halo for reach in reaches])
    spans = computation.needs(Region.whole(computation.shape)).spans
    # On an axis that wraps, a block at one end may read from the other, so take the whole axis.
    return Region.of(
        [(0, length) if reach.wraps else span for span, length, reach in zip(spans, source_shape, reaches)]
    )


def input_indices(image: Image, computations: Sequence[Computation]) -> Needed:
    """Along each axis of the image's stored array, the indices that any block of these computations may read."""
    region = functools.reduce(Region.hull, map(_read_region, computations))
    wraps = map(any, zip(*(computation.program.wraps(len(image.axes)) for computation in computations)))
    needed: list[Sequence[int]] = []
    for axis, ((start, stop), length, is_wrapped) in enumerate(zip(region.spans, image.array.shape, wraps)):
        if columns := image.turned.get(axis):
            # The selection crosses the stored ends of a longitude, so the view has the columns in another order.
            in_view = range(start, min(stop, start + len(columns)))
            needed.append(sorted(columns[index % len(columns)] for index in in_view))
        elif axis in image.view.picks:
            needed.append(image.indices(axis))
        elif is_wrapped and (start < 0 or stop > length):
            needed.append(range(length))
        else:
            needed.append(range(max(0, start), min(length, stop)))
    return needed
