"""The peaks of a block are those that a plain loop over its voxels finds, on the CPU and in the CUDA kernel."""

import itertools

import numpy as np
import pytest
import scipy.ndimage

from haloconv.steps import peaks_reference  # noqa: F401
from haloconv.steps.reference import Exact, ValueSampler, exact_result
from haloconv_workers import executor
from haloconv_workers.core.region import Region
from haloconv_workers.cuda.peaks import peaks_unit
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.peaks import Peaks


def voxel_by_voxel(x, step):
    is_peak = np.zeros(x.shape, bool)
    for index in zip(*np.nonzero(x > step.above)):
        sides = step.sides[0 if step.row_axis is None else index[step.row_axis]]
        window = [
            [j % period if period else j for j in range(i - side // 2, i + (side + 1) // 2) if period or 0 <= j < n]
            for i, side, period, n in zip(index, sides, step.periods, x.shape)
        ]
        others = itertools.product(*window)
        is_peak[index] = not any(x[at] > x[index] or (x[at] == x[index] and at < index) for at in others)
    return np.where(is_peak, x.astype(float), np.nan)


def in_blocks(runtime, x, step, block):
    dtype = step.result_dtype([x.dtype], None)
    program = Program((Node(step, (Value(INPUT),)),), (Value(0),), (), dtype, dtype)
    result = np.empty(x.shape, dtype)
    for wanted in Region.whole(x.shape).split(block):
        held = program.needs(wanted, x.shape)
        out = runtime.empty(wanted.shape, dtype)
        executor.compute(program, runtime, x.shape, [runtime.upload(x[held.slices()])], held, wanted, out)
        result[wanted.slices()] = runtime.download(out)
    return result


def with_ties(rng, shape, dtype):
    """Few distinct values, so that there are plateaus. The largest integers differ only beyond a double's digits."""
    x = rng.integers(0, 6, shape).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random(shape) < 0.1] = np.nan
        x[rng.random(shape) < 0.02] = np.inf
    return x + 2**60 if dtype == "i8" else x


CASES = [
    ("f4", (9, 10, 11), (4, 5, 3), Peaks(1, ((3, 5, 3),), (0, 0, 0))),
    ("u1", (2, 21, 20), (1, 8, 20), Peaks(-7.5, ((1, 4, 11),), (0, 0, 0))),
    (
        "f4",
        (3, 9, 13),
        (3, 4, 5),
        Peaks(2.5, tuple((1, 3, side) for side in (13, 7, 5, 3, 1, 3, 5, 7, 13)), (0, 0, 12), 1),
    ),
    ("i8", (40,), (7,), Peaks(0, ((2,),), (0,))),
    ("f2", (12, 15), (5, 15), Peaks(4.9999, ((3, 3),), (0, 15))),
    ("u1", (5, 5), (5, 5), Peaks(255, ((3, 3),), (0, 0))),
]


@pytest.mark.parametrize(("dtype", "shape", "block", "step"), CASES)
def test_ties_holes_and_wrapping_in_any_blocks(rng, device, dtype, shape, block, step):
    x = with_ties(rng, shape, dtype)
    np.testing.assert_array_equal(in_blocks(get_runtime(device), x, step, block), voxel_by_voxel(x, step))


@pytest.mark.parametrize(("dtype", "shape", "block", "step"), CASES[:3])
def test_the_emulated_kernel_and_the_float64_reference(rng, emulator, dtype, shape, block, step):
    x = with_ties(rng, shape, dtype)
    expected = voxel_by_voxel(x, step)
    np.testing.assert_array_equal(in_blocks(emulator(), x, step, block), expected)
    source = ValueSampler(lambda part: Exact(x[part.slices()] * 1.0, np.ones(part.shape)), x.dtype, is_stored=True)
    for part in Region.whole(shape).split(block):
        values, size = exact_result(step, source, shape, part)
        np.testing.assert_array_equal(values, expected[part.slices()])
        assert np.isfinite(size).all()


@pytest.mark.parametrize(("above", "size"), [(0.0, 3), (2.0, 6), (3.5, 21)])
def test_peaks_without_ties_are_those_of_scipys_maximum_filter(rng, device, above, size):
    x = rng.normal(0, 1, (40, 90, 100))
    greatest = scipy.ndimage.maximum_filter(x, size, mode="constant", cval=-np.inf)
    result = in_blocks(get_runtime(device), x, Peaks(above, ((size,) * 3,), (0, 0, 0)), (40, 90, 77))
    np.testing.assert_array_equal(result, np.where((x == greatest) & (x > above), x, np.nan))


def test_a_plateau_that_spans_blocks_has_one_peak(device):
    x = np.zeros((30, 30), np.uint16)
    x[3:25, 4:28] = 65535
    result = in_blocks(get_runtime(device), x, Peaks(10, ((3, 3),), (0, 0)), (7, 8))
    assert np.argwhere(result == result).tolist() == [[3, 4]]


@pytest.mark.parametrize("capability", [75, 90])
def test_the_kernel_compiles(capability):
    compiler = pytest.importorskip("haloconv_workers.cuda.compiler", reason="needs CuPy and NVRTC, but no GPU")
    unit = peaks_unit(np.dtype(np.uint16), np.dtype(np.float32), 3)
    assert compiler.compile_unit(unit, capability).startswith(b"\x7fELF")
