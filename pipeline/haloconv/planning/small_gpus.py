"""Keeps reading, computing and writing side by side on a GPU whose memory is small beside a pass's blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from haloconv.cluster.resources import Resources
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.sizing import Sizing

_THREADS = (3, 2)
"""With three threads, one block is read and one is downloaded while the GPU computes a third. Two are the fewest."""
_MOST_EXTRA_WORK = 1.25
"""To get those threads, the smaller blocks with their halos may hold this many times the voxels."""


def with_overlapping_blocks(sizing: Sizing, size: Callable[[PlannedPass, Resources], Sizing]) -> Sizing:
    """If chunks and codecs leave a GPU room for only one block, move them to the host to make room for more.

    With one block at a time, the GPU would wait while each is read, and the cores while each is computed.
    """
    resources = sizing.resources
    if sizing.threads > 1 or sizing.grid.size <= max(_THREADS) * resources.workers:
        return sizing
    on_host = sizing.planned.on_host("the GPU's memory is needed to read one block while another is computed")
    for threads in (threads for threads in _THREADS if threads <= resources.threads):
        option = size(on_host, resources._replace(threads=threads))
        if option.fits and option.threads > 1 and option.work <= _MOST_EXTRA_WORK * sizing.work:
            return dataclasses.replace(option, resources=resources)
    return sizing
