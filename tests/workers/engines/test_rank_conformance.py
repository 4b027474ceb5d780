"""What every engine for rank filters must compute. Run with --emulate to include the kernels without a GPU."""

import numpy as np
import pytest
import scipy.ndimage

from haloconv_workers import runtimes
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.rank_choice import choose_rank, rank_offers
from tests import rank_reference
from tests.rank_reference import disk, noise
from tests.reference import MODES

CPU_METHODS = ["network", "histogram", "running"]
CUDA_METHODS = ["network", "bisection", "histogram", "running"]

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]


def box(*size):
    return np.ones(size, bool)


class Engine:
    """One method on one device. It passes over the problems that it doesn't offer to solve."""

    def __init__(self, runtime, method):
        self.runtime, self.method, self.solved = runtime, method, 0

    def check(
        self, x, footprint, q, *, nan="propagate", nodata=None, part=..., view=..., is_one_of_many=False, **options
    ):
        """Compare the result for `x[view]` with the reference. Only `part` of it is asked for, as for a block."""
        source = self.runtime.upload(x)[view]
        x = x[view]
        expected = rank_reference.percentile(x, footprint, q, nan, nodata, **options)[part]
        axes = options.get("axes", range(x.ndim - footprint.ndim, x.ndim))
        modes = dict(zip(axes, np.broadcast_to(options.get("mode", "reflect"), len(axes)).tolist()))
        origin = np.broadcast_to(options.get("origin", 0), len(axes)).tolist()
        # The target lies in a larger array, whose margin must stay as it is.
        frame = np.full([length + 2 for length in expected.shape], 77, x.dtype)
        framed = self.runtime.upload(frame.copy())
        inner = (slice(1, -1),) * x.ndim
        problem = RankProblem(
            Stencil.correlation(footprint.astype(float), axes, origin),
            q,
            Boundary(tuple(modes.get(axis, "nearest") for axis in range(x.ndim)), options.get("cval", 0)),
            Layout.of(source),
            Layout.of(framed[inner]),
            (0,) * x.ndim if part is ... else tuple(cut.start or 0 for cut in part),
            nan,
            nodata,
            is_one_of_many,
        )
        if self.method != "auto" and not any(rank_offers(self.runtime.device, problem, self.method)):
            return
        choose_rank(self.runtime.device, problem, self.method).scheme.bind(self.runtime)(source, framed[inner])
        frame[inner] = expected
        case = f"{x.dtype} {x.shape}, footprint {footprint.shape}, q {q}, {nan}, nodata {nodata}, {options}"
        np.testing.assert_array_equal(self.runtime.download(framed), frame, case, strict=True)
        self.solved += 1


def pytest_generate_tests(metafunc):
    if "ranks" in metafunc.fixturenames:
        methods = {"cpu": CPU_METHODS, "cuda": CUDA_METHODS}
        if metafunc.config.getoption("--emulate"):
            methods["emulated"] = CUDA_METHODS
        cases = [
            pytest.param((kind, method), id=f"{kind}-{method}", marks=[pytest.mark.gpu] * (kind == "cuda"))
            for kind, names in methods.items()
            for method in names
        ]
        metafunc.parametrize("ranks", cases, indirect=True)


@pytest.fixture
def ranks(request):
    kind, method = request.param
    if kind == "emulated":
        engine = Engine(request.getfixturevalue("emulator")(multiprocessors=2, bandwidth=50e9), method)
    else:
        engine = Engine(runtimes.get_runtime(kind), method)
    yield engine
    assert engine.solved, "The method took none of this test's problems."


@pytest.mark.parametrize("q", [0, 12.5, 50, 100])
@pytest.mark.parametrize("mode", MODES)
def test_the_reference_is_scipys(rng, q, mode):
    x, footprint = noise(rng, (9, 11, 10), "i2"), rng.random((3, 4, 2)) < 0.6
    options = {"mode": mode, "cval": 7, "origin": (1, -2, 0)}
    expected = scipy.ndimage.percentile_filter(x, q, footprint=footprint, **options)
    np.testing.assert_array_equal(rank_reference.percentile(x, footprint, q, **options), expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(ranks, rng, dtype):
    x = noise(rng, (5, 19, 70), dtype)
    cval = x.flat[3].item()
    for footprint, q in [(box(3, 3, 3), 50), (box(4, 5), 0), (disk(3), 100), (disk(4), 30)]:
        ranks.check(x, footprint, q, mode="constant", cval=cval)


@pytest.mark.parametrize(("shape", "size"), [((300,), (6,)), ((37, 150), (5, 5)), ((9, 21, 67), (3, 4, 2))])
def test_modes_and_origins(ranks, rng, shape, size):
    x = noise(rng, shape, "u2")
    origins = [0, [-(n // 2) for n in size], [(n - 1) // 2 for n in size]]
    for first in range(len(MODES)):
        modes = [MODES[(first + 2 * axis) % len(MODES)] for axis in range(len(shape))]
        for q in (50, 100):
            ranks.check(x, box(*size), q, mode=modes, cval=30000, origin=origins[first % 3])


def test_boxes(ranks, rng):
    x = noise(rng, (8, 17, 70), "u2")
    for size in [(2,), (3, 3), (2, 2), (5, 5), (7, 7), (15, 15), (1, 33), (21, 1), (5, 5, 5), (7, 7, 7), (6, 1, 3)]:
        for q in (0, 50, 100):
            ranks.check(x, box(*size), q)


def test_footprints(ranks, rng):
    x = noise(rng, (8, 20, 45), "u2")
    ring, corner = disk(5) & ~np.pad(disk(3), 2), np.arange(12).reshape(3, 4) == 11
    for footprint in [disk(1), disk(6), disk(2, 3), ring, corner, rng.random((3, 4, 5)) < 0.5]:
        for q in (0, 50, 100):
            ranks.check(x, footprint, q, mode="mirror")


def test_ranks_next_to_the_extremes(ranks, rng):
    x = noise(rng, (20, 45), "u2")
    for q in (0, 1, 4, 95.9, 96, 100):
        ranks.check(x, box(5, 5), q)


@pytest.mark.parametrize("nan", ["propagate", "interpolate", "preserve"])
@pytest.mark.parametrize(("dtype", "hole"), [("f4", np.nan), ("f8", -np.nan), ("u2", 0), ("i2", 77), ("u8", 2**64 - 1)])
def test_holes(ranks, rng, nan, dtype, hole):
    """There are single holes, a gap that is wider than the window, a part with no hole, and holes beyond a face."""
    x = noise(rng, (4, 30, 150), dtype)
    nodata = None if x.dtype.kind == "f" else hole
    if nodata is not None:
        x[x == hole] = 5
    x[..., :40][rng.random((4, 30, 40)) < 0.05] = hole
    x[:, 10:22, 20:33] = hole
    for footprint, q in [(box(3, 3, 3), 50), (box(4, 5), 100), (disk(3) & ~np.pad(disk(1), 2), 0), (disk(4), 80)]:
        ranks.check(x, footprint, q, nan=nan, nodata=nodata)
        ranks.check(x[:, :, 100:], footprint, q, nan=nan, nodata=nodata, mode="constant", cval=hole)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_plain_data(ranks, rng, dtype):
    """Constant values, two values, a ramp and narrow noise take other paths than noise over the whole range."""
    shape = (6, 25, 70)
    ramp = np.arange(np.prod(shape)).reshape(shape) % 251
    for x in (np.full(shape, 9), rng.integers(0, 2, shape) * 255, ramp, rng.poisson(100, shape)):
        for footprint, q in [(box(3, 3, 3), 50), (box(9, 9), 50), (box(3, 7), 0)]:
            ranks.check(x.astype(dtype), footprint, q)


def test_a_window_larger_than_the_array(ranks, rng):
    for mode in MODES:
        for q in (0, 50):
            ranks.check(noise(rng, (1, 2, 3), "u2"), box(3, 5, 9), q, mode=mode, cval=4)
            ranks.check(noise(rng, (1, 1), "u2"), box(3, 3), q, mode=mode, cval=4)


def test_layouts(ranks, rng):
    """Batch axes anywhere, reversed and strided views, and a part of the source as a block asks for it."""
    x = noise(rng, (3, 14, 2, 40, 3), "u2")
    for q in (50, 0):
        ranks.check(x, box(3, 3), q, axes=(1, 3))
        ranks.check(x, box(3), q, axes=(0,))
        ranks.check(x, box(3, 3), q, axes=(1, 3), view=np.s_[:, ::-1, :1, ::2, 1:])
        ranks.check(x, box(3, 3), q, axes=(1, 3), part=np.s_[:, 1:9, :, 5:40, :], nan="preserve", nodata=1)
        ranks.check(x, box(3, 3), q, axes=(1, 3), part=np.s_[:, 1:9, :, 5:40, :], is_one_of_many=True)


def test_several_tiles(ranks, rng):
    for shape, footprint in [((330, 1100), box(3, 3)), ((70, 75, 80), box(3, 3, 3)), ((280, 300), disk(3))]:
        for q in (50, 100):
            ranks.check(noise(rng, shape, "f4"), footprint, q)


@pytest.mark.parametrize(
    ("dtype", "hole", "nan", "mode"), [("i2", 77, "preserve", "constant"), ("f8", np.nan, "interpolate", "wrap")]
)
def test_each_path_once(ranks, rng, dtype, hole, nan, mode):
    """Small problems that reach every kernel, with more than one tile. CI emulates these, and sanitizers run them."""
    options = {"nan": nan, "nodata": hole if dtype == "i2" else None, "mode": mode, "cval": 9}
    for shape, footprint, q in [
        ((3, 5, 67), box(2, 3, 3), 50),
        ((41, 7), disk(3), 30),
        ((3, 6, 131), box(1, 7, 3), 100),
    ]:
        x = noise(rng, shape, dtype)
        x[rng.random(shape) < 0.1] = hole
        ranks.check(x, footprint, q, **options)
    ranks.check(noise(rng, (70, 33), dtype), box(19), 0, axes=(0,), **options)
