"""Settles what a worker holds for a whole stage: its helpers, its queue of writes, its cache and its threads."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from haloconv.design.passes import Pass
from haloconv.planning.candidate import Shared
from haloconv.planning.costliest import pickled_array_bytes
from haloconv.planning.sizing import Sizing
from haloconv_workers.core.region import ceil_div
from haloconv_workers.cpu.runtime import SPECTRA_BYTES

_THREADS_PER_QUEUED_WRITE = 2
"""One queued write for this many threads is enough to keep them computing while the disk is slow."""
_LEAST_CACHE = 1 << 20
"""A cache that must shrink below this many bytes is given up."""
_CACHE_SHRINKAGE = 0.75
"""The share of its size that a cache keeps each time that it must shrink."""
_SECONDS_WORTH_HELPERS = 0.25
"""A block that is computed in less time than this gains too little from more cores."""


def _with_helpers(sizing: Sizing, concurrent_passes: int) -> Sizing:
    """Let the slow blocks of a CPU worker use the cores that its threads leave idle, as far as memory allows."""
    resources = sizing.resources
    if resources.device.kind != "cpu" or sizing.cost.seconds < _SECONDS_WORTH_HELPERS:
        return sizing
    cores = resources.cores_for_each(sizing.grid.size * concurrent_passes)
    options = (dataclasses.replace(sizing, helpers=count) for count in range(cores - sizing.threads, 0, -1))
    return next((option for option in options if option.fits), sizing)


def with_spare_memory(sizing: Sizing, concurrent_passes: int) -> Sizing:
    """Give the memory that is left to helpers, and then to blocks that wait to be written."""
    sizing = _with_helpers(sizing, concurrent_passes)
    most = min(ceil_div(sizing.threads, _THREADS_PER_QUEUED_WRITE), sizing.grid.size)
    options = (dataclasses.replace(sizing, queued_writes=count) for count in range(most, 0, -1))
    return next((option for option in options if option.fits), sizing)


def on_the_same_workers(sizings: Sequence[Sizing], passes: Sequence[Pass], concurrent_passes: int) -> list[Sizing]:
    """Make the differing sizings of one stage fit on one worker. `passes` has every pass of the stage.

    A worker keeps the largest cache and buffers that any of them needs, also while it computes another's block. If that
    is too much, it gives up queued writes first, then the cache, helpers, and threads. The result may still not fit.
    """
    input_buffers, result_buffers = zip(*(sizing.buffer_bytes for sizing in sizings))
    # Each distinct program caches the spectra of its own weights, up to SPECTRA_BYTES in all. Images that share a
    # sizing may still differ in their programs, as FITS files with different beams do.
    largest_spectra = max(sizing.demand.spectra for sizing in sizings)
    programs = max(len({array_pass.program.nodes for array_pass in passes}), len(sizings))
    spectra = max(largest_spectra, min(SPECTRA_BYTES, largest_spectra * programs))
    shared = Shared(
        cache=max(sizing.cache_bytes for sizing in sizings),
        buffers=(max(input_buffers), max(result_buffers)),
        weights=pickled_array_bytes(array_pass.program for array_pass in passes),
        spectra=spectra,
    )
    # A pass that has few threads only because it has few blocks must not slow the others down.
    limits = [sizing.threads for sizing in sizings if sizing.threads < sizing.grid.size * concurrent_passes]
    threads = min(limits, default=max(sizing.threads for sizing in sizings))
    queued = max(sizing.queued_writes for sizing in sizings)
    cores = max(sizing.threads + sizing.helpers for sizing in sizings)
    helpers = cores - threads if any(sizing.helpers for sizing in sizings) else 0
    while True:
        together = [
            dataclasses.replace(sizing, threads=threads, helpers=helpers, queued_writes=queued, shared=shared)
            for sizing in sizings
        ]
        if all(sizing.fits for sizing in together):
            return together
        if queued:
            queued -= 1
        elif shared.cache:
            shared = shared._replace(cache=int(_CACHE_SHRINKAGE * shared.cache) if shared.cache > _LEAST_CACHE else 0)
        elif helpers:
            helpers -= 1
        elif threads > 1:
            threads -= 1
        else:
            return together
