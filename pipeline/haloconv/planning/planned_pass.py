"""A pass of the design, with the plan's choices about where its codecs run and what else its blocks make."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from haloconv.design.passes import Pass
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
    decoding: CodecRoute
    encoding: CodecRoute
    fused: tuple[PlannedPass, ...] = ()
    """Later passes that each block also computes, each from the result of the one before while that is in memory.

    Their sinks are then further sinks of this pass's blocks.
    """

    @property
    def has_gpu_codec(self) -> bool:
        return self.decoding.on_gpu or self.encoding.on_gpu

    def on_host(self, why: str) -> PlannedPass:
        """This pass with both of its codecs on the host. `why` explains the move."""
        return dataclasses.replace(self, decoding=self.decoding.on_host(why), encoding=self.encoding.on_host(why))

    @property
    def unit(self) -> Shape:
        """The smallest block, which covers whole objects of the pass's own array and of the fused passes' arrays."""
        target = self.array_pass.sink.array
        stored = target.objects
        whole = tuple(map(round_up, target.shape, stored))
        scale = (1,) * len(stored)
        for fused in self.fused:
            scale = tuple(k * reach.scale for k, reach in zip(scale, fused.array_pass.reaches))
            stored = tuple(min(n, math.lcm(a, b * k)) for n, a, b, k in zip(whole, stored, fused.unit, scale))
        return self.array_pass.sink.arrangement.covering(stored)

    def fused_blocks(self, block: Region) -> Iterator[tuple[PlannedPass, Region]]:
        """Each fused pass, with its block that is computed from this `block`."""
        region = self.array_pass.sink.arrangement.stored(block)
        for fused in self.fused:
            spans = zip(region.spans, fused.array_pass.reaches)
            region = Region.of([(a // reach.scale, ceil_div(b, reach.scale)) for (a, b), reach in spans])
            yield fused, region
