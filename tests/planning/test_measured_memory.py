"""The plan's figures against the memory that blocks really take.

A test runs blocks in this process, and tracemalloc sees every array that NumPy and SciPy allocate for them.
"""

import contextlib
import tracemalloc

import numpy as np
import pytest
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.steps.table import KINDS
from haloconv_workers.core.region import Region
from haloconv_workers.cpu.runtime import CpuRuntime
from haloconv_workers.runtimes import get_runtime
from tests.helpers import job

pytestmark = pytest.mark.usefixtures("folder")

UNCOUNTED = 1 << 20
"""Python's own objects and NumPy's small buffers, which a plan counts toward the idle worker."""
MOST_EXCESS = 2
"""A figure that is more than this many times the measured one would make plans needlessly small."""
PLANE = (1100, 1000)
VOLUME = (64, 128, 128)


def weights(*shape):
    return np.random.default_rng(shape).random(shape)


def varying(*sets):
    return {"positions": {0: np.linspace(0, PLANE[0], len(sets)).tolist()}, "sets": sets}


def case(settings, shape=PLANE, dtype="f4", output=None):
    return settings, shape, dtype, output


CASES = {
    "convolve": {
        "small": case({"weights": weights(3, 3)}, dtype="u2"),
        "fft": case({"weights": weights(41, 41)}, dtype="u2"),
        "large patches": case({"weights": weights(401, 401)}, dtype="u2"),
        "large patches with holes": case({"weights": weights(401, 401)}),
        "large patches in float64": case({"weights": weights(401, 401)}, dtype="f8"),
        "planes": case({"weights": weights(15, 31, 31)}, VOLUME, "u2"),
        "planes with holes": case({"weights": weights(15, 31, 31)}, VOLUME),
        "across holes": case({"weights": weights(41, 41), "nan": "preserve"}),
        "complex": case({"weights": weights(301, 301) + 1j * weights(301, 301) ** 2}),
        "varying": case({"weights": varying(weights(3, 3), weights(301, 301), weights(5, 5))}),
    },
    "correlate": {"varying": case({"weights": varying(weights(3, 3), weights(41, 41)), "mode": "wrap"})},
    "gaussian": {
        "narrow, into integers": case({"sigma": 2}, VOLUME, "u2", output={"dtype": "uint16"}),
        "wide": case({"sigma": 12}, VOLUME),
    },
    "uniform": {"plain": case({"size": 9})},
    "median": {
        "a network, across holes": case({"size": 3, "nan": "preserve"}, (500, 600)),
        "histograms of columns": case({"size": 31}, dtype="u1"),
    },
    "percentile": {"a sliding histogram": case({"q": 30, "footprint": {"disk": 10}}, (300, 400), "u2")},
    "minimum": {"a wide box": case({"size": 41}, VOLUME, "u2")},
    "maximum": {"a disk with holes": case({"footprint": {"disk": 12}})},
    "tophat": {"plain": case({"size": 9}, dtype="i2")},
    "std": {"plain": case({"size": 5}, (500, 600), "u2")},
    "dog": {"plain": case({"low": 1, "high": 3})},
    "log": {"across holes": case({"sigma": 2, "nan": "preserve"}, VOLUME)},
    "gradient_magnitude": {"plain": case({"sigma": 2}, VOLUME)},
    "deconvolve": {
        "accelerated": case({"psf": weights(9, 15, 15), "iterations": 3}, VOLUME, "u2"),
        "a thin stack": case({"psf": weights(31, 61, 61), "iterations": 2}, (16, 100, 50), "u2"),
        "total variation": case({"psf": weights(9, 9), "iterations": 3, "algorithm": "plain", "tv": 0.002}, dtype="u2"),
        "unmatched": case({"psf": weights(31, 31), "iterations": 3, "algorithm": "wiener_butterworth"}, dtype="u2"),
        "varying": case({"psf": varying(weights(5, 5), weights(21, 21)), "iterations": 2}, dtype="u2"),
    },
    "richardson_lucy": {"plain": case({"psf": weights(21, 21), "iterations": 2})},
    "beam": {"plain": case({"major": "20arcsec"})},
    "hessian": {"plain": case({"sigma": 1}, VOLUME)},
    "structure_tensor": {"plain": case({"sigma": 1, "outer": 2})},
    "frangi": {"plain": case({"sigmas": [1, 2], "gamma": 1}, VOLUME)},
    "match_template": {"plain": case({"template": weights(31, 31)})},
    "bin": {
        "means": case({"factor": 3}, VOLUME),
        "sums of long runs": case({"factor": [1, 50], "statistic": "sum"}, dtype="u2"),
        "medians": case({"factor": 64, "statistic": "median"}),
    },
    "resample": {
        "finer": case({"voxel_size": [0.5, 0.8, 0.9]}, VOLUME, "u2"),
        "coarser, across holes": case({"voxel_size": 2.5}),
        "nearest": case({"voxel_size": 0.6, "order": 0}, dtype="u4"),
    },
    "deskew": {"to the coverslip": case({"to": "coverslip"}, VOLUME, "u2")},
    "reduce": {
        "moments": case({"statistic": "std", "axes": 0}, VOLUME),
        "sorted": case({"statistic": "median", "axes": 0}, VOLUME, "u2"),
        "histograms": case({"statistic": "median"}, (2100, 2100)),
    },
    "peaks": {"plain": case({"above": 0, "size": 9}, (2100, 2100), output={"path": "out.csv"})},
    "compute": {"plain": case("where(x > 3, sqrt(x) * log(x + 1), x ** 2)", dtype="f8")},
    "function": {"plain": case({"call": "scipy.ndimage:uniform_filter", "arguments": {"size": 3}, "halo": 1})},
    "bank": {
        "one forward FFT": case(
            {name: {"convolve": {"weights": weights(n, n)}} for name, n in (("a", 299), ("b", 301))}
        ),
        "one first pass": case({name: {"gaussian": {"sigma": [2, n]}} for name, n in (("a", 1), ("b", 3))}),
    },
}
ALL_CASES = [pytest.param(kind, *found, id=f"{kind}, {name}") for kind in CASES for name, found in CASES[kind].items()]


def test_every_kind_of_step_is_measured():
    assert CASES.keys() == KINDS.keys()


def sizing_of(steps, shape, dtype, names=None, output=None, **run):
    if "beam" in steps[0]:
        cards = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CDELT1": -1 / 3600, "CDELT2": 1 / 3600}
        beam = {"BMAJ": 4 / 3600, "BMIN": 3 / 3600, "BPA": 30.0, "BUNIT": "Jy/beam"}
        fits.writeto(source := "in.fits", np.zeros(shape, dtype), fits.Header(cards | beam))
    else:
        zarr.create_array(source := "in.zarr", shape=shape, dtype=dtype, dimension_names=names)
    if "deskew" in steps[0]:
        source = {"path": source, "voxel_size": ["0.3um", "0.1um", "0.1um"], "skew": {"angle": "30deg"}}
    return hc.plan(job(steps, source, output, memory="4GB", threads=1, halos="read", **run)).sizings[0]


@contextlib.contextmanager
def traced_peak():
    """Gives a list that afterwards holds the most bytes that were allocated at once."""
    tracemalloc.start()
    try:
        yield (peak := [])
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def run_blocks(sizing, runtime, blocks):
    array_pass = sizing.array_pass
    for block in blocks:
        held = array_pass.needs(block)
        values = runtime.xp.full(held.shape, 7, array_pass.source.array.dtype)
        if values.dtype.kind == "f":
            # Values that aren't finite are the costliest for an FFT.
            values.ravel()[::100_003] = np.nan
            values.ravel()[50_000::100_003] = np.inf
        out = runtime.empty(array_pass.sink.result_shape(block.shape), array_pass.sink.array.dtype)
        array_pass.compute(runtime, [values], held, block, out)
        del values, out


def assert_holds(sizing):
    """Run all blocks on a runtime with empty caches, as a new worker would."""
    blocks = list(map(sizing.grid.region, range(sizing.grid.size)))
    # Compiling and importing belong to the idle worker.
    run_blocks(sizing, CpuRuntime(), blocks)
    with traced_peak() as peak:
        run_blocks(sizing, CpuRuntime(), blocks)
    planned = sizing.demand.peak + sizing.demand.spectra
    assert peak[0] - UNCOUNTED <= planned <= MOST_EXCESS * peak[0]


@pytest.mark.parametrize(("kind", "settings", "shape", "dtype", "output"), ALL_CASES)
def test_a_block_takes_what_the_plan_says(kind, settings, shape, dtype, output):
    assert_holds(sizing_of([{kind: settings}], shape, dtype, output=output, block=list(shape)))


@pytest.mark.parametrize("large", [0, 2])
def test_the_costliest_channel_counts_wherever_it_lies(large):
    channels = [weights(401, 401) if channel == large else weights(3, 3) for channel in range(3)]
    steps = [{"convolve": {"weights": {"channels": channels}}}]
    sizing = sizing_of(steps, (3, 700, 700), "u2", list("cyx"), {"chunks": [1, 700, 700]}, block=[1, 700, 700])
    assert sizing.grid.size == 3
    assert_holds(sizing)


def test_the_costliest_set_of_weights_counts_wherever_it_lies():
    sets = [weights(3, 3)] * 5 + [weights(301, 301)]
    steps = [{"correlate": {"weights": {"positions": {0: [0, 300, 600, 1000, 1200, 1499]}, "sets": sets}}}]
    sizing = sizing_of(steps, (1500, 600), "u2", output={"chunks": [500, 600]}, block=[500, 600])
    assert sizing.grid.size == 3
    assert_holds(sizing)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "step",
    [
        {"deconvolve": {"psf": weights(41, 61), "iterations": 2}},
        {"bank": {str(n): {"deconvolve": {"psf": weights(21, 21), "iterations": 1, "offset": n}} for n in range(15)}},
        {"convolve": {"weights": weights(150, 90), "mode": "wrap"}},
        {"convolve": {"weights": varying(weights(3, 3), weights(5, 5), weights(9, 9), weights(101, 101))}},
    ],
    ids=["deconvolve", "many steps", "wrap", "varying"],
)
def test_no_block_of_a_grid_costs_more_than_the_plan_s(request, kind, step):
    if kind == "cuda":
        request.getfixturevalue("as_if_on_an_h100")
    sizing = sizing_of([step], (1100, 930), "f4", output={"chunks": 200}, block=200, device=kind)
    array_pass = sizing.array_pass
    peaks = [
        array_pass.estimate(sizing.resources.device, block).peak
        for block in Region.whole(array_pass.shape).split(sizing.grid.block)
    ]
    assert len(peaks) == 30
    assert max(peaks) == sizing.demand.peak


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "settings", "shape", "dtype", "output"), ALL_CASES)
def test_a_block_takes_at_most_what_the_plan_says_of_a_gpu(kind, settings, shape, dtype, output):
    import cupy

    class Meter(cupy.cuda.MemoryHook):
        name = "meter"
        peak = 0

        def __init__(self):
            self.sizes = {}

        def malloc_postprocess(self, *, mem_ptr, mem_size, **_):
            self.sizes[mem_ptr] = mem_size
            self.peak = max(self.peak, sum(self.sizes.values()))

        def free_postprocess(self, *, mem_ptr, **_):
            self.sizes.pop(mem_ptr, None)

    sizing = sizing_of([{kind: settings}], shape, dtype, output=output, block=list(shape), device="cuda")
    runtime = get_runtime("cuda")
    blocks = [sizing.grid.region(0)]
    # The caches of spectra and cuFFT plans are filled first. They have limits of their own.
    run_blocks(sizing, runtime, blocks)
    with Meter() as meter:
        run_blocks(sizing, runtime, blocks)
    assert 0 < meter.peak <= sizing.demand.peak + UNCOUNTED
