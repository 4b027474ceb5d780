"""Each statistic of boxes is the same on the CPU, in the CUDA kernel and by plain NumPy."""

import warnings

import numpy as np
import pytest

from haloconv.steps.overviews import area_program
from haloconv_workers import executor
from haloconv_workers.core.boxes import Boxes
from haloconv_workers.core.region import Region
from haloconv_workers.cuda.boxes import boxes_unit
from haloconv_workers.program import INPUT, Node, Program, Value, binning_program
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.binning import Bin

STATISTICS = ["mean", "sum", "min", "max", "median"]
FLOAT = np.dtype(np.float32)


def box_by_box(x, factors, statistic):
    """The statistic of each box in float64, or in Python's integers where those are exact."""
    is_exact = x.dtype.kind in "iu" and statistic in ("min", "max", "sum")
    results = np.full([-(-n // factor) for n, factor in zip(x.shape, factors)], np.nan, object if is_exact else float)
    for index in np.ndindex(results.shape):
        box = x[tuple(slice(i * factor, (i + 1) * factor) for i, factor in zip(index, factors))]
        if (box == box).any():
            with warnings.catch_warnings(action="ignore"):
                results[index] = getattr(np, statistic)(box[box == box].astype(results.dtype))
    return results


def random_values(rng, shape, dtype):
    """Integers fill their whole range. Floats have ties, holes, and a corner of holes alone."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        x[rng.random(shape) < 0.1] = limits.max
        return x
    x = rng.normal(3, 20, shape).round(1).astype(dtype)
    x[rng.random(shape) < 0.2] = np.nan
    x[tuple(slice(n // 2) for n in shape)] = np.nan
    return x


def computed(program, runtime, x):
    wanted = Region.whole(program.output_grid(x.shape).shape)
    out = runtime.empty(wanted.shape, program.output)
    executor.compute(program, runtime, x.shape, [runtime.upload(x)], Region.whole(x.shape), wanted, out)
    return runtime.download(out)


def assert_right(runtime, x, factors, statistic):
    step = Bin(factors, statistic=statistic)
    real = np.result_type(x.dtype, FLOAT)
    dtype = step.result_dtype([x.dtype], real)
    result = computed(Program((Node(step, (Value(INPUT),)),), (Value(0),), (), real, dtype), runtime, x)
    expected = box_by_box(x, factors, statistic)
    if dtype.kind in "iu":
        assert result.tolist() == expected.tolist()
    elif statistic in ("mean", "sum"):
        size = np.nanmax(np.abs(x.astype(float))) * (np.prod(factors) if statistic == "sum" else 1)
        np.testing.assert_allclose(result, expected.astype(float), rtol=0, atol=4 * np.finfo(dtype).eps * size)
    else:
        np.testing.assert_array_equal(result, expected.astype(dtype))


@pytest.mark.parametrize("statistic", STATISTICS)
def test_each_statistic_of_boxes_of_any_size_and_dtype(rng, device, statistic):
    cases = [
        ((7, 9, 11), (2, 2, 2), ["u1", "i8", "f2", "f4"]),
        ((7, 9, 11), (3, 1, 4), ["i1", "u2", "u8", "f8"]),
        ((70, 5, 2), (33, 2, 1), ["i2", "f4"]),
        ((23, 50), (10, 12), ["u4", "f4"]),
        ((130, 150), (64, 64), ["u2", "i4", "f4", "f8"]),
        ((210, 190), (100, 90), ["f4"]),
    ]
    for shape, factors, dtypes in cases:
        for dtype in dtypes:
            assert_right(get_runtime(device), random_values(rng, shape[::-1], dtype).T, factors, statistic)


@pytest.mark.parametrize(
    ("statistic", "dtype", "shape", "factors"),
    [
        ("mean", "f4", (23, 50), (10, 12)),
        ("sum", "i2", (130, 70), (64, 64)),
        ("min", "i1", (7, 9, 11), (3, 1, 4)),
        ("max", "f8", (23, 50), (10, 12)),
        ("median", "f4", (130, 130), (64, 64)),
        ("median", "u2", (7, 9, 11), (3, 1, 4)),
        ("median", "i1", (100, 110), (100, 90)),
    ],
)
def test_the_emulated_kernel(rng, emulator, statistic, dtype, shape, factors):
    assert_right(emulator(), random_values(rng, shape, dtype), factors, statistic)


@pytest.mark.parametrize("capability", [75, 90])
def test_the_kernel_compiles_for_each_statistic(capability):
    compiler = pytest.importorskip("haloconv_workers.cuda.compiler", reason="needs CuPy and NVRTC, but no GPU")
    cases = [(Boxes((2, 2, 2), hole=0), "u2"), (Boxes((3, 3), "sum"), "f2"), (Boxes((9, 9), "max"), "f8")]
    for boxes, dtype in [*cases, (Boxes((64, 64), "median"), "f4")]:
        assert compiler.compile_unit(boxes_unit(boxes, np.dtype(dtype), FLOAT), capability).startswith(b"\x7fELF")


def pair_means(x):
    """Means of pairs along one axis after another, in float32. Stored pyramids have these very bits."""
    x = x.astype(FLOAT)
    for axis in range(x.ndim):
        x = np.moveaxis(x, axis, 0)
        x = np.moveaxis(np.concatenate([(x[:-1:2] + x[1::2]) * FLOAT.type(0.5), x[len(x) // 2 * 2 :]]), 0, axis)
    return x


def assert_halving_keeps_its_bits(rng, runtime):
    x = rng.lognormal(0, 3, (5, 7, 9)).astype(FLOAT)
    x[rng.random(x.shape) < 0.1] = np.nan
    with np.errstate(invalid="ignore"):
        expected = pair_means(np.nan_to_num(x)) / pair_means(x == x)
    np.testing.assert_array_equal(computed(binning_program((2, 2, 2), FLOAT, np.nan), runtime, x), expected)
    x = rng.integers(0, 65536, x.shape, np.uint16)
    result = computed(binning_program((2, 2, 2), x.dtype, None), runtime, x)
    np.testing.assert_array_equal(result, np.rint(pair_means(x)))


def test_halving_keeps_its_bits(rng, device):
    assert_halving_keeps_its_bits(rng, get_runtime(device))


def test_emulated_halving_keeps_its_bits(rng, emulator):
    assert_halving_keeps_its_bits(rng, emulator())


@pytest.mark.parametrize(
    ("shape", "dtype", "hole"),
    [((2, 9, 13), "f4", None), ((1, 8, 3), "c8", None), ((3, 7, 10), "u2", 65535), ((1, 1, 5), "i4", None)],
)
def test_an_overview_weighs_each_valid_voxel_by_its_area_in_any_blocks(rng, device, shape, dtype, hole):
    x = random_values(rng, shape, dtype)
    program = area_program([axis for axis in (1, 2) if shape[axis] > 1], x.dtype, hole)
    runtime = get_runtime(device)
    result = computed(program, runtime, x)
    # Repeating each voxel once for each result makes the results' boxes whole.
    planes, rows, columns = result.shape
    boxes = np.where(x == hole, np.nan, x * np.float64(1)).repeat(rows, 1).repeat(columns, 2)
    with warnings.catch_warnings(action="ignore"):
        expected = np.nanmean(boxes.reshape(planes, rows, shape[1], columns, shape[2]), (2, 4))
    expected = np.nan_to_num(expected, nan=hole) if hole else expected
    np.testing.assert_allclose(result, expected, rtol=0, atol=0.501 if x.dtype.kind in "iu" else 1e-5)
    for block in Region.whole(result.shape).split((1, 2, 1)):
        held = program.needs(block, shape)
        out = runtime.empty(block.shape, x.dtype)
        executor.compute(program, runtime, shape, [runtime.upload(x[held.slices()])], held, block, out)
        np.testing.assert_array_equal(runtime.download(out), result[block.slices()])
