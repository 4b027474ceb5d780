"""Words the error for a job whose smallest block doesn't fit in a worker's memory."""

from __future__ import annotations

import math

from haloconv.base.amounts import format_bytes, format_shape
from haloconv.design.design import Design
from haloconv.planning.halo_advice import halo_advice
from haloconv.planning.sizing import Sizing
from haloconv_workers.core.errors import JobError

_MANY_CHUNKS_IN_A_SHARD = 10_000
"""If a shard has more chunks than this, their bookkeeping is a likely reason why a block doesn't fit."""
_LARGE_CHUNK_SHARE = 0.25
"""An input chunk that takes more than this share of a block's memory is a likely reason why it doesn't fit."""


def _alternative(design: Design, sizing: Sizing, needed: int, resumed: bool) -> str:
    """What would make a block fit apart from more memory, as a phrase that follows "or"."""
    if resumed:
        return "remove the unfinished output, which fixes the size of the blocks, and start again"
    if sizing.planned.has_gpu_codec:
        return "set run.codecs to auto"
    if advice := halo_advice(design.steps.meanings):
        return advice
    if design.job.run.block is not None and sizing.grid.block != sizing.planned.unit:
        return "use a smaller run.block"
    sharding = sizing.array_pass.sink.array.sharding
    if sharding and math.prod(sharding.counts) > _MANY_CHUNKS_IN_A_SHARD:
        return "use larger output chunks, or fewer in a shard"
    chunk_bytes = sizing.array_pass.source.array.chunk_bytes
    if chunk_bytes > _LARGE_CHUNK_SHARE * needed:
        return f"rewrite the input, whose chunks decode to {format_bytes(chunk_bytes)} each"
    return "use fewer workers, smaller output shards and chunks, or a smaller kernel"


def memory_refusal(design: Design, sizing: Sizing, resumed: bool) -> JobError:
    """The error for a sizing that doesn't fit. It names the limit, and what else the user could change."""
    job = design.job
    resources = sizing.resources
    if sizing.host_bytes > resources.memory:
        key, kind, needed, allowed = "run.memory", "memory", sizing.host_bytes, resources.memory
    else:
        key, kind = "run.device_memory", "GPU memory"
        needed, allowed = sizing.device_bytes, resources.device_memory or 0
    block = format_shape(sizing.grid.block)
    need = f"one block of {block} with its halo needs {format_bytes(needed)} of {kind} on a worker"
    alternative = _alternative(design, sizing, needed, resumed)
    if key != "run.memory" or not resources.memory_bound:
        cause = f"{need}, and the worker has {format_bytes(allowed)}."
        return JobError(cause, f"Give it more, or {alternative}.", job.where(key))
    cause = f"{need}, but {resources.memory_bound}."
    if resources.workers == job.run.workers and resources.workers > 1:
        return JobError(cause, "Use fewer workers.", job.where("run.workers"))
    return JobError(cause, f"Run the job where there is more memory, or {alternative}.", job.where(key))
