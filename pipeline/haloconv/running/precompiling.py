"""Starts to compile kernels that a worker would otherwise ask for only after its first block is computed."""

from __future__ import annotations

from haloconv.planning.planned_pass import PlannedPass
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.executor import bind
from haloconv_workers.steps.base import Slab


def bind_fused_passes(planned: PlannedPass, block: Region, runtime: Runtime) -> None:
    """Bind the passes that are fused to a block, such as a pyramid's levels, and run none of them.

    A GPU compiles a kernel in the background once it is bound, and so does that while the block is being read.
    """
    for member, own_block in zip(planned.members, planned.member_blocks(block)):
        for fused, region in member.fused_blocks(own_block):
            array_pass = fused.array_pass
            source = Slab.contiguous(array_pass.needs(region), array_pass.source.array.dtype)
            program, wanted = array_pass.program, array_pass.wanted(region)
            target = Slab(wanted, Layout.contiguous(program.result_shape(wanted.shape), program.output))
            bind(program, runtime, array_pass.source.shape, [source], target)
