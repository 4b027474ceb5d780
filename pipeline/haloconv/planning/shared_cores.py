"""Tells if a CPU's cores do better to share a few large blocks, with less halo, than to take one block each."""

from __future__ import annotations

from haloconv.planning.sizing import Sizing
from haloconv_workers.core.region import ceil_div

_SLOW_SECONDS = 50e-9
"""A CPU's threads may be traded for larger blocks if each voxel takes this long in methods that scale with cores."""
_ON_ONE_CORE = 0.07
"""The share of such a block's work that only its own thread does: reading, copies and conversion."""


def can_share_cores(sizing: Sizing) -> bool:
    """True if nearly all of a block's time is in methods that several cores do as well as one."""
    if sizing.resources.device.kind != "cpu":
        return False
    voxels = sizing.traffic().held
    return sizing.cost.scalable_seconds > max(_SLOW_SECONDS * voxels, (1 - _ON_ONE_CORE) * sizing.cost.seconds)


def time_on_shared_cores(sizing: Sizing, concurrent_passes: int) -> float:
    """A measure of the time that the busiest worker takes, if its blocks in progress share its cores."""
    blocks = sizing.grid.size * concurrent_passes
    own_blocks = ceil_div(blocks, sizing.resources.workers)
    cores = sizing.resources.cores_for_each(blocks)
    each = (1 - _ON_ONE_CORE) / cores + _ON_ONE_CORE / min(sizing.threads, own_blocks, cores)
    return sizing.work / blocks * own_blocks * each
