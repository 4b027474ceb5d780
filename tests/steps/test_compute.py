"""Expressions: their values, their refusals, and the graphs that they join."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests import rank_reference, reference
from tests.helpers import interrupt, job, make_zarr, plan, read, run
from tests.reference import MODES, assert_close

pytestmark = pytest.mark.usefixtures("folder")
BLUR = {"gaussian": {"sigma": 1}}

EXPRESSIONS = {
    "max(x - 0.3, 0) / y + 2 * x ** 2 - y ** -0.5": lambda x, y: np.maximum(x - 0.3, 0) / y + 2 * x**2 - y**-0.5,
    "sqrt(x) + log(x) - log10(y) * exp(-x)": lambda x, y: np.sqrt(x) + np.log(x) - np.log10(y) * np.exp(-x),
    "hypot(x, y, 2) * sin(x) + cos(pi * y)": lambda x, y: np.sqrt(x**2 + y**2 + 4) * np.sin(x) + np.cos(np.pi * y),
    "arctan2(x, -y) + arctan(x) + abs(x) ** y": lambda x, y: np.arctan2(x, -y) + np.arctan(x) + np.abs(x) ** y,
    "clip(x, -1, y) + min(x, y, 0.5)": lambda x, y: np.clip(x, -1, y) + np.minimum(np.minimum(x, y), 0.5),
    "where(isnan(x), y, where(x >= y, nan, x))": lambda x, y: np.where(np.isnan(x), y, np.where(x >= y, np.nan, x)),
    "(0 < x <= y) + 2 * ((x > 1) | ~(y != 1))": lambda x, y: ((x > 0) & (x <= y)) + 2.0 * ((x > 1) | (y == 1)),
    "x // y + 100 * (x % -y) + real(x) + imag(y)": lambda x, y: x // y + 100 * (x % -y) + x,
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expressions_equal_numpys(device, rng, text, dtype):
    x, y = rng.normal(size=(3, 50, 701)).astype(dtype), (rng.random((50, 1)) + 0.5).astype(dtype)
    x[0, 0, :2] = np.nan, 0
    with np.errstate(all="ignore"):
        expected = EXPRESSIONS[text](x.astype("f8"), y.astype("f8"))
    result = hc.apply(x, {"compute": text}, extra_inputs={"y": y}, device=device)
    assert result.dtype == dtype
    assert_close(result, expected)


def test_complex_values(device, rng):
    x = (rng.normal(size=(9, 11)) + 1j * rng.normal(size=(9, 11))).astype("c8")
    for text, expected in [
        ("x * x / (x + 2) - exp(x) + sqrt(x) + x ** 3", x * x / (x + 2) - np.exp(x) + np.sqrt(x) + x**3),
        ("abs(x) + arctan2(imag(x), real(x))", np.abs(x) + np.angle(x)),
    ]:
        result = hc.apply(x, {"compute": text}, device=device)
        assert result.dtype == expected.dtype
        assert_close(result, expected)
    with pytest.raises(hc.JobError, match="complex"):
        hc.apply(x, {"compute": "x > 0"}, device=device)


def test_integers_neither_wrap_nor_truncate(device):
    x = np.uint8([0, 7, 200])
    assert hc.apply(x, {"compute": "(x - 100) / 8"}, device=device).tolist() == [-12.5, -11.625, 12.5]
    assert hc.apply(x, {"compute": "2 * x - 10"}, dtype="uint8", device=device).tolist() == [0, 4, 255]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"compute": "__import__('os').remove('in.zarr')"}], r"steps\[0\].compute: .*not allowed"),
        ([{"compute": "x.real"}], "not allowed"),
        ([{"compute": "x ^ 2"}], r"\*\*"),
        ([{"compute": "x +"}], r"steps\[0\].compute"),
        ([{"compute": "mean(x)"}], 'no function "mean".*reduce: {statistic: mean}'),
        ([{"compute": "erf(x)"}], 'no function "erf". The functions are'),
        ([{"compute": "max(x)"}], "value by value"),
        ([{"compute": "x > 1 & x < 3"}], "join comparisons"),
        ([{"compute": "1 + 2"}], "reads 0 arrays"),
        ([{"compute": 3}], "as text"),
        ([{"compute": "x" + " + x" * 2000}], "characters"),
        ([{"compute": "-" * 900 + "x"}], r"steps\[0\].compute"),
        ([{"compute": "(" * 900 + "x" + ")" * 900}], r"steps\[0\].compute"),
        ([BLUR, {"compute": "x / flta"}], r'steps\[1\].compute: "flta" is neither'),
        ([BLUR, {**BLUR, "of": "later"}, {**BLUR, "name": "later"}], r'steps\[1\].of: "later" is neither'),
        ([BLUR, {"compute": "input + 1"}], r"steps\[0\]: no step reads its result"),
        ([{**BLUR, "name": "a"}, {**BLUR, "name": "a"}], r"steps\[1\].name: .*already"),
        ([{**BLUR, "name": "log"}], "already has a meaning"),
        ([{"hessian": {"sigma": 1}}, BLUR], r"steps\[1\].*has 2 results.*x\[0\], x\[1\]"),
        ([{"hessian": {"sigma": 1}}, {"compute": "x[2]"}], "has no result 2"),
        ([BLUR, {"compute": "x[0]"}], "a single array"),
        ([{"bank": {"a": [BLUR, {"compute": "y"}]}}], r'steps\[0\].bank.a\[1\].compute: "y"'),
    ],
)
def test_faults_are_named(steps, message):
    make_zarr("in.zarr", np.ones((9, 9)))
    with pytest.raises(hc.JobError, match=message):
        plan(steps)


def test_a_power_tower_is_not_worked_out_in_whole_numbers():
    assert hc.apply(np.ones(2), {"compute": "x + 9 ** 9 ** 9 ** 9"}, device="cpu").tolist() == [np.inf] * 2


def test_picking_and_chains_in_a_bank(device, rng):
    x = rng.random((30, 33))
    blurred = scipy.ndimage.gaussian_filter(x, 1)
    bank = {"blur": BLUR, "detail": [BLUR, {"compute": "input - x"}], "same": [], "curves": {"hessian": {"sigma": 1}}}
    results = hc.apply(x, {"bank": bank}, device=device)
    assert_close(results[:3], np.stack([blurred, x - blurred, x]))
    steps = [
        {"bank": bank, "name": "all"},
        {**BLUR, "of": 'all["detail"]'},
        {"compute": 'x * all["curves"][-1] + all[0]'},
    ]
    expected = scipy.ndimage.gaussian_filter(x - blurred, 1) * results[4] + blurred
    assert_close(hc.apply(x, steps, device=device), expected)


@st.composite
def graphs(draw):
    """Steps that read any earlier result, and a last one that reads them all."""
    steps, names = [], ["input", "extra"]
    for number in range(draw(st.integers(1, 4))):
        a, b = (draw(st.sampled_from(names)) for _ in range(2))
        if draw(st.booleans()):
            step = {"compute": f"{a} * ({b} - 0.25)"}
        elif draw(st.booleans()):
            mode = [draw(st.sampled_from(MODES)) for _ in range(2)]
            keys = {"q": draw(st.sampled_from([0, 50])), "size": [2, 3], "origin": [-1, 1], "mode": mode, "cval": 0.5}
            step = {"percentile": keys, "of": a}
        else:
            shape = [draw(st.sampled_from([2, 5])) for _ in range(2)]
            weights = np.random.default_rng(draw(st.integers(0, 99))).random(shape) / 4
            origin = [draw(st.integers(-(n // 2), (n - 1) // 2)) for n in shape]
            mode = [draw(st.sampled_from(MODES)) for _ in shape]
            step = {"convolve": {"weights": weights.tolist(), "origin": origin, "mode": mode, "cval": 0.5}, "of": a}
        names.append(f"r{number}")
        steps.append(step | {"name": names[-1]})
    return [*steps, {"compute": " + ".join(names[1:])}]


def whole_array_answer(steps, x, extra):
    values = {"input": x, "extra": np.broadcast_to(extra, x.shape)}
    for step in steps:
        if "compute" in step:
            result = eval(step["compute"], {}, values)
        elif "percentile" in step:
            keys = dict(step["percentile"])
            result = rank_reference.percentile(values[step["of"]], np.ones(keys.pop("size")), **keys)
        else:
            result = reference.convolve(values[step["of"]], **step["convolve"])
        values[step.get("name")] = result
    return result


@settings(max_examples=60)
@given(steps=graphs(), shape=st.tuples(*[st.integers(1, 15)] * 2), chunks=st.tuples(*[st.integers(3, 15)] * 2))
def test_any_graph_in_any_blocking_equals_the_whole_array(device, rng, steps, shape, chunks):
    x, extra = rng.random(shape), rng.random(shape[rng.integers(2) :])
    expected = whole_array_answer(steps, x, extra)
    assert_close(hc.prepare(steps, device=device)(x, extra_inputs={"extra": extra}), expected)
    lazy = hc.apply(da.from_array(x, chunks), steps, extra_inputs={"extra": da.from_array(extra, 4)}, device=device)
    assert_close(lazy.compute(scheduler="sync"), expected)


@pytest.mark.parametrize("halos", ["read", "overlap"])
@settings(max_examples=8)
@given(steps=graphs(), block=st.tuples(*[st.sampled_from([6, 12])] * 2))
def test_any_graph_as_a_job(client, device, rng, halos, steps, block):
    x, extra = rng.random((19, 26)), rng.random((19, 26)[rng.integers(2) :])
    make_zarr("in.zarr", x, (6, 6), overwrite=True)
    make_zarr("extra.zarr", extra, (5,) * extra.ndim, overwrite=True)
    description = job(steps, output={"overwrite": True}, halos=halos, block=list(block), device=device)
    description["extra_inputs"] = {"extra": "extra.zarr"}
    hc.run(description, client)
    assert_close(read("out.zarr"), whole_array_answer(steps, x, extra))
    assert verify_job(hc.Job.load(description), None).ok


def test_the_halo_is_that_of_the_longest_path():
    make_zarr("in.zarr", np.ones((200, 200)), (50, 50))
    wide = {"gaussian": {"sigma": 3}, "of": "input", "name": "wide"}
    steps = [wide, {**BLUR, "of": "input"}, BLUR, {"compute": "x / wide"}]
    assert plan(steps)["halo"] == plan([wide])["halo"]


def test_a_graph_resumes_and_another_expression_is_another_job(client, rng):
    make_zarr("in.zarr", x := rng.random((64, 64)), (8, 8))
    steps = [BLUR, {"compute": "input/x"}]
    interrupt(client, job(steps, block=8))
    with pytest.raises(hc.JobError, match="another job"):
        plan([BLUR, {"compute": "x / input"}])
    assert run(client, [BLUR, {"compute": "(input / x)"}])["blocks_earlier"] >= 3
    assert_close(read("out.zarr"), x / scipy.ndimage.gaussian_filter(x, 1))


@pytest.mark.parametrize(("text", "empty"), [("2 * x", 0), ("x + 5", 5), ("x / x", np.nan)])
def test_absent_chunks_get_the_expressions_value(client, rng, text, empty):
    x = np.zeros((64, 64))
    x[:8, :8] = rng.random((8, 8))
    make_zarr("in.zarr", x, (8, 8))
    run(client, [BLUR, {"compute": text}], block=8)
    result = read("out.zarr")
    np.testing.assert_array_equal(result[20:], np.full((44, 64), empty))
    assert_close(result, hc.apply(x, [BLUR, {"compute": text}], device="cpu"))


@pytest.mark.parametrize(("dtype", "asked"), [("u2", None), ("i8", None), ("f4", "uint8")])
def test_no_steps_converts(client, device, rng, dtype, asked):
    x = rng.integers(0, np.iinfo(dtype).max if dtype != "f4" else 200, (20, 21)).astype(dtype)
    make_zarr("in.zarr", x, (8, 8))
    run(client, [], output={"dtype": asked, "chunks": 5}, device=device)
    np.testing.assert_array_equal(read("out.zarr"), x.astype(asked or dtype), strict=True)


@pytest.mark.gpu
def test_cupy_arrays_with_extra_inputs_of_any_kind(rng):
    import cupy

    x, flat = rng.random((2, 300, 301), np.float32)
    op = hc.prepare([BLUR | {"of": "flat"}, {"compute": "input / x"}])
    for extra in (flat, flat[0], flat.astype(">f8"), cupy.asarray(flat), cupy.asarray(flat)[::-1], da.from_array(flat)):
        values = np.broadcast_to(cupy.asnumpy(extra), x.shape).astype("f8")
        result = op(cupy.asarray(x), extra_inputs={"flat": extra})
        assert_close(result.get(), x / scipy.ndimage.gaussian_filter(values, 1))
    out = cupy.asarray(flat)
    hc.prepare([{"compute": "x + flat"}])(cupy.asarray(x), out[::-1], extra_inputs={"flat": out})
    assert_close(out.get()[::-1], x + flat)
