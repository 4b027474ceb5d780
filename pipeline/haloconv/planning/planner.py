"""Plans a job for given workers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence

from haloconv.axes.per_axis import line_up
from haloconv.cluster.resources import Resources
from haloconv.design.design import Design
from haloconv.design.graph import FromJob
from haloconv.planning.candidate import HaloRoute
from haloconv.planning.codec_routes import with_codec_routes
from haloconv.planning.costliest import likeness
from haloconv.planning.fusing import blocks_of_followers, chains, reshaped_for_fusing, with_fused
from haloconv.planning.grid import BlockGrid
from haloconv.planning.plan import Plan
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.refusals import memory_refusal
from haloconv.planning.search import size_pass
from haloconv.planning.shared_workers import on_the_same_workers, with_spare_memory
from haloconv.planning.siblings import families, joined_sizing, sibling_sizings
from haloconv.planning.sizing import Sizing
from haloconv.planning.small_gpus import with_overlapping_blocks
from haloconv.publishing import destination, ledger
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.errors import JobError, located
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.region import Shape, ceil_div

Chain = Sequence[PlannedPass]
"""A pass, and then the passes that could be fused to it."""

_GPU_MEMORY_FOR_SCRATCH = 8
"""A GPU worker has at least this many times the scratch memory of all its threads."""


def _asked_block(design: Design, planned: PlannedPass) -> Shape | None:
    """The block that run.block gives a pass. If the pass bins its source, run.block counts the source's voxels."""
    job = design.job
    axes = design.product.dataset.images[0].axes
    if job.run.block is None:
        return None
    with located(job.where("run.block")):
        sizes = line_up(axes, range(len(axes)), job.run.block, 1)
    if isinstance(job.run.block, int):
        sizes = [size if axis.kind == "space" else 1 for size, axis in zip(sizes, axes)]
    return tuple(ceil_div(size, reach.scale) for size, reach in zip(sizes, planned.array_pass.reaches))


def _check_overlap(design: Design) -> None:
    """Refuse `halos: overlap` unless each image is read by one pass, which stays on the image's grid."""
    graph = design.graph
    readers = [index for index, origins in enumerate(graph.origins) if any(isinstance(o, FromJob) for o in origins)]
    passes = [graph.passes[index] for index in readers]
    keeps_grid = all(
        array_pass.grid == GridMap.identity(array_pass.source.shape)
        and all(reach.is_exact for reach in array_pass.reaches)
        and not any(array_pass.program.input_grids)
        and not array_pass.has_constant_regions
        for array_pass in passes
    )
    if not keeps_grid or len(readers) > len(design.product.dataset.images):
        raise JobError(
            "map_overlap serves only jobs that make one array on the input's grid, in one pass and without where.",
            "Leave halos out, or use halos: read.",
            design.job.where("run.halos"),
        )


def _too_thin(sizing: Sizing) -> bool:
    """True if a block is thinner than the halo, which map_overlap can't handle."""
    grid = sizing.grid
    return any(count > 1 and n < r.halo for count, n, r in zip(grid.counts, grid.block, sizing.array_pass.reaches))


class _Sizer:
    """Sizes the passes of one design for given workers. `grids` has each pass's grid, if a ledger fixes it."""

    def __init__(self, design: Design, resources: Resources, grids: Sequence[BlockGrid | None]) -> None:
        self._design = design
        self._resources = resources
        self._grids = grids
        self._concurrent_passes = len(design.product.dataset.images)

    def _smallest_or_best(self, planned: PlannedPass, block: Shape | None) -> Sizing:
        """The best sizing, or else the smallest. The codec routes stay, unless only the host has room for chunks."""
        job = self._design.job
        is_in_first_stage = self._design.graph.stage_of[planned.index] == 0
        route: HaloRoute = "overlap" if job.run.halos == "overlap" and is_in_first_stage else "read"
        if route == "overlap":
            decoding = planned.decoding.on_host("map_overlap exchanges decoded values")
            planned = dataclasses.replace(planned, decoding=decoding)

        def size(planned: PlannedPass, resources: Resources) -> Sizing:
            with located(job.where("steps")):
                return size_pass(planned, resources, route, block, self._grids[planned.index], self._concurrent_passes)

        sizing = size(planned, self._resources)
        insists_on_gpu = job.run.codecs == "gpu" and planned.has_gpu_codec
        crowded = not sizing.fits and not insists_on_gpu
        moves_chunks = planned.decoding.by_chunk or planned.encoding.by_chunk
        if moves_chunks and (crowded or sizing.too_long_for_chunk_kernels):
            why = "the GPU's codecs would not fit in memory" if crowded else "a block has over 2^31 values"
            return self._smallest_or_best(planned.on_host(why), block)
        return with_overlapping_blocks(sizing, size) if moves_chunks and not insists_on_gpu else sizing

    def _size(self, planned: PlannedPass, block: Shape | None = None) -> Sizing:
        """Size a pass, or refuse it."""
        sizing = self._smallest_or_best(planned, block)
        if sizing.halo_route == "overlap" and _too_thin(sizing):
            cause = "the unfinished output's blocks are thinner than the halo."
            raise JobError(cause, "Use halos: read.", self._design.job.where("run.halos"))
        if not sizing.fits:
            raise memory_refusal(self._design, sizing, self._grids[planned.index] is not None)
        return sizing

    def _with_followers(self, first: Sizing, followers: Sequence[PlannedPass]) -> list[Sizing]:
        """Size the followers of a pass, and fuse those that line up with its blocks. The pass comes first."""
        later = []
        for follower, block in itertools.zip_longest(followers, blocks_of_followers(first, followers)):
            may_line_up = block and not self._grids[follower.index]
            lined_up = (
                size_pass(follower, self._resources, "read", block, None, self._concurrent_passes)
                if may_line_up
                else None
            )
            later.append(lined_up if lined_up and lined_up.fits else self._size(follower))
        return [with_fused(first, later), *later]

    def _leader(self, chain: Chain, others: Sequence[Chain]) -> tuple[Sizing, list[Chain]]:
        """Size the first pass of a chain, with the first passes of other chains as its siblings. Returns those too."""
        block = _asked_block(self._design, chain[0])
        leader = self._size(chain[0], block)
        joined = []
        for other in others:
            grid = self._grids[other[0].index]
            if more := joined_sizing(leader, other[0], grid, lambda planned: self._smallest_or_best(planned, block)):
                leader = more
                joined.append(other)
        has_fixed_grids = any(self._grids[member.index] for member in leader.planned.members)
        if block is None and not has_fixed_grids:
            route = leader.halo_route
            leader = reshaped_for_fusing(
                leader,
                chain[1:],
                lambda planned: size_pass(planned, self._resources, route, None, None, self._concurrent_passes),
            )
        return leader, joined

    def size_family(self, family: Sequence[Chain]) -> list[Sizing]:
        """Size all passes of chains that read one source, with as few readings of that source as pay."""
        sizings = []
        waiting = list(family)
        while waiting:
            chain, *others = waiting
            leader, joined = self._leader(chain, others)
            waiting = [other for other in others if not any(other is taken for taken in joined)]
            leader, *later = self._with_followers(leader, chain[1:])
            sizings += later
            alone = sibling_sizings(leader, [self._grids[other[0].index] for other in joined])
            for position, (plain, other) in enumerate(zip(alone, joined)):
                sibling, *later = self._with_followers(plain, other[1:])
                siblings = list(leader.planned.siblings)
                siblings[position] = sibling.planned
                more = dataclasses.replace(leader, planned=dataclasses.replace(leader.planned, siblings=(*siblings,)))
                leader = more if more.fits else leader
                sizings += [sibling if more.fits else plain, *later]
            sizings.append(leader)
        return [with_spare_memory(sizing, self._concurrent_passes) for sizing in sizings]


def _like(chosen: PlannedPass, twins: Mapping[int, PlannedPass]) -> PlannedPass:
    """Carry the choices for one pass over to a pass that is alike. `twins` has the latter, by the former's index."""
    own = twins[chosen.index]
    return dataclasses.replace(
        chosen,
        index=own.index,
        array_pass=own.array_pass,
        origins=own.origins,
        fused=tuple(_like(fused, twins) for fused in chosen.fused),
        siblings=tuple(_like(sibling, twins) for sibling in chosen.siblings),
    )


def _fit_stages(design: Design, sized: dict[int, Sizing], resumed: bool) -> dict[int, Sizing]:
    """Fit the unlike passes of each stage together, so that they can share workers. Sizings are by the pass's index."""
    fitted = {}
    for indices in design.graph.stages:
        unlike = [sized[index] for index in indices if index in sized]
        passes = [design.passes[index] for index in indices]
        for sizing in on_the_same_workers(unlike, passes, len(design.product.dataset.images)):
            if not sizing.fits:
                raise memory_refusal(design, sizing, resumed)
            fitted[sizing.planned.index] = sizing
    return fitted


def _size_all(
    design: Design, resources: Resources, grids: Sequence[BlockGrid | None], resumed: bool
) -> tuple[Sizing, ...]:
    """Size every pass. Families that are alike, as a plate's fields mostly are, copy the first one's sizings."""
    sizer = _Sizer(design, resources, grids)
    all_chains = chains(design.graph)
    models: dict[Hashable, list[int]] = {}
    sized: dict[int, Sizing] = {}
    twins_by_family = []
    for indices in families(design.graph, all_chains):
        family = [[with_codec_routes(design, index, resources) for index in chain] for chain in indices]
        passes = list(itertools.chain(*family))
        kinds = tuple(tuple((likeness(planned), grids[planned.index]) for planned in chain) for chain in family)
        key = design.graph.stage_of[indices[0][0]], kinds
        if key not in models:
            models[key] = [planned.index for planned in passes]
            sized |= {sizing.planned.index: sizing for sizing in sizer.size_family(family)}
        twins_by_family.append(dict(zip(models[key], passes)))
    if len(all_chains) > 1:
        sized = _fit_stages(design, sized, resumed)
    sizings = [
        dataclasses.replace(sized[index], planned=_like(sized[index].planned, twins))
        for twins in twins_by_family
        for index in twins
    ]
    return tuple(sorted(sizings, key=lambda sizing: sizing.planned.index))


def make_plan(design: Design, resources: Resources, action: destination.Action, claim: ledger.Claim | None) -> Plan:
    """Fit a design to workers. If it continues a claim, the claim's grids are kept."""
    if design.job.run.halos == "overlap":
        _check_overlap(design)
    if isinstance(resources.device, Gpu) and resources.device_memory:
        share = resources.device_memory // (_GPU_MEMORY_FOR_SCRATCH * resources.threads)
        scratch = min(resources.device.scratch, share)
        resources = resources._replace(device=dataclasses.replace(resources.device, scratch=scratch))
    grids = [BlockGrid.from_json(grid) if grid else None for grid in (claim.grids if claim else ())]
    grids += [None] * (len(design.passes) - len(grids))
    sizings = _size_all(design, resources, grids, resumed=claim is not None)
    done = len(ledger.read_progress(design.product.store, claim).done) if claim else 0
    return Plan(design, resources, sizings, action, done)


def look(design: Design, keep_finished: bool = False) -> tuple[destination.Action, ledger.Claim | None]:
    """Inspect the output path. Returns what a run would do there, and the claim that it would continue."""
    with destination.looking_at(design.product.store, design.job.where("output")):
        decision = design.destination.decide(keep_finished, thorough=False)
    return ("resume", decision.continued) if decision.continued else (decision.action, None)
