"""What every engine must compute, on every device. Run with --emulate to include the kernels without a GPU."""

import functools

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st

import haloconv as hc
from haloconv_workers.engines import choice
from tests import reference
from tests.reference import MODES, assert_close

MORE_GPU_METHODS = ["tensor"]


@pytest.fixture(autouse=True)
def tensor_cores_wherever_they_apply(monkeypatch):
    """The method `tensor` refuses many problems, such as those in float64. Here `auto` takes those."""
    offers = choice.offers

    def or_auto(device, problem, method):
        found = list(offers(device, problem, method))
        return found if found or method != "tensor" else offers(device, problem, "auto")

    monkeypatch.setattr(choice, "offers", or_auto)
    yield
    choice.choose.cache_clear()


def random_weights(rng, shape, engine):
    """Asymmetric and positive, and an outer product if the method needs one."""
    if engine["method"] in ("separable", "tensor"):
        return functools.reduce(np.multiply.outer, [rng.random(n) + 0.1 for n in shape])
    return rng.random(shape) + 0.1


def widest(engine):
    return np.float32 if engine["method"] in ("block_fft", "tensor") else np.float64


def filtered(x, weights, engine, chunks=None, **options):
    x = np.asarray(x, widest(engine))
    result = hc.convolve(x if chunks is None else da.from_array(x, chunks), weights, **engine, **options)
    return result if chunks is None else result.compute(scheduler="sync")


SHAPES = [((300,), (6,)), ((70, 150), (4, 7)), ((19, 41, 133), (3, 4, 5))]


@pytest.mark.parametrize(("shape", "size"), SHAPES)
@pytest.mark.parametrize("mode", MODES)
def test_modes_and_origins(engine, rng, shape, size, mode):
    x, weights = rng.random(shape, np.float32), random_weights(rng, size, engine)
    for name in ("convolve", "correlate"):
        for origin in (0, [-(n // 2) for n in size], [(n - 1) // 2 for n in size]):
            options = {"mode": mode, "cval": 1.5, "origin": origin}
            result = getattr(hc, name)(x, weights, **options, **engine)
            assert result.dtype == np.float32
            assert_close(result, getattr(reference, name)(x, weights, **options))


@pytest.mark.parametrize(("shape", "size"), SHAPES[1:])
@pytest.mark.parametrize("first", range(len(MODES)))
def test_a_mode_for_each_axis(engine, rng, shape, size, first):
    x, weights = rng.random(shape, np.float32), random_weights(rng, size, engine)
    options = {"mode": [MODES[(first + 2 * axis) % len(MODES)] for axis in range(len(shape))], "cval": 1.5}
    assert_close(hc.convolve(x, weights, **options, **engine), reference.convolve(x, weights, **options))
    # The modes go with the weights' axes, in whatever order those are given.
    options["axes"] = list(reversed(range(len(shape))))
    assert_close(hc.convolve(x, weights.T, **options, **engine), reference.convolve(x, weights.T, **options))


@pytest.mark.parametrize("mode", [*MODES, "grid-wrap", "grid-mirror", "grid-constant"])
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_meaning_is_scipys(rng, name, mode):
    x, weights = rng.random((12, 13)), rng.random((4, 5))
    options = {"mode": mode, "cval": 2.0, "origin": (-1, 2)}
    assert_close(
        getattr(hc, name)(x, weights, device="cpu", **options), getattr(scipy.ndimage, name)(x, weights, **options)
    )


@pytest.mark.parametrize(("shape", "size"), SHAPES)
def test_float64(engine, rng, shape, size):
    x, weights = rng.random(shape), random_weights(rng, size, engine)
    if engine["method"] == "block_fft":
        with pytest.raises(hc.JobError, match="float32"):
            hc.convolve(x, weights, **engine)
    else:
        result = hc.convolve(x, weights, **engine)
        assert result.dtype == np.float64
        assert_close(result, reference.convolve(x, weights))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2500,), (301,)),
        ((150, 140), (37, 41)),
        ((40, 300), (135, 12)),
        ((20, 1100), (3, 270)),
        ((24, 20, 22), (19, 9, 12)),
        ((1, 1), (4, 7)),
        ((2, 3), (17, 19)),
        ((1, 2, 3), (3, 4, 5)),
        ((70, 150), (1, 1)),
        ((70, 150), (9, 1)),
    ],
)
def test_sizes(engine, rng, shape, size):
    x, weights = rng.random(shape, np.float32), random_weights(rng, size, engine)
    for mode in MODES if x.size < 10 else ["mirror"]:
        assert_close(hc.convolve(x, weights, mode=mode, **engine), reference.convolve(x, weights, mode))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 3, 9, 11, 13), (2, 3, 4)),
        ((33, 45, 3), (0, 1)),
        ((9, 2, 11, 3, 13), (4, 0, 2)),
        ((9, 11, 70), (1, 0)),
        ((2, 9, 40), (1,)),
        ((5, 3, 40), (-1,)),
    ],
)
def test_batch_axes_anywhere(engine, rng, shape, axes):
    x, weights = rng.random(shape, np.float32), random_weights(rng, (3, 4, 5)[-len(axes) :], engine)
    assert_close(hc.convolve(x, weights, axes=axes, **engine), reference.convolve(x, weights, axes=axes))


def test_rounding_error_stays_in_its_channel(engine, rng):
    x = rng.random((40, 50, 2), np.float32) * np.float32([1e12, 1e-6])
    weights = random_weights(rng, (4, 7), engine)
    assert_close(hc.convolve(x, weights, axes=(0, 1), **engine)[..., 1], reference.convolve(x[..., 1], weights))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", ">u2", ">f4"])
def test_input_dtypes(engine, rng, dtype):
    dtype = np.dtype(dtype)
    wide = dtype.kind in "iu" and dtype.itemsize >= 4
    if wide and engine["method"] == "block_fft":
        pytest.skip("block_fft is float32 only")
    if dtype.kind in "iu":
        x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (70, 150), dtype.newbyteorder("=")).astype(dtype)
    else:
        x = (rng.normal(1, 1, (70, 150)) * (rng.random((70, 150)) > 0.3)).astype(dtype)
    weights = random_weights(rng, (4, 7), engine)
    result = hc.convolve(x, weights, **engine)
    assert result.dtype == (np.float64 if wide else np.float32)
    assert_close(result, reference.convolve(x, weights))


def test_every_float16_is_read_exactly(engine):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(-1, 1)
    if engine["method"] in ("direct", "separable"):
        np.testing.assert_array_equal(hc.convolve(x, [1.0], **engine), x.astype(np.float32))
    else:
        tiny = x[:1024].T
        assert_close(hc.convolve(tiny, [1.0], **engine), tiny)


def test_memory_layouts(engine, rng):
    x, weights = rng.random((70, 150), np.float32), random_weights(rng, (4, 7), engine)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for view in (np.asfortranarray(x), x[::-1, ::-1], x[::2, 1::3], misaligned, np.broadcast_to(x[0], x.shape)):
        assert_close(hc.convolve(view, weights, **engine), reference.convolve(view, weights))


@pytest.mark.parametrize(("shape", "size"), [*SHAPES, ((160, 70), (131, 37))])
@pytest.mark.parametrize("cval", [0.0, np.nan])
def test_non_finite_values_spread_through_non_zero_weights_only(engine, rng, shape, size, cval):
    x, weights = rng.random(shape, np.float32), random_weights(rng, size, engine)
    x.flat[rng.choice(x.size, 3)] = np.nan, np.inf, -np.inf
    x.flat[0] = np.nan
    weights[..., 1] = weights[-1] = 0
    if engine["method"] not in ("separable", "tensor"):
        weights[rng.random(size) < (0.3 if weights.size < 100 else 0.99)] = 0
    for mode in ["constant"] if np.isnan(cval) else ["constant", "wrap"]:
        assert_close(
            hc.convolve(x, weights, mode=mode, cval=cval, **engine), reference.convolve(x, weights, mode, cval)
        )


@pytest.mark.parametrize("order", [0, 1, (2, 0, 3)])
def test_gaussians_are_scipys(engine, rng, order):
    x, options = (
        rng.random((14, 25, 36), np.float32),
        {"sigma": (1 if order else 0.7, 0, 1.3), "order": order, "mode": "nearest"},
    )
    expected = scipy.ndimage.gaussian_filter(x.astype(float), **options)
    assert_close(hc.gaussian_filter(x, **options, **engine), expected, scale=x)


@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_a_gaussian_far_wider_than_the_volume(device, rng, mode):
    x = rng.random((9, 10, 11), np.float32)
    expected = scipy.ndimage.gaussian_filter(x.astype(float), 300, mode=mode, cval=2)
    assert_close(hc.gaussian_filter(x, 300, mode=mode, cval=2, device=device), expected)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("arithmetic", ["f4", "f8"])
def test_integers_round_to_even_and_saturate(device, dtype, arithmetic):
    x, info = np.array([0.5, 1.5, 2.5, 126.51, -1e30, 1e30, np.inf, -np.inf, np.nan], arithmetic), np.iinfo(dtype)
    x = np.append(x, np.array(info.max + 1, arithmetic))
    result = hc.convolve(x, [1.0], dtype=dtype, method="direct", device=device)
    assert result.dtype == dtype
    assert result.tolist() == [0, 2, 2, 127, info.min, info.max, info.max, info.min, 0, info.max]


def test_float16_output(engine):
    result = hc.convolve(np.float32([1, 2, 3]), np.ones(3), dtype="float16", **engine)
    assert (result.dtype, result.tolist()) == (np.float16, [4, 6, 8])


def test_many_equal_weights_keep_their_accuracy(engine):
    assert_close(hc.convolve(np.ones((4, 5), np.float32), np.full((121, 121), 0.1), **engine), np.full((4, 5), 1464.1))


def test_zero_weights_give_zero(engine):
    assert not hc.convolve(np.float32([[1, np.nan], [3, 4]]), np.zeros((4, 7)), **engine).any()


def test_weights_changed_in_place_are_seen(engine, rng):
    x, weights = rng.random((70, 150), np.float32), random_weights(rng, (4, 7), engine)
    hc.convolve(x, weights, **engine)
    weights[2] *= 3
    assert_close(hc.convolve(x, weights, **engine), reference.convolve(x, weights))


class TestKnownTraps:
    @pytest.mark.parametrize(
        ("mode", "first"),
        [("reflect", 4), ("mirror", 5), ("nearest", 4), ("wrap", 11), ("grid-wrap", 11), ("constant", 3)],
    )
    def test_first_value(self, engine, mode, first):
        assert filtered(np.arange(1, 9), np.ones(3), engine, 4, mode=mode)[0] == pytest.approx(first, 1e-5)

    def test_gaussian_wraps_round_the_array(self, engine):
        x = da.arange(1, 9, chunks=4, dtype=widest(engine))
        assert hc.gaussian_filter(x, 0.5, mode="wrap", **engine)[0].compute(scheduler="sync") == pytest.approx(
            1.854, 1e-3
        )

    def test_even_weights(self, engine):
        assert_close(filtered([0, 0, 1, 0, 0], [1, 2], engine, mode="constant"), [0, 1, 2, 0, 0])

    def test_weights_far_longer_than_the_axis(self, engine):
        assert_close(filtered([1, 2], np.ones(17), engine), [25, 26])

    def test_halo_longer_than_the_axis(self, engine):
        assert_close(filtered(np.arange(16).reshape(2, 8), np.ones((7, 1)), engine, (2, 4))[:, 0], [32, 24])

    @pytest.mark.parametrize("chunks", [1, 3])
    def test_halo_longer_than_a_chunk(self, engine, chunks):
        assert_close(filtered(np.arange(10), np.ones(5), engine, chunks), reference.convolve(np.arange(10), np.ones(5)))

    def test_tiny_weights(self, engine):
        weights = np.array([1e-20, 2e-20, 3e-20])
        assert_close(filtered([0, 1, 0], weights, engine, mode="constant"), weights)

    def test_cval_pads_once(self, engine):
        result = filtered(np.zeros((3, 3)), np.ones((3, 3)), engine, mode="constant", cval=1)
        assert_close(result, [[5, 3, 5], [3, 0, 3], [5, 3, 5]])

    def test_small_integers_do_not_wrap(self, engine):
        x = np.full(4, 200, np.uint8)
        assert_close(hc.convolve(x, np.ones(3), **engine), [600] * 4)
        assert hc.convolve(x, np.ones(3), dtype="uint8", **engine).tolist() == [255] * 4
        assert_close(hc.convolve(np.uint16([0, 9, 0]), [0, -1, 0], **engine), [0, -9, 0])

    def test_integers_round(self, engine):
        x = np.ones(9, np.int16 if engine["method"] == "block_fft" else np.int32)
        assert hc.convolve(x, [1 / 6] * 6, dtype="int32", **engine).tolist() == [1] * 9

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    @pytest.mark.parametrize("chunks", [None, 5, 16])
    def test_one_bad_value_spoils_three(self, engine, bad, chunks):
        x = np.ones(32)
        x[15] = bad
        assert np.flatnonzero(~np.isfinite(filtered(x, np.ones(3), engine, chunks))).tolist() == [14, 15, 16]


@st.composite
def blocked_chains(draw):
    """A shape, its chunks, and steps. Few sizes of weights, since a GPU compiles for each."""
    shape = draw(st.lists(st.integers(1, 14), min_size=1, max_size=3))
    cuts = [sorted({0, n, *draw(st.lists(st.integers(0, n), max_size=3))}) for n in shape]
    steps = []
    for _ in range(draw(st.integers(1, 3))):
        axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, len(shape)))]
        size = [draw(st.sampled_from([2, 5])) for _ in axes]
        origin = [draw(st.integers(-(n // 2), (n - 1) // 2)) for n in size]
        mode = draw(st.sampled_from(MODES) | st.lists(st.sampled_from(MODES), min_size=len(axes), max_size=len(axes)))
        steps.append({"size": size, "axes": axes, "origin": origin, "mode": mode, "cval": 0.5})
    return shape, tuple(tuple(np.diff(edges).tolist()) for edges in cuts), steps


@settings(max_examples=40)
@given(case=blocked_chains())
def test_any_blocking_equals_the_whole_array(engine, rng, case):
    shape, chunks, drawn = case
    x, steps = rng.random(shape, np.float32), []
    for step in drawn:
        options = {key: value for key, value in step.items() if key != "size"}
        steps.append(
            {"convolve": {"weights": random_weights(rng, step["size"], engine), "method": engine["method"], **options}}
        )
    result = hc.apply(da.from_array(x, chunks), steps, device=engine["device"])
    assert result.chunks == chunks
    assert_close(result.compute(scheduler="sync"), reference.chain(x, steps))
