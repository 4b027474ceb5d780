"""What only a real GPU can show: CuPy arrays, streams, caches and memory."""

import concurrent.futures

import dask.array as da
import numpy as np
import pytest

import haloconv as hc
from haloconv_workers.runtimes import get_runtime
from tests import reference
from tests.reference import assert_close

pytestmark = pytest.mark.gpu

METHODS = ["direct", "separable", "patch_fft", "block_fft"]


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


def outer(rng, rows=4, columns=7):
    return np.outer(rng.random(rows) + 0.1, rng.random(columns) + 0.1)


@pytest.mark.parametrize("method", METHODS)
def test_views_of_cupy_arrays(cp, rng, method):
    x, weights = cp.asarray(rng.random((71, 150), np.float32)), outer(rng)
    for view in (x, x.T, x[::-1, ::-1], x[1:, 1:], x[::2, 1::3], x.ravel()[1:10501].reshape(70, 150)):
        result = hc.convolve(view, cp.asarray(weights), method=method)
        assert isinstance(result, cp.ndarray)
        assert_close(result.get(), reference.convolve(view.get(), weights))


@pytest.mark.parametrize("method", METHODS)
def test_out_may_be_a_view_or_the_input(cp, rng, method):
    host, weights = rng.random((300, 400), np.float32), outer(rng)
    op, x, expected = (
        hc.prepare({"convolve": {"weights": weights, "method": method}}),
        cp.asarray(host),
        reference.convolve(host, weights),
    )
    canvas = cp.full((302, 803), 7, np.float32)
    op(x, out=canvas[1:-1, 1:-2:2])
    assert_close(canvas[1:-1, 1:-2:2].get(), expected)
    assert int((canvas != 7).sum()) == x.size
    assert op(x, out=x) is x
    assert_close(x.get(), expected)


@pytest.mark.parametrize("method", METHODS)
def test_streams_with_different_weights_do_not_race(cp, rng, method):
    host = rng.random((1500, 1500), np.float32)
    x, all_weights = cp.asarray(host), [outer(rng) for _ in range(4)]
    cp.cuda.Device().synchronize()

    def work(weights):
        with cp.cuda.Stream(non_blocking=True):
            # The input is itself still being made on this stream when the filter is queued.
            results = [hc.convolve(x * 2, weights, method=method) for _ in range(20)]
            return [result.get() for result in results]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for weights, results in zip(all_weights, pool.map(work, all_weights)):
            assert_close(results[0], 2 * reference.convolve(host, weights))
            assert all(np.array_equal(result, results[0]) for result in results)


def test_a_second_block_builds_and_compiles_nothing(rng):
    runtime, weights = get_runtime("cuda"), rng.random((21, 23))
    blocks = rng.random((2, 700, 900), np.float32)
    hc.convolve(blocks[0], weights, method="patch_fft")
    before = runtime.counters()
    hc.correlate(blocks[1], weights[::-1, ::-1], method="patch_fft")
    change = {name: count - before[name] for name, count in runtime.counters().items()}
    assert change["plan_hits"] >= 1
    assert change["spectrum_hits"] == 1
    assert change["plan_misses"] == change["spectrum_misses"] == change["kernels_loaded"] == 0


def test_the_plan_cache_keeps_to_its_limit(rng, monkeypatch):
    plans, weights = get_runtime("cuda").plans, rng.random((21, 23))
    plans.clear()
    monkeypatch.setattr(plans, "limit", 8 << 20)
    for rows in range(200, 700, 100):
        x = rng.random((rows, 500), np.float32)
        assert_close(hc.convolve(x, weights, method="patch_fft"), reference.convolve(x, weights))
        assert 0 < plans.weight <= plans.limit


def test_dask_arrays_of_cupy_blocks_stay_on_the_gpu(cp, rng):
    x, weights = rng.random((70, 150), np.float32), outer(rng)
    result = hc.convolve(da.from_array(cp.asarray(x), (30, 50), asarray=False), weights, mode="wrap").compute()
    assert_close(result.get(), reference.convolve(x, weights, "wrap"))


def test_a_cupy_array_is_never_filtered_on_the_cpu(cp):
    with pytest.raises(hc.JobError, match="never leaves"):
        hc.convolve(cp.ones(4), [1, 2], device="cpu")


def test_a_host_array_too_large_for_the_card_goes_in_blocks(rng, monkeypatch):
    monkeypatch.setattr("haloconv.evaluating.blocking._CARD_SHARE", get_runtime("cuda").device.memory // 20_000)
    x, weights = rng.random((140, 150), np.float32), outer(rng)
    assert_close(hc.convolve(x, weights, mode="wrap", device="cuda"), reference.convolve(x, weights, "wrap"))


@pytest.mark.parametrize(
    ("shape", "size", "method"),
    [*(((46400, 46400), (4, 7), method) for method in METHODS), ((2**31 + 999,), (6,), "direct"),
     ((2**31 + 999,), (6,), "fft"), ((1300, 1300, 1300), (3, 4, 5), "block_fft")],
)  # fmt: skip
def test_more_than_two_to_the_31_elements(cp, rng, shape, size, method):
    if cp.cuda.Device().mem_info[0] < 20 << 30:
        pytest.skip("needs 20 GB of free GPU memory")
    x, weights = cp.zeros(shape, np.uint8), outer(rng) if len(shape) == 2 else rng.random(size)
    corner, inner = (slice(-40, None),) * len(shape), (slice(-30, None),) * len(shape)
    x[corner] = cp.asarray(rng.integers(0, 256, (40,) * len(shape), np.uint8))
    result = hc.convolve(x, weights, method=method)
    assert_close(result[inner].get(), reference.convolve(x[corner].get(), weights)[inner])
    del x, result
    cp.get_default_memory_pool().free_all_blocks()
