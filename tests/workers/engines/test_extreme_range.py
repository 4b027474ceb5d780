"""An FFT's rounding stays out of the results, whatever the range of the values."""

import tracemalloc

import numpy as np
import pytest
import scipy.ndimage

import haloconv as hc
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.choice import offers
from haloconv_workers.engines.cpu import mending, vector_fft
from haloconv_workers.runtimes import get_runtime


def summed(x, weights):
    """The correlation as a plain sum in float64, whose errors are local."""
    x = np.pad(np.asarray(x, float), [(k // 2, k - 1 - k // 2) for k in weights.shape], "symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(x, np.subtract(x.shape, weights.shape) + 1)
    return sum(weights[index] * windows[index] for index in zip(*np.nonzero(weights)))


def assert_within_a_thousandth(actual, x, weights, typical=0.0):
    expected = summed(x, weights)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    size = np.maximum(summed(np.abs(x), np.abs(weights)), typical * np.abs(weights).sum())
    assert (np.abs(actual - expected) <= 1e-3 * size)[finite].all()


def scenes(rng, shape, dtype):
    """Pairs of an array and its typical value. Where that is 0, each result is judged by its own window alone."""
    most = np.finfo(dtype).max
    plain = rng.uniform(1, 2, shape)
    chance = rng.random(shape)
    point = chance == chance.max()
    half = np.indices(shape)[-1] > 0.4 * shape[-1]
    pairs = {
        "a bright point and a hole": (np.where(point, 1e12, np.where(chance == chance.min(), np.nan, plain)), 0),
        "one sentinel": (np.where(point, -most, plain), 0),
        "a region of sentinels": (np.where(half, -0.99 * most, plain), 0),
        "a crowded field": (rng.normal(size=shape) + (chance < 0.003) * 10 ** rng.uniform(0, 9, shape), 0.6),
        "a power law": (np.minimum(chance**-5, 1e30), 32),
        "thirty decades": (plain * np.logspace(-15, 15, shape[-1]), 0),
        "zeros beside a bright region": (np.where(half, 6e4, 0), 0),
    }
    return {name: (x.astype(dtype), typical) for name, (x, typical) in pairs.items()}


def fft_schemes(runtime, x, weights, others=()):
    """One scheme of each kind."""
    first, *others = (Stencil.correlation(w, range(x.ndim), [0] * x.ndim) for w in (weights, *others))
    layout = Layout.of(x)
    problem = Problem(first, Boundary.everywhere("reflect", x.ndim), layout, layout, (0,) * x.ndim, tuple(others))
    schemes = sorted(offers(runtime.device, problem, "fft"), key=lambda scheme: -scheme.seconds)
    return {scheme.detail.split()[0]: scheme for scheme in schemes}.values()


def check_every_scheme(runtime, rng, shape, size, dtype, chosen=None):
    weights = rng.normal(0.3, 1, size) * (rng.random(size) < 0.9)
    weights /= np.abs(weights).sum()
    cases = scenes(rng, shape, dtype)
    for scheme in fft_schemes(runtime, np.empty(shape, dtype), weights):
        correlate = scheme.bind(runtime)
        for name in chosen or cases:
            x, typical = cases[name]
            correlate(runtime.upload(x), out := runtime.xp.full(shape, np.nan, dtype))
            print(scheme.detail, name)
            assert_within_a_thousandth(runtime.download(out), x, weights, typical)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("shape", "size"), [((3000,), (90,)), ((130, 170), (11, 14)), ((20, 30, 50), (4, 5, 6))])
def test_every_fft_is_right_at_every_voxel(device, rng, monkeypatch, shape, size, dtype):
    monkeypatch.setattr(vector_fft, "_LEAST_VALUES", 1)
    check_every_scheme(get_runtime(device), rng, shape, size, dtype)


@pytest.mark.parametrize(
    ("shape", "size", "dtype"), [((60, 70), (7, 9), "f4"), ((9, 14, 30), (3, 4, 5), "f4"), ((60, 70), (7, 9), "f8")]
)
def test_the_emulated_kernels_are_right_at_every_voxel(emulator, rng, shape, size, dtype):
    chosen = ["a bright point and a hole", "a region of sentinels", "zeros beside a bright region"]
    check_every_scheme(emulator(multiprocessors=2), rng, shape, size, dtype, chosen)


def test_weights_with_long_tails_carry_a_sentinel_only_as_far_as_they_should(device, rng):
    x = rng.uniform(1, 2, (90, 110)).astype(np.float32)
    x[40, 50] = -3.4e38
    weights = np.exp(-np.square(np.indices((25, 25)) - 11.3).sum(0) / 4)
    assert_within_a_thousandth(hc.correlate(x, weights, method="fft", device=device), x, weights)


def test_filters_that_share_a_forward_transform(device, rng):
    runtime = get_runtime(device)
    x, _ = scenes(rng, (20, 30, 40), "f4")["one sentinel"]
    both = rng.random((4, 5, 6)) / 200, rng.normal(size=(4, 5, 6)) * 1e-9
    (scheme,) = fft_schemes(runtime, x, both[0], both[1:])
    scheme.bind(runtime)(runtime.upload(x), outs := [runtime.empty(x.shape, x.dtype) for _ in both])
    for out, weights in zip(outs, both):
        assert_within_a_thousandth(runtime.download(out), x, weights)


def test_a_range_that_arises_within_a_graph(device, rng):
    x, weights = rng.uniform(1, 2, (100, 120)).astype(np.float32), rng.random((41, 41))
    x[30, 40] = 1e-12
    steps = [{"compute": "1.5 / x"}, {"convolve": {"weights": weights[::-1, ::-1], "method": "fft"}}]
    assert_within_a_thousandth(hc.apply(x, steps, device=device), 1.5 / x, weights)


def test_values_that_are_nowhere_negative_have_a_root(device, rng):
    x = (rng.random((300, 400)) < 0.0003) * rng.uniform(1, 1000, (300, 400))
    steps = [{"convolve": {"weights": {"disk": 20}, "method": "fft"}}, {"compute": "sqrt(x)"}]
    result = hc.apply(x.astype(np.float32), steps, device=device)
    assert np.isfinite(result).all()
    assert not result[scipy.ndimage.distance_transform_edt(x == 0) > 22].any()


@pytest.mark.parametrize(("bright", "min_weight"), [(1e10, 0.01), (700, 0.01), (1, 1e-7)])
def test_a_mean_across_holes(device, rng, bright, min_weight):
    x = rng.uniform(1, 2, (100, 120)).astype(np.float32)
    x[:, 70:] *= bright
    x[20:80, 10:50] = np.nan
    weights = np.exp(-np.square(np.indices((21, 21)) - 9.7).sum(0) / 9)
    weights /= weights.sum()
    step = {"weights": weights[::-1, ::-1], "method": "fft", "nan": "interpolate", "min_weight": min_weight}
    result = hc.apply(x, {"convolve": step}, device=device)
    share = summed(~np.isnan(x), weights)
    kept = share > 1.1 * min_weight
    np.testing.assert_allclose(result[kept], summed(np.nan_to_num(x), weights)[kept] / share[kept], 1e-3)
    assert np.isnan(result[share < 0.4 * min_weight]).all()


@pytest.mark.parametrize("kind", ["richardson_lucy", "deconvolve"])
@pytest.mark.parametrize(("shape", "size"), [((80, 90), (5, 7)), ((14, 30, 50), (3, 4, 5))])
def test_a_hot_pixel_leaves_the_rest_of_a_deconvolution_alone(device, rng, kind, shape, size):
    x, psf = rng.uniform(1, 2, shape).astype(np.float32), rng.random(size) + 0.5
    x[(8,) * len(shape)] = 1e10
    by_fft, directly = (
        hc.apply(x, {kind: {"psf": psf, "iterations": 3, "method": method}}, device=device)
        for method in ("fft", "direct")
    )
    np.testing.assert_allclose(by_fft, directly, 3e-3, 3e-3)


@pytest.mark.parametrize(("shape", "size"), [((40, 50), (5, 7)), ((10, 14, 24), (3, 4, 5))])
def test_emulated_kernels_mend_before_they_apply_a_formula(emulator, rng, monkeypatch, shape, size):
    x, psf = rng.uniform(1, 2, shape).astype(np.float32), rng.random(size) + 0.5
    x[(2,) * len(shape)] = 1e10
    step = {"psf": psf, "iterations": 2}
    directly = hc.apply(x, {"deconvolve": step | {"method": "direct"}}, device="cpu")
    runtime = emulator(multiprocessors=2)
    monkeypatch.setattr("haloconv.api.eager.get_runtime", lambda _: runtime)
    by_fft = hc.apply(x, {"deconvolve": step | {"method": "block_fft"}}, device="cuda")
    np.testing.assert_allclose(by_fft, directly, 3e-3, 3e-3)


def test_ordinary_data_are_transformed_once(rng, monkeypatch):
    monkeypatch.delattr(mending._Tile, "_transform_in_bands")
    wave = np.sin(np.arange(300)[:, None] / 40 + np.arange(400) / 70)
    for x in (wave, rng.normal(size=wave.shape), rng.poisson(0.05, wave.shape), rng.random(wave.shape)):
        assert np.isfinite(hc.convolve(x.astype(np.float32), rng.random((21, 21)), method="fft", device="cpu")).all()


@pytest.mark.parametrize("sigma", [0.3, 4])
def test_every_contrast_around_the_threshold(device, rng, monkeypatch, sigma):
    monkeypatch.setattr(vector_fft, "_LEAST_VALUES", 1)
    runtime = get_runtime(device)
    plain = rng.uniform(1, 1.1, (90, 120)).astype(np.float32)
    weights = np.exp(-np.square(np.indices((9, 11)) - 4.2).sum(0) / (2 * sigma**2))
    rows, columns = np.indices(plain.shape)
    for scheme in fft_schemes(runtime, plain, weights):
        correlate = scheme.bind(runtime)
        for bright in ((rows == 30) & (columns == 47), columns > 50, columns % 32 == 0, rows == 7):
            for contrast in np.geomspace(500, 1e6, 7, dtype=np.float32):
                x = np.where(bright, contrast, plain)
                correlate(runtime.upload(x), out := runtime.empty(x.shape, x.dtype))
                assert_within_a_thousandth(runtime.download(out), x, weights)


@pytest.mark.parametrize(("shape", "size"), [((600, 600), (301, 301)), ((60, 90, 90), (21, 21, 21))])
def test_mending_keeps_within_the_estimated_memory(rng, shape, size):
    runtime = get_runtime("cpu")
    x, _ = scenes(rng, shape, "f4")["a region of sentinels"]
    x.flat[0] = np.nan
    out = np.empty_like(x)
    for scheme in fft_schemes(runtime, x, rng.normal(size=size) * 1e-6):
        correlate = scheme.bind(runtime)
        correlate(np.ones_like(x), out)
        tracemalloc.start()
        correlate(x, out)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak <= scheme.scratch + scheme.spectra
