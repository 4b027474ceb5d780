from haloconv_workers.engines.cuda.pinned import PinnedPool
from tests.helpers import wait_for


def test_buffers_are_reused_once_returned_and_given_up_when_idle(monkeypatch):
    allocated, idle = [], []
    pool = PinnedPool(lambda nbytes: allocated.append(nbytes) or bytearray(nbytes), lambda: idle.append(True))
    view = pool.take(100)[:10]
    other = pool.take(100)
    del view
    assert (pool.take(60).size, allocated) == (60, [100, 100])
    pool.keep_at_most(99)
    assert (pool.take(60).size, allocated) == (60, [100, 100, 60])
    monkeypatch.setattr("haloconv_workers.engines.cuda.pinned._IDLE_SECONDS", 0)
    del other
    wait_for(lambda: idle)
    assert (pool.take(100).size, allocated) == (100, [100, 100, 60, 100])
