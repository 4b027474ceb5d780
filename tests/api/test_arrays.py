"""What goes into the array functions, and what comes out."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import haloconv as hc
from haloconv_workers.runtimes import get_runtime
from tests import reference
from tests.conftest import HAS_GPU
from tests.helpers import wait_until_idle
from tests.reference import assert_close


@pytest.fixture
def case(rng):
    x, weights = rng.random((20, 30)), rng.random((3, 4))
    return x, weights, reference.convolve(x, weights)


def test_a_lazy_result_computes_nothing_until_asked(case):
    x, weights, _ = case

    def forbidden(*_, **__):
        raise AssertionError("computed")

    with dask.config.set(scheduler=forbidden):
        result = hc.convolve(da.from_array(x, 7), weights)
    assert isinstance(result, da.Array)
    assert any("overlap" in name for name in result.dask.layers)
    assert (
        result.name
        == hc.convolve(da.from_array(x, 7), weights.copy()).name
        != hc.convolve(da.from_array(x, 7), weights + 1).name
    )


@pytest.mark.parametrize("scheduler", ["sync", "threads", "processes", "distributed"])
def test_any_scheduler_computes_it(case, client, scheduler):
    x, weights, expected = case
    options = (
        {"scheduler": client}
        if scheduler == "distributed"
        else {"scheduler": scheduler, "num_workers": 1 + (scheduler == "threads")}
    )
    assert_close(hc.convolve(da.from_array(x, 10), weights).compute(**options), expected)


def test_a_zarr_array_is_lazy_and_its_names_count(rng):
    x, weights = rng.random((20, 30, 3)), rng.random((3, 4))
    result = hc.convolve(zarr.create_array({}, data=x, chunks=(8, 8, 1), dimension_names=list("yxc")), weights)
    assert result.chunksize == (8, 8, 1)
    assert_close(result.compute(), reference.convolve(x, weights, axes=(0, 1)))


@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
@pytest.mark.parametrize(
    "layout", [{"chunks": (5, 8, 7)}, {"chunks": (1, 9, 40)}, {"chunks": (2, 4, 4), "shards": (4, 8, 8)}]
)
def test_a_zarr_array_s_blocks_read_their_own_halos(rng, layout, mode):
    x, weights = rng.integers(0, 999, (13, 20, 23), np.uint16), rng.random((5, 4, 3))
    result = hc.convolve(zarr.create_array({}, data=x, **layout), weights, mode=mode)
    assert len(dict(result.dask)) <= 3 * result.npartitions
    assert_close(result.compute(), reference.convolve(x, weights, mode))


@pytest.mark.parametrize("scheduler", ["threads", "distributed"])
def test_a_zarr_array_is_read_anew_for_each_computation(case, client, tmp_path, scheduler):
    x, weights, expected = case
    stored = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(8, 8))
    result = hc.apply(stored, [{"bank": {"blurred": {"convolve": {"weights": weights}}, "same": {"compute": "x"}}}])
    for factor in (1, 2):
        stored[...] = factor * x
        found = result.compute(scheduler=client if scheduler == "distributed" else scheduler)
        assert_close(found, factor * np.stack([expected, x]))
        wait_until_idle(client)


@pytest.mark.parametrize("lazy", [False, True])
def test_xarray_in_gives_xarray_out(case, lazy):
    x, weights, expected = case
    array = xr.DataArray(x.T, {"x": ("x", np.arange(30) * 200.0, {"units": "nm"})}, ("x", "y"), "name", {"a": 1})
    result = hc.convolve(array.chunk(9) if lazy else array, weights, axes=["y", "x"])
    assert isinstance(result.data, da.Array) == lazy
    xr.testing.assert_identical(result.copy(data=array.data), array)
    assert_close(result.values.T, expected)
    assert_close(hc.gaussian_filter(array, {"x": "0.4um"}), hc.gaussian_filter(x.T, [2, 0]))


def test_a_prepared_chain_is_reused_and_fills_out(case, device):
    x, weights, expected = case
    op = hc.prepare([{"convolve": {"weights": weights}}], device=device)
    weights[:] = 0
    out = np.zeros((20, 60))
    assert op(x, out=out[:, ::2]).base is out
    assert_close(out[:, ::2], expected)
    assert_close(pickle.loads(pickle.dumps(op))(x.astype(np.float32)), expected)
    assert op(x, out=x) is x
    assert_close(x, expected)


def test_lists_and_empty_arrays():
    assert hc.correlate([1, 2, 3], [0, 0, 1]).tolist() == [2, 3, 3]
    assert hc.convolve(np.zeros((0, 4)), [1, 2]).shape == (0, 4)


def test_a_changed_file_of_weights_is_read_again(tmp_path):
    for value in (1, 2):
        np.save(tmp_path / "w.npy", [value])
        assert hc.convolve([1.0], str(tmp_path / "w.npy")) == [value]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: hc.convolve(x, [1], mode="edge"), "convolve, mode: expected 'reflect'"),
        (lambda x: hc.convolve(x, [1], axes=2), "convolve, axes: there is no axis 2"),
        (lambda x: hc.convolve(x, np.ones((2, 2)), axes=(1, -1)), "named twice"),
        (lambda x: hc.convolve(x, np.ones((2, 2, 2))), "has 2 dimensions"),
        (lambda x: hc.convolve(x, [[1, 2], [3, 5]], method="separable"), "product of 1-D kernels"),
        (lambda x: hc.convolve(x, [1], dtype="text"), "dtype: .* not an output dtype"),
        (lambda x: hc.convolve(x.astype(str), [1]), "can't be filtered"),
        (lambda x: hc.convolve(np.ma.array(x), [1]), "masked"),
        (lambda x: hc.gaussian_filter(np.ones((2,) * 4), 1), "Say which to filter with axes"),
        (lambda x: hc.prepare({"gaussian": {"sigma": 1}})(x, out=x.astype("f4")), "out: expected numpy float64"),
        (lambda x: hc.apply(x, [{"gaussian": {}}]), r"steps\[0\].gaussian.sigma: this key is required"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(hc.JobError, match=message):
        call(np.ones((4, 4)))


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_cuda_is_never_replaced_by_the_cpu():
    lazy = hc.convolve(da.ones(4), [1], device="cuda")
    for call in (lambda: hc.convolve([1.0], [1], device="cuda"), lazy.compute):
        with pytest.raises(hc.DeviceError, match=r"Install|pip install"):
            call()


@pytest.mark.parametrize("threads", ["3", "8"])
@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_several_cores_give_what_one_does(monkeypatch, rng, threads, mode):
    monkeypatch.setattr("haloconv.evaluating.blocking.LEAST_BLOCK", 500)
    x, flat = rng.integers(0, 99, (30, 41, 52), np.uint16), 1 + rng.random((41, 52), np.float32)
    filters = {
        "fft": {"convolve": {"weights": rng.random((3, 6, 5)), "mode": mode, "method": "fft"}},
        "direct": [{"compute": "x / flat"}, {"gaussian": {"sigma": 1, "mode": mode}}],
    }
    results = []
    for count in ("1", threads):
        monkeypatch.setenv("HALOCONV_THREADS", count)
        results.append(hc.apply(x, {"bank": filters}, device="cpu", extra_inputs={"flat": flat}))
        rounded = hc.apply(x, filters["fft"], device="cpu", dtype="uint16")
        assert np.abs(rounded - results[0][0]).max() < 0.51
    assert_close(*results)


def test_the_users_function_still_gets_the_whole_array(monkeypatch):
    monkeypatch.setenv("HALOCONV_THREADS", "4")
    x = np.arange(2.0**21).reshape(1024, -1)
    step = {"function": {"call": lambda block: block - block.mean(), "halo": 0}}
    np.testing.assert_array_equal(hc.apply(x, step, device="cpu"), x - x.mean())


def test_cores_are_shared_and_can_be_limited(monkeypatch, client):
    def count():
        from haloconv.evaluating.cores import free_cores

        with free_cores() as first, free_cores() as second:
            return first, second

    monkeypatch.setattr("dask.system.CPU_COUNT", 16)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert count() == (16, 1)
    assert client.submit(count).result() == (1, 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert count() == (4, 1)
    monkeypatch.setenv("HALOCONV_THREADS", "6")
    assert count() == (6, 1)
    monkeypatch.setenv("HALOCONV_THREADS", "all")
    with pytest.raises(hc.JobError, match="HALOCONV_THREADS"):
        count()


@pytest.mark.parametrize("kind", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_host_array_streams_through_the_gpu_in_pieces(request, monkeypatch, rng, kind, in_blocks):
    runtime = get_runtime("cuda") if kind == "cuda" else request.getfixturevalue("emulator")(multiprocessors=2)
    monkeypatch.setattr("haloconv.api.eager.get_runtime", lambda _: runtime)
    monkeypatch.setattr("haloconv_workers.cuda.streaming.PIECE_BYTES", 1000)
    monkeypatch.setenv("HALOCONV_THREADS", "3")
    if in_blocks:
        monkeypatch.setattr("haloconv.evaluating.blocking._CARD_SHARE", runtime.device.memory // 60_000)
    x, weights = rng.integers(0, 999, (70, 9, 90)).astype(">u2").transpose(1, 2, 0)[:, ::-1], rng.random((1, 4, 5))
    assert_close(hc.convolve(x, weights, mode="wrap", device="cuda"), reference.convolve(x, weights, "wrap"))
