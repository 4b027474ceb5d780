"""Programs whose values lie on several grids give the whole-array answer in any blocking."""

import math

import numpy as np
import pytest

from haloconv.steps.reference import Exact, ValueSampler, evaluate
from haloconv_workers import executor
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.grid import GridMap, Reach
from haloconv_workers.core.region import Region
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.program import INPUT, Node, Program, Value, binning_program
from haloconv_workers.runtimes import get_runtime
from haloconv_workers.steps.binning import Bin
from haloconv_workers.steps.combination import Combination
from haloconv_workers.steps.linear import Linear
from tests import reference
from tests.reference import assert_close

DOUBLE = np.dtype(np.float64)
MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]


def binned(x, factors):
    """The mean of the values in each box that aren't NaN."""
    means = np.full([math.ceil(length / factor) for length, factor in zip(x.shape, factors)], np.nan)
    for index in np.ndindex(means.shape):
        box = x[tuple(slice(i * factor, (i + 1) * factor) for i, factor in zip(index, factors))]
        if (box == box).any():
            means[index] = np.nanmean(box)
    return means


def correlation(weights, mode):
    stencil = Stencil.correlation(weights, range(weights.ndim), [0] * weights.ndim)
    return Linear(stencil, Boundary.everywhere(mode, weights.ndim, 0.5), "direct")


def chain(*steps):
    nodes = tuple(Node(step, (Value(number - 1 if number else INPUT),)) for number, step in enumerate(steps))
    return Program(nodes, (Value(len(steps) - 1),), (), DOUBLE, DOUBLE)


def in_blocks(program, x, block, runtime=None):
    """Each block is given only what it needs, which must lie within the program's reach."""
    runtime = runtime or get_runtime("cpu")
    shape = program.output_grid(x.shape).shape
    result = np.empty(program.result_shape(shape), program.output)
    reaches = program.reaches(x.shape)
    for wanted in Region.whole(shape).split(block):
        held = program.needs(wanted, x.shape)
        for (start, stop), (first, last), reach in zip(wanted.spans, held.spans, reaches):
            assert start * reach.scale - reach.halo <= first and last <= stop * reach.scale + reach.halo
        values = x[np.ix_(*(np.arange(*span) % length for span, length in zip(held.spans, x.shape)))]
        out = runtime.empty(program.result_shape(wanted.shape), program.output)
        assert executor.compute(program, runtime, x.shape, [runtime.upload(values)], held, wanted, out) == (0, 0)
        result[(..., *wanted.slices())] = runtime.download(out)
    return result


def random_chain(rng, x, last_mode):
    """A program that filters before, between and after two bins, and its result on the whole array."""
    steps = []
    for position, mode in enumerate([*rng.choice(MODES, 2), last_mode]):
        if position:
            factors = tuple(rng.integers(1, 5, x.ndim).tolist())
            steps.append(Bin(factors))
            x = binned(x, factors)
        weights = rng.random(rng.integers(2, 5, x.ndim))
        steps.append(correlation(weights, str(mode)))
        x = reference.correlate(x, weights, str(mode), 0.5)
    return chain(*steps), x


@pytest.mark.parametrize("last_mode", MODES)
def test_filters_around_bins_give_the_whole_array_answer_in_any_blocks(rng, last_mode):
    for _ in range(4):
        x = rng.random(rng.integers(5, 40, 2))
        program, expected = random_chain(rng, x, last_mode)
        for block in (expected.shape, rng.integers(2, 6, 2).tolist()):
            assert_close(in_blocks(program, x, block), expected)


def test_the_float64_reference_follows_the_grids(rng):
    x = rng.random((37, 50))
    x[:3, :7] = 9
    sampler = ValueSampler(lambda region: Exact(x[region.slices()], x[region.slices()]), DOUBLE, True)
    chains = [random_chain(rng, x, mode) for mode in MODES]
    with_holes = binning_program((3, 4), DOUBLE, 9), binned(np.where(x == 9, np.nan, x), (3, 4))
    for program, expected in [*chains, with_holes]:
        for region in Region.whole(expected.shape).split((4, 3)):
            assert_close(evaluate(program, [sampler], x.shape, region).values, expected[region.slices()])


def test_branches_that_are_binned_apart_can_be_combined(rng, device):
    x = rng.random((23, 31))
    before, after = rng.random((2, 3, 4))
    nodes = (
        Node(correlation(before, "mirror"), (Value(INPUT),)),
        Node(Bin((2, 3)), (Value(0),)),
        Node(Bin((2, 3)), (Value(INPUT),)),
        Node(correlation(after, "wrap"), (Value(2),)),
        Node(Combination((1.0, -1.0)), (Value(1), Value(3))),
    )
    program = Program(nodes, (Value(4), Value(2)), ("difference", "binned"), DOUBLE, DOUBLE)
    coarse = binned(x, (2, 3))
    difference = binned(reference.correlate(x, before, "mirror"), (2, 3)) - reference.correlate(coarse, after, "wrap")
    assert_close(in_blocks(program, x, (5, 4), get_runtime(device)), np.stack([difference, coarse]))
    assert program.reaches(x.shape) == (Reach(2, 0, 2, True), Reach(3, 0, 6, True))


def test_values_on_different_grids_of_one_shape_are_not_combined():
    bins = (Node(Bin((factor,)), (Value(INPUT),)) for factor in (2, 3))
    program = Program((*bins, Node(Combination((1.0, 1.0)), (Value(0), Value(1)))), (Value(2),), (), DOUBLE, DOUBLE)
    with pytest.raises(ValueError, match="different grids"):
        program.output_grid((4,))


def test_maps_compose_in_order():
    sheared = GridMap((9, 9), ((1, 0), (0.5, 2)), (3, -1))
    turned = GridMap((4, 5), ((0, 2), (-1, 0)), (1, 7))
    both = sheared.then(turned)
    assert both.shape == (4, 5)
    assert both.source_position((1.5, 2.5)) == sheared.source_position(turned.source_position((1.5, 2.5))) == (9, 13)


def assert_bins_keep_dtype_and_holes(rng, runtime, factors):
    values = rng.integers(1, 1000, (7, 9, 10)).astype(float)
    values[rng.random(values.shape) < 0.3] = np.nan
    values[:4, :4, :6] = np.nan
    expected = binned(values, factors)
    floats = in_blocks(binning_program(factors, DOUBLE, math.nan), values, (2, 3, 4), runtime)
    assert_close(floats, expected)
    x = np.nan_to_num(values, nan=65535).astype(np.uint16)
    integers = in_blocks(binning_program(factors, x.dtype, 65535), x, (2, 3, 4), runtime)
    assert integers.dtype == np.uint16
    assert np.abs(integers - np.nan_to_num(expected, nan=65535)).max() <= 0.501


@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 4, 3)])
def test_a_binning_program_keeps_the_dtype_and_the_holes(rng, device, factors):
    assert_bins_keep_dtype_and_holes(rng, get_runtime(device), factors)


def test_an_emulated_gpu_bins_as_the_cpu_does(rng, emulator):
    assert_bins_keep_dtype_and_holes(rng, emulator(), (2, 1, 3))


def test_a_mean_that_falls_on_the_nodata_value_stays_valid():
    program = binning_program((2,), np.dtype(np.int16), 0)
    assert in_blocks(program, np.array([-1, 1, 0, 0, 0, 8, 5], np.int16), (4,)).tolist() == [1, 0, 8, 5]
    assert [program.of_constant(value) for value in (0, 3)] == [0, 3]


@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 2, 3)])
def test_the_cpu_bins_a_large_block_in_slabs(rng, factors):
    x = rng.random((3, 901, 803), np.float32)
    sums, counts = x.astype(float), np.ones(x.shape)
    for axis, factor in enumerate(factors):
        sums, counts = (np.add.reduceat(each, range(0, x.shape[axis], factor), axis) for each in (sums, counts))
    assert_close(in_blocks(binning_program(factors, x.dtype, None), x, sums.shape), sums / counts)
