"""Each statistic along whole axes equals NumPy's, on the CPU and in the CUDA kernels, with cells of any size."""

import math
import warnings

import numpy as np
import pytest

from haloconv.steps import reduce_reference
from haloconv.steps.reference import Exact, ValueSampler, evaluate
from haloconv_workers.core.boxes import Boxes
from haloconv_workers.core.region import Region
from haloconv_workers.core.summaries import Digit
from haloconv_workers.cuda.boxes import boxes_unit
from haloconv_workers.cuda.summaries import histograms_unit, moments_unit
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.reductions import in_phases
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.reduction import phases
from haloconv_workers.steps.reduction.histograms import FromHistogram
from haloconv_workers.steps.reduction.statistics import STATISTICS
from haloconv_workers.steps.reduction.step import Reduce
from tests.workers.test_boxes import computed, random_values

Q = 83.7


def by_numpy(x, statistic, axes, q=Q):
    """NumPy's statistic in float64. Extremes and sums of integers are exact, and `mad` rounds as the step does."""
    keys = {"axis": axes, "keepdims": True}
    is_exact = statistic in ("min", "max") or (statistic == "sum" and x.dtype.kind != "f" and x.itemsize < 8)
    values = x if is_exact else x.astype(np.float64)
    with warnings.catch_warnings(action="ignore"):
        if statistic == "percentile":
            return np.nanpercentile(values, q, **keys)
        if statistic == "mad":
            real = np.result_type(x.dtype, np.float32)
            distances = np.abs(x.astype(real) - np.nanmedian(values, **keys).astype(real))
            return np.nanmedian(distances.astype(np.float64), **keys)
        return getattr(np, f"nan{statistic}")(values, **keys)


def assert_equals_numpy(result, x, statistic, axes, q=Q):
    expected = by_numpy(x, statistic, axes, q)
    if result.dtype.kind in "iu":
        assert result.tolist() == expected.astype(int if x.dtype == bool else expected.dtype).tolist()
    elif statistic in ("sum", "mean", "std"):
        size = by_numpy(np.abs(x.astype(float)), statistic, axes) if statistic != "std" else expected
        assert np.array_equal(np.isnan(result), np.isnan(expected))
        assert not (np.abs(result - expected) > 8 * np.finfo(result.dtype).eps * size).any()
    else:
        np.testing.assert_array_equal(result, expected.astype(result.dtype))


def reduction(x, statistic, axes, q=Q):
    step = Reduce(statistic, axes, math.prod(x.shape[axis] for axis in axes), q if statistic == "percentile" else None)
    real = np.result_type(x.dtype, np.float32)
    return Program((Node(step, (Value(INPUT),)),), (Value(0),), (), real, step.result_dtype([x.dtype], real))


def assert_right(runtime, x, statistic, axes, q=Q):
    assert_equals_numpy(computed(reduction(x, statistic, axes, q), runtime, x), x, statistic, axes, q)


def use_small_cells(monkeypatch, box_values=256):
    """Small arrays then take all the phases that huge ones take."""
    for name, size in {"CELL_SIDE": 4, "CELL_WIDTH": 8, "CELL_VOXELS": 32, "MERGED_SIDE": 4}.items():
        monkeypatch.setattr(phases, name, size)
    monkeypatch.setattr(phases, "BOX_VALUES", box_values)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_each_statistic_along_any_axes(rng, device, statistic):
    cases = [((150, 5, 7), (0,), "u2"), ((3, 700), (1,), "f4"), ((70, 2, 300), (0, 2), "f8"), ((9, 1), (1,), "i1")]
    for shape, axes, dtype in cases:
        assert_right(get_runtime(device), random_values(rng, shape[::-1], dtype).T, statistic, axes)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_each_dtype_through_all_phases(rng, monkeypatch, device, statistic):
    use_small_cells(monkeypatch)
    for dtype in ["u1", "i2", "u4", "i8", "f2", "f4", "f8"]:
        x = random_values(rng, (19, 2, 23), dtype)
        assert_right(get_runtime(device), x, statistic, (0, 2))
    x[:, 1] = np.nan
    assert_right(get_runtime(device), x, statistic, (0, 2))
    if statistic not in ("mad", "percentile"):
        assert_right(get_runtime(device), x > 0, statistic, (0, 2))


@pytest.mark.parametrize("statistic", STATISTICS)
def test_the_float64_reference_in_pieces(rng, monkeypatch, statistic):
    monkeypatch.setattr(reduce_reference, "_PIECE_VOXELS", 50)
    x = random_values(rng, (9, 4, 11), "f8")
    x[:, 0] = np.nan
    source = ValueSampler(lambda part: Exact(x[part.slices()], np.abs(x[part.slices()])), x.dtype, is_stored=True)
    values, _ = evaluate(reduction(x, statistic, (0, 2)), [source], x.shape, Region.whole((1, 4, 1)))
    np.testing.assert_allclose(values, by_numpy(x, statistic, (0, 2)), rtol=1e-12)


@pytest.mark.parametrize("box_values", [16, 256])
def test_a_percentile_between_far_values_and_beside_infinities(monkeypatch, device, box_values):
    use_small_cells(monkeypatch, box_values)
    runtime = get_runtime(device)
    x = np.repeat(np.float32([3e30, -1e-30]), 10)
    for q in (0, 49, 50, 52, 100):
        assert_right(runtime, x, "percentile", (0,), q)
    x[:10] = np.inf
    for q, expected in {0: x[-1], 40: x[-1], 50: np.inf, 100: np.inf}.items():
        assert computed(reduction(x, "percentile", (0,), q), runtime, x) == expected


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e6), ("f8", 1e14), ("u4", 4e9)])
def test_a_deviation_is_accurate_under_a_large_offset(rng, device, dtype, offset):
    x = (offset + rng.normal(0, 3, (300, 600))).astype(dtype)
    result = computed(reduction(x, "std", (0, 1)), get_runtime(device), x)
    assert result.item() == pytest.approx(np.std(x.astype(float) - offset), rel=4 * float(np.finfo(result.dtype).eps))


@pytest.mark.parametrize("statistic", STATISTICS)
def test_phases_and_parts_of_the_array_give_the_same_bits(rng, monkeypatch, device, statistic):
    use_small_cells(monkeypatch)
    runtime = get_runtime(device)
    x = rng.lognormal(0, 5, (17, 21, 2, 5))
    program = reduction(x, statistic, (0, 1))
    whole = computed(program, runtime, x)
    expanded, stored = in_phases(program, x.shape, [x.dtype], ())
    assert stored and expanded.output_grid(x.shape).is_close(program.output_grid(x.shape))
    np.testing.assert_array_equal(computed(expanded, runtime, x), whole)
    np.testing.assert_array_equal(computed(program, runtime, x[..., 1:, 3:4].copy()), whole[..., 1:, 3:4])


def test_a_sum_along_a_long_last_axis_has_the_same_bits_in_any_block(rng, device):
    x = rng.lognormal(0, 5, (9, 1000))
    program = reduction(x, "sum", (1,))
    whole = computed(program, get_runtime(device), x)
    np.testing.assert_array_equal(computed(program, get_runtime(device), x[4:5]), whole[4:5])


@pytest.mark.parametrize(("field", "expected"), [(0, 1.0), (-3, 1.0078125)])
def test_a_rank_that_rounding_moved_beyond_the_bins_takes_the_nearest(field, expected):
    digit = Digit.all_of(np.dtype(np.float32))[-1]
    histogram = np.zeros(digit.fields, np.uint64)
    histogram[[field, -1]] = 5, digit.keys(np.ones(1, np.float32))[0]
    found = FromHistogram((1,), 0, digit, None, digit.dtype)._looked_up(histogram)
    assert found == pytest.approx(expected, rel=2e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("statistic", STATISTICS)
def test_millions_of_voxels_on_a_gpu(rng, statistic):
    x = rng.normal(1, 20, (70, 300, 290)).astype(np.float32)
    x[rng.random(x.shape) < 0.1] = np.nan
    assert_right(get_runtime("cuda"), x, statistic, (0, 1, 2))


@pytest.mark.parametrize(
    ("statistic", "dtype", "shape", "axes", "box_values"),
    [
        ("mean", "u2", (150, 5), (0,), 1 << 22),
        ("std", "f4", (70, 2, 300), (0, 2), 1 << 22),
        ("percentile", "f8", (101, 5), (0,), 1 << 22),
        ("percentile", "f4", (130, 2, 70), (0, 2), 8192),
        ("median", "i1", (140_000,), (0,), 1 << 17),
    ],
)
def test_the_emulated_kernels(rng, monkeypatch, emulator, statistic, dtype, shape, axes, box_values):
    monkeypatch.setattr(phases, "BOX_VALUES", box_values)
    x = random_values(rng, shape, dtype)
    if dtype == "f4":
        # Values of all sizes make bins share their slots.
        x *= rng.lognormal(0, 10, shape).astype(dtype)
    assert_right(emulator(), x, statistic, axes)


@pytest.mark.parametrize("capability", [75, 90])
def test_the_kernels_compile(capability):
    compiler = pytest.importorskip("haloconv_workers.cuda.compiler", reason="needs CuPy and NVRTC, but no GPU")
    single, double = np.dtype(np.float32), np.dtype(np.float64)
    for unit in (
        moments_unit((64, 1, 1), single, double, 4),
        histograms_unit((2048, 2048), double, 1 << 16),
        boxes_unit(Boxes((9, 1), "median", percent=Q), single, single),
    ):
        assert compiler.compile_unit(unit, capability).startswith(b"\x7fELF")
