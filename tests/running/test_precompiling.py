"""The kernels of a pyramid are asked for before the first block is read."""

import numpy as np
import pytest

import haloconv as hc
from haloconv.running.precompiling import bind_fused_passes
from tests.helpers import IDENTITY, job

pytestmark = pytest.mark.usefixtures("folder")


def test_the_levels_need_no_kernel_that_was_not_bound(emulator, monkeypatch):
    np.save("in.npy", np.ones((64, 64), np.uint16))
    sizing = hc.plan(job(IDENTITY, "in.npy", {"dtype": "uint16", "pyramid": 3, "chunks": 8})).sizings[0]
    block = sizing.grid.region(0)
    runtime = emulator()
    units = []
    monkeypatch.setattr(runtime, "launcher", lambda kernel, *_: units.append(kernel.unit) or (lambda *_: None))
    bind_fused_passes(sizing.planned, block, runtime)
    early = set(units)
    units.clear()
    for fused, region in sizing.planned.fused_blocks(block):
        needed = fused.array_pass.needs(region)
        source, result = (runtime.empty(own.shape, np.dtype(np.uint16)) for own in (needed, region))
        fused.array_pass.compute(runtime, [source], needed, region, result)
    assert units and set(units) == early
