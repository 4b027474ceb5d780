"""Banded matrices on tensor cores keep float32's accuracy at every voxel, whatever lies beside it."""

import dataclasses
import functools

import numpy as np
import pytest

import haloconv as hc
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.choice import choose, offers
from haloconv_workers.engines.cuda.tensor import MOST_TAPS
from haloconv_workers.runtimes import get_runtime
from tests.emulator import H100
from tests.workers.engines.test_extreme_range import scenes
from tests.workers.engines.test_kernels import CARDS, Recorder

TOLERANCE = 5e-6
"""The error at a voxel, as a share of the result with absolute weights and values there."""
FLOAT = np.dtype("f4")


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def runtime(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulator")(multiprocessors=1)
    if get_runtime("cuda").device.capability not in (80, 90, 100):
        pytest.skip("this GPU doesn't use its tensor cores")
    return get_runtime("cuda")


def separable(source, factors, mode="reflect", cval=0.0):
    """The problem of filtering an array with one factor for each axis. A factor of [1] leaves its axis alone."""
    ndim = len(source.shape)
    stencil = Stencil.product([np.asarray(factor, float) for factor in factors], range(ndim), [0] * ndim)
    target = Layout.contiguous(source.shape, FLOAT)
    return Problem(stencil, Boundary.everywhere(mode, ndim, cval), source, target, (0,) * ndim)


@np.errstate(all="ignore")
def summed(x, factors, mode, cval):
    """The correlation in float64, as a plain sum over the weights that aren't zero."""
    widths = [(len(factor) // 2, (len(factor) - 1) // 2) for factor in factors]
    padding = {"constant_values": cval} if mode == "constant" else {}
    x = np.pad(x.astype(float), widths, {"reflect": "symmetric"}.get(mode, mode), **padding)
    for axis, factor in enumerate(factors):
        windows = np.lib.stride_tricks.sliding_window_view(x, len(factor), axis)
        x = sum(weight * windows[..., k] for k, weight in enumerate(factor) if weight)
    return x


def check(runtime, x, factors, mode="reflect", cval=0.0):
    """Run the scheme with the fewest passes, and judge each voxel by the values under its own weights."""
    source = runtime.upload(x)
    scheme = next(offers(runtime.device, separable(Layout.of(source), factors, mode, cval), "tensor"))
    scheme.bind(runtime)(source, out := runtime.xp.full(x.shape, -7, FLOAT))
    result = runtime.download(out)
    expected = summed(x, factors, mode, cval)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    sizes = summed(np.abs(x), [np.abs(factor) for factor in factors], mode, abs(cval))
    assert (np.abs(result[finite] - expected[finite]) <= TOLERANCE * sizes[finite]).all()


def signed_factors(rng, lengths):
    """Asymmetric weights of both signs, with a zero among them, that span twelve decades."""
    factors = [rng.normal(0.3, 1, n) * np.logspace(-12, 0, n) ** rng.random(n) for n in lengths]
    for factor in factors:
        factor[len(factor) // 3] = 0 if len(factor) > 2 else 1
    return [factor / np.abs(factor).sum() for factor in factors]


def test_each_voxel_is_as_accurate_as_its_own_window_allows(runtime, rng):
    factors = signed_factors(rng, (11, 19))
    for name, (x, _) in scenes(rng, (30, 70), "f4").items():
        print(name)
        check(runtime, x, factors)
    # bfloat16 rounds the largest float32 to infinity.
    check(runtime, np.where(rng.random((30, 70)) < 0.01, np.finfo("f4").max, 1).astype("f4"), factors)


@pytest.mark.parametrize("row", [0, 37, 69])
def test_values_that_are_not_finite_reach_only_through_weights_that_are_not_zero(runtime, rng, row):
    x = rng.normal(size=(70, 140)).astype("f4")
    x[row, [3, 60, 127]] = np.nan, np.inf, -np.inf
    check(runtime, x, signed_factors(rng, (11, 19)))


@pytest.mark.parametrize(("mode", "cval"), [("constant", 1.5), ("constant", np.nan), ("wrap", 0)])
def test_boundaries(runtime, rng, mode, cval):
    check(runtime, rng.random((75, 133), FLOAT), signed_factors(rng, (11, 19)), mode, cval)


def test_a_volume_of_integers_takes_two_passes(runtime, rng):
    x = rng.integers(0, 1 << 16, (9, 10, 13), np.uint16)
    check(runtime, x, [rng.random(n) for n in (10, 4, 18)], "constant", 900)


def test_weights_along_the_rows_alone_of_a_reversed_view(runtime, rng):
    check(runtime, rng.random((20, 300), FLOAT)[::-1, ::-2], [[1], rng.random(34)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "u2"])
@pytest.mark.parametrize(
    ("shape", "lengths"), [((1501, 1003), (65, 65)), ((700, 900), (MOST_TAPS,) * 2), ((90, 150, 260), (33, 2, 81))]
)
@pytest.mark.parametrize("runtime", ["cuda"], indirect=True)
def test_long_weights_on_many_strips(runtime, rng, shape, lengths, dtype):
    x = (rng.random(shape) * 60_000).astype(dtype)
    if dtype == "f4":
        x.flat[rng.choice(x.size, 2)] = np.nan
    check(runtime, x, [rng.random(n) for n in lengths], "constant", 5.0)


@pytest.mark.parametrize("capability", CARDS)
def test_auto_takes_tensor_cores_for_long_weights_on_cards_that_gain(capability):
    def method(taps):
        problem = separable(Layout.contiguous((8192, 8192), FLOAT), [np.ones(taps)] * 2)
        return choose(CARDS[capability], problem, "auto").scheme.method

    assert (method(65) == "tensor") == (capability in (80, 90, 100))
    assert method(5) != "tensor"


def test_every_length_fits_or_is_refused():
    smallest = dataclasses.replace(H100, shared_per_block=163 << 10, shared_per_multiprocessor=164 << 10)
    problem = functools.partial(separable, Layout.contiguous((500, 500), FLOAT))
    for taps in range(2, MOST_TAPS + 1, 7):
        choose(smallest, problem([np.ones(taps), np.ones(MOST_TAPS)]), "tensor").scheme.bind(
            runtime := Recorder(smallest)
        )
        assert all(kernel.shared <= smallest.shared_per_block for kernel in runtime.kernels)
    with pytest.raises(hc.JobError, match=f"at most {MOST_TAPS} long"):
        choose(H100, problem([np.ones(3), np.ones(MOST_TAPS + 1)]), "tensor")
    with pytest.raises(hc.JobError, match="method tensor needs an A100"):
        hc.gaussian_filter(np.ones((9, 9), FLOAT), 1, method="tensor", device="cpu")
