import pytest

from haloconv_workers.cuda.pinned import PinnedPool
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
