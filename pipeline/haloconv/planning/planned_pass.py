"""A pass of the design, with the plan's choices about where its codecs run and what else its blocks make."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from haloconv.design.graph import FromJob, Origin
from haloconv.design.passes import Pass
from haloconv.planning.joint import JointComputation
from haloconv_workers.core.region import Region, Shape, ceil_div, round_up


class CodecRoute(NamedTuple):
    """Where the chunks of one array are decoded or encoded, and why."""

    on_gpu: bool = False
    reason: str = ""
    by_chunk: bool = False
    """True if whole chunks are copied to or from the GPU, and the GPU assembles or cuts up the block.

    That is always so if `on_gpu`.
    """

    def on_host(self, why: str) -> CodecRoute:
        """The route that asks nothing of a GPU. `why` explains it if the codec has to move."""
        return CodecRoute(False, why if self.on_gpu else self.reason)


@dataclass(frozen=True)
class PlannedPass:
    """How workers run one pass. The pass itself is the design's own, and no plan changes it."""

    index: int
    """The position of the pass among the design's passes."""
    array_pass: Pass
    origins: tuple[Origin, ...]
    """The origin of each of the pass's inputs."""
    decoding: CodecRoute
    encoding: CodecRoute
    fused: tuple[PlannedPass, ...] = ()
    """Later passes that each block also computes, each from the result of the one before while that is in memory.

    Their sinks are then further sinks of this pass's blocks.
    """
    siblings: tuple[PlannedPass, ...] = ()
    """Passes of the same stage that each block also computes, from the same reading. They may have fused passes too."""
    ratios: tuple[Fraction, ...] = ()
    """For a sibling: the size of its voxels along each axis, in voxels of the pass that leads it."""

    @property
    def members(self) -> tuple[PlannedPass, ...]:
        """The pass itself, and then its siblings."""
        return self, *self.siblings

    @property
    def companions(self) -> list[PlannedPass]:
        """All other passes that its blocks compute: its siblings, and the passes that are fused to any member."""
        return [*self.siblings, *(fused for member in self.members for fused in member.fused)]

    @functools.cached_property
    def joint(self) -> JointComputation:
        return JointComputation(
            [member.array_pass for member in self.members], [member.origins for member in self.members]
        )

    @property
    def has_gpu_codec(self) -> bool:
        return self.decoding.on_gpu or self.encoding.on_gpu

    def on_host(self, why: str) -> PlannedPass:
        """This pass with both of its codecs on the host. `why` explains the move."""
        moved = self.with_encoding(self.encoding.on_host(why))
        return dataclasses.replace(moved, decoding=self.decoding.on_host(why))

    def with_encoding(self, encoding: CodecRoute) -> PlannedPass:
        """This pass and its siblings with another route for their results."""
        siblings = tuple(sibling.with_encoding(encoding) for sibling in self.siblings)
        return dataclasses.replace(self, encoding=encoding, siblings=siblings)

    @property
    def reads_input(self) -> bool:
        """True if the pass's source is the job's input, and its steps use it."""
        return isinstance(self.origins[0], FromJob) and self.joint.reads_source

    @property
    def unit(self) -> Shape:
        """The smallest block that covers whole objects of the pass's own sink, and of all its companions' sinks."""
        target = self.array_pass.sink.array
        stored = target.objects
        whole = tuple(map(round_up, target.shape, stored))
        scale = (1,) * len(stored)
        for fused in self.fused:
            scale = tuple(k * reach.scale for k, reach in zip(scale, fused.array_pass.reaches))
            stored = tuple(min(n, math.lcm(a, b * k)) for n, a, b, k in zip(whole, stored, fused.unit, scale))
        unit = list(self.array_pass.sink.arrangement.covering(stored))
        whole = tuple(map(round_up, self.array_pass.shape, unit))
        for sibling in self.siblings:
            for axis, (size, length, ratio) in enumerate(zip(sibling.unit, sibling.array_pass.shape, sibling.ratios)):
                needed = whole[axis] if size >= length else (size * ratio).numerator
                unit[axis] = min(whole[axis], math.lcm(unit[axis], needed))
        return tuple(unit)

    def member_blocks(self, block: Region) -> list[Region]:
        """The block itself, and then the block that it covers of each sibling."""
        blocks = [block]
        for sibling in self.siblings:
            axes = zip(block.spans, self.array_pass.shape, sibling.array_pass.shape, sibling.ratios)
            spans = [(a // ratio, own if b >= length else b // ratio) for (a, b), length, own, ratio in axes]
            blocks.append(Region.of(spans))
        return blocks

    def all_blocks(self, block: Region) -> Iterator[tuple[PlannedPass, Region]]:
        """Every pass that a block computes, with its own block. Each member is followed by its fused passes."""
        for member, own in zip(self.members, self.member_blocks(block)):
            yield member, own
            yield from member.fused_blocks(own)

    def fused_blocks(self, block: Region) -> Iterator[tuple[PlannedPass, Region]]:
        """Each fused pass, with its block that is computed from this `block`."""
        region = self.array_pass.sink.arrangement.stored(block)
        for fused in self.fused:
            spans = zip(region.spans, fused.array_pass.reaches)
            region = Region.of([(a // reach.scale, ceil_div(b, reach.scale)) for (a, b), reach in spans])
            yield fused, region
