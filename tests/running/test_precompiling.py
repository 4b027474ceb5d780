"""A worker asks for kernels early, and for each only once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import haloconv as hc
from haloconv.running.precompiling import FirstBlockAlone, bind_fused_passes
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


def test_a_gpu_computes_its_first_block_alone_and_later_ones_together(emulator):
    first_alone = FirstBlockAlone(emulator())
    events = []
    together = threading.Barrier(3)

    def compute(_):
        with first_alone.computing():
            is_first = not events
            events.append("begin")
            if is_first:
                threading.Event().wait(0.05)
            else:
                together.wait(60)
            events.append("end")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compute, range(4)))
    assert events == ["begin", "end", *["begin"] * 3, *["end"] * 3]
