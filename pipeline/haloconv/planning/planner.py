"""Plans a job for given workers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Sequence

from haloconv.axes.per_axis import line_up
from haloconv.cluster.resources import Resources
from haloconv.design.design import Design
from haloconv.planning.codec_routes import with_codec_routes
from haloconv.planning.costliest import likeness
from haloconv.planning.fitting import on_the_same_workers, size_pass, with_queued_writes
from haloconv.planning.fusing import blocks_of_followers, chains, reshaped_for_fusing, with_fused
from haloconv.planning.grid import BlockGrid
from haloconv.planning.plan import Plan
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.refusals import memory_refusal
from haloconv.planning.sizing import Route, Sizing
from haloconv.publishing import destination, ledger
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.region import Shape

_GPU_MEMORY_FOR_SCRATCH = 8
"""A GPU worker has at least so many times the scratch memory of all its threads."""


def _asked_block(design: Design, index: int) -> Shape | None:
    """The block that run.block gives. It applies to the first stage, whose passes read the job's input."""
    job = design.job
    axes = design.product.images[0].image.axes
    if job.run.block is None or design.graph.stage_of[index] > 0:
        return None
    with located(job.where("run.block")):
        sizes = line_up(axes, range(len(axes)), job.run.block, 1)
    return tuple(1 if isinstance(job.run.block, int) and axis.kind != "space" else n for n, axis in zip(sizes, axes))


def _too_thin(sizing: Sizing) -> bool:
    """True if a block is thinner than the halo, which map_overlap can't handle."""
    grid = sizing.grid
    return any(count > 1 and n < r.halo for count, n, r in zip(grid.counts, grid.block, sizing.array_pass.reaches))


def _size_route(
    design: Design, planned: PlannedPass, resources: Resources, route: Route, grid: BlockGrid | None
) -> Sizing:
    """Size a pass for one halo route. It keeps its codec routes, unless only the host has room for its chunks."""
    job = design.job
    if route == "overlap":
        decoding = planned.decoding.on_host("map_overlap exchanges decoded values")
        planned = dataclasses.replace(planned, decoding=decoding)
    block = _asked_block(design, planned.index)
    peers = len(design.product.images)
    with located(job.where("steps")):
        sizing = size_pass(planned, resources, route, block, grid, peers)
    insists_on_gpu = job.run.codecs == "gpu" and planned.has_gpu_codec
    crowded = not sizing.fits and not insists_on_gpu
    moves_chunks = planned.decoding.by_chunk or planned.encoding.by_chunk
    if moves_chunks and (crowded or sizing.too_long_for_chunk_kernels):
        why = "the GPU's codecs would not fit in memory" if crowded else "a block has over 2^31 values"
        return _size_route(design, planned.on_host(why), resources, route, grid)
    return sizing


def _size(design: Design, planned: PlannedPass, resources: Resources, grid: BlockGrid | None) -> Sizing:
    """Size a pass, or refuse it. Its blocks read their own halos, unless the job asks for map_overlap."""
    job = design.job
    is_in_first_stage = design.graph.stage_of[planned.index] == 0
    route: Route = "overlap" if job.run.halos == "overlap" and is_in_first_stage else "read"
    sizing = _size_route(design, planned, resources, route, grid)
    if route == "overlap" and _too_thin(sizing):
        cause = "the unfinished output's blocks are thinner than the halo."
        raise JobError(cause, "Use halos: read.", job.where("run.halos"))
    if not sizing.fits:
        raise memory_refusal(design, sizing, grid is not None)
    return sizing


def _size_chain(
    design: Design, chain: Sequence[PlannedPass], resources: Resources, grids: Sequence[BlockGrid | None]
) -> list[Sizing]:
    """Size a pass and its followers, and fuse as many of those to it as pays."""
    peers = len(design.product.images)
    followers = chain[1:]
    first = _size(design, chain[0], resources, grids[0])
    if grids[0] is None and design.job.run.block is None:
        route = first.route
        first = reshaped_for_fusing(first, followers, lambda more: size_pass(more, resources, route, None, None, peers))
    later = []
    for follower, grid, block in itertools.zip_longest(followers, grids[1:], blocks_of_followers(first, followers)):
        lined_up = size_pass(follower, resources, "read", block, None, peers) if block and not grid else None
        later.append(lined_up if lined_up and lined_up.fits else _size(design, follower, resources, grid))
    return [with_queued_writes(sizing) for sizing in (with_fused(first, later), *later)]


def _sized_like(like: Sizing, chain: Sequence[PlannedPass]) -> Sizing:
    """Give the first pass of a chain all the choices that were made for `like`, whose chain is alike."""
    first, *fused = (
        dataclasses.replace(chosen, index=own.index, array_pass=own.array_pass)
        for chosen, own in zip((like.planned, *like.planned.fused), chain)
    )
    return dataclasses.replace(like, planned=dataclasses.replace(first, fused=tuple(fused)))


def _fit_stages(design: Design, sized: dict[int, Sizing], resumed: bool) -> dict[int, Sizing]:
    """Fit the unlike passes of each stage together, so that they can share workers. Sizings are by the pass's index."""
    fitted = {}
    for indices in design.graph.stages:
        unlike = [sized[index] for index in indices if index in sized]
        for sizing in on_the_same_workers(unlike, [design.passes[index] for index in indices]):
            if not sizing.fits:
                raise memory_refusal(design, sizing, resumed)
            fitted[sizing.planned.index] = sizing
    return fitted


def _size_all(
    design: Design, resources: Resources, grids: Sequence[BlockGrid | None], resumed: bool
) -> tuple[Sizing, ...]:
    """Size every pass. Chains that are alike, as a plate's fields mostly are, copy the first one's sizings."""
    models: dict[Hashable, list[int]] = {}
    sized: dict[int, Sizing] = {}
    chains_with_models = []
    for indices in chains(design.graph):
        chain = [with_codec_routes(design, index, resources) for index in indices]
        own_grids = [grids[index] for index in indices]
        key: Hashable = design.graph.stage_of[indices[0]], *map(likeness, chain), *own_grids
        model = models.setdefault(key, indices)
        if model is indices:
            sized |= zip(indices, _size_chain(design, chain, resources, own_grids))
        chains_with_models.append((chain, model))
    if len(chains_with_models) > 1:
        sized = _fit_stages(design, sized, resumed)
    sizings = [
        _sized_like(sized[like], chain[position:])
        for chain, model in chains_with_models
        for position, like in enumerate(model)
    ]
    return tuple(sorted(sizings, key=lambda sizing: sizing.planned.index))


def make_plan(design: Design, resources: Resources, action: destination.Action, claim: ledger.Claim | None) -> Plan:
    """Fit a design to workers. If it continues a claim, the claim's grids are kept."""
    if isinstance(resources.device, Gpu) and resources.device_memory:
        share = resources.device_memory // (_GPU_MEMORY_FOR_SCRATCH * resources.threads)
        scratch = min(resources.device.scratch, share)
        resources = resources._replace(device=dataclasses.replace(resources.device, scratch=scratch))
    grids = (
        [BlockGrid.from_json(grid) if grid else None for grid in claim.grids] if claim else [None] * len(design.passes)
    )
    sizings = _size_all(design, resources, grids, resumed=claim is not None)
    done = len(ledger.read_progress(design.product.store, claim).done) if claim else 0
    return Plan(design, resources, sizings, action, done)


def look(design: Design, keep_finished: bool = False) -> tuple[destination.Action, ledger.Claim | None]:
    """Inspect the output path. Returns what a run would do there, and the claim that it would continue."""
    with destination.looking_at(design.product.store, design.job.where("output")):
        decision = design.destination.decide(keep_finished, thorough=False)
    return ("resume", decision.continued) if decision.continued else (decision.action, None)
