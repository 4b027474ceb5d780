"""Several cores on one block."""

import threading

import numpy as np
import pytest

import haloconv as hc
from haloconv_workers.cpu import helpers
from haloconv_workers.cpu.helpers import HELPER_BYTES, share_out, using_cores


@pytest.mark.parametrize(("scratch", "threads"), [(0, 5), (2 * HELPER_BYTES, 3), (5 * HELPER_BYTES, 1)])
def test_each_part_is_done_once_by_as_many_threads_as_memory_allows(scratch, threads):
    done, calls, together = [], [], threading.Barrier(threads)

    def work(parts):
        calls.append(together.wait(30))
        done.extend(parts)

    with using_cores(lambda: 5):
        share_out(work, range(100), scratch)
    assert (len(calls), sorted(done)) == (threads, list(range(100)))


def test_a_helper_s_error_reaches_the_caller():
    caller, together = threading.current_thread(), threading.Barrier(2)

    def work(parts):
        together.wait(30)
        if threading.current_thread() is not caller:
            raise MemoryError

    with using_cores(lambda: 2), pytest.raises(MemoryError):
        share_out(work, range(2))


@pytest.mark.parametrize(
    ("shape", "psf_shape", "is_separable"),
    [((40, 90, 100), (9, 11, 11), False), ((20, 170, 160), (5, 5, 5), True), ((1100, 1000), (21, 21), False)],
)
def test_an_array_s_deconvolution_uses_all_cores_and_is_the_same_on_one(
    rng, monkeypatch, shape, psf_shape, is_separable
):
    x = rng.poisson(50, shape).astype(np.uint16)
    psf = np.ones(psf_shape) if is_separable else rng.random(psf_shape)
    pool, asked, results = helpers._pool, [], []
    monkeypatch.setattr(helpers, "_pool", lambda process: asked.append(process) or pool(process))
    for cores in (1, 4):
        assert not asked
        monkeypatch.setenv("HALOCONV_THREADS", str(cores))
        results.append(hc.apply(x, [{"deconvolve": {"psf": psf, "iterations": 2}}], device="cpu"))
    assert asked
    np.testing.assert_array_equal(*results)
