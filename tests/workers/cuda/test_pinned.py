import numpy as np
import pytest

from haloconv_workers.cuda.pinned import PinnedPool, Pinning
from tests.helpers import wait_for


@pytest.fixture
def allocated():
    return []


@pytest.fixture
def idle():
    return []


@pytest.fixture
def pool(allocated, idle):
    return PinnedPool(lambda nbytes: allocated.append(nbytes) or bytearray(nbytes), lambda: idle.append(True))


def test_buffers_are_reused_once_returned_and_given_up_when_idle(pool, allocated, idle, monkeypatch):
    pool.keep_at_most(200)
    view = pool.take(100)[:10]
    other = pool.take(100)
    del view
    assert (pool.take(97).size, allocated) == (97, [100, 100])
    pool.keep_at_most(150)
    assert (pool.take(97).size, allocated) == (97, [100, 100, 97])
    monkeypatch.setattr("haloconv_workers.cuda.pinned._IDLE_SECONDS", 0)
    del other
    wait_for(lambda: idle)
    assert (pool.take(100).size, allocated) == (100, [100, 100, 97, 100])


def test_new_small_buffers_don_t_push_out_the_large_ones_that_a_run_needs(pool, allocated):
    def run(sizes):
        allocated.clear()
        pool.keep_at_most(sum(sizes))
        held = [pool.take(size) for size in sizes]
        assert [buffer.size for buffer in held] == sizes
        return allocated

    run([10] * 8 + [200] * 3)
    assert run([30] * 8 + [200] * 3) == [30] * 8
    assert run([30] * 8 + [200] * 3) == []


def test_memory_that_can_t_be_pinned_is_given_as_pageable_and_counted():
    def pin(nbytes):
        if nbytes > 100:
            raise OverflowError("cudaErrorMemoryAllocation: out of memory")
        return bytearray(nbytes)

    pinning = Pinning(OverflowError)
    pool = PinnedPool(lambda nbytes: pinning.allocate(pin, nbytes), lambda: None)
    small, large = pool.take(100), pool.take(1000)
    large[...] = 7
    assert (small.size, large.sum(), pinning.refused) == (100, 7000, 1)


@pytest.mark.gpu
def test_a_gpu_that_can_pin_nothing_gives_the_same_values(rng, monkeypatch):
    from haloconv_workers.cuda import card

    def refuse(_):
        raise card.CudaRuntimeError(2)

    monkeypatch.setattr(card, "_pin", refuse)
    monkeypatch.setattr(card.cupy.cuda, "alloc_pinned_memory", refuse)
    runtime = card.CardRuntime(card.current_index())
    values = rng.random(5 << 20, np.float32)
    out = runtime.host_buffer(values.nbytes).view(np.float32)
    with runtime.own_stream():
        runtime.stream_out(runtime.stream_in(values, 2) * 2, out, 2)
    np.testing.assert_array_equal(out, values * 2)
    assert runtime.counters()["buffers_not_pinned"] > 0
