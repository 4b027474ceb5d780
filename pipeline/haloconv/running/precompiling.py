"""Keeps the time that a worker waits for its GPU's compilers short."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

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


class FirstBlockAlone:
    """Has a GPU's threads wait until one of them has computed a block.

    CuPy compiles a kernel on its first use, and does so once for every thread that asks before that is done.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._is_due = runtime.device.kind == "cuda"
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with self._lock:
            if self._is_due:
                self._is_due = False
                yield
                return
        yield
