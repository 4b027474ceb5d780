"""The rank filters' kernels without a GPU: they compile for old and new cards, and every card has one that fits."""

import numpy as np
import pytest
import scipy.ndimage

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.rank_problem import RankProblem
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.rank_choice import choose_rank
from haloconv_workers.runtimes import get_runtime
from tests.emulator import KERNELS
from tests.rank_reference import disk, noise
from tests.workers.engines.test_kernels import CARDS, Recorder


def problem(footprint, q, dtype):
    ndim = footprint.ndim
    stencil = Stencil.correlation(footprint.astype(float), range(ndim), [0] * ndim)
    layout = Layout.contiguous((256,) * ndim, np.dtype(dtype))
    return RankProblem(stencil, q, Boundary.everywhere("constant", ndim, 1), layout, layout, (0,) * ndim, "preserve")


def kernels_of(gpu, asked, method):
    runtime = Recorder(gpu)
    choose_rank(gpu, asked, method).scheme.bind(runtime)
    return runtime.kernels


@pytest.mark.parametrize(("capability", "dtype"), [(75, "u2"), (90, "f8"), (120, "u2")])
def test_every_rank_kernel_compiles(capability, dtype):
    compiler = pytest.importorskip("haloconv_workers.cuda.compiler", reason="needs CuPy and NVRTC, but no GPU")
    units = set()
    for side, q, method in [(3, 50, "network"), (5, 50, "bisection"), (5, 50, "histogram"), (99, 0, "running")]:
        asked = problem(np.ones((side, side)), q, dtype)._replace(nodata=0 if dtype == "u2" else None)
        units |= {kernel.unit for kernel in kernels_of(CARDS[capability], asked, method)}
    assert {KERNELS / unit.file for unit in units} == set(KERNELS.glob("rank_*.cu"))
    assert all(compiler.compile_unit(unit, capability).startswith(b"\x7fELF") for unit in units)


@pytest.mark.parametrize("capability", [75, 89, 90])
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_every_card_gets_rank_kernels_that_fit(capability, dtype):
    gpu = CARDS[capability]
    boxes = [np.ones(size) for size in [(2,), (9999,), (1, 64), (64, 1), (512, 512), (21, 21, 21), (64, 64, 64)]]
    for footprint in [*boxes, disk(2), disk(200), disk(12, 3)]:
        for q in (0, 50):
            kernels = kernels_of(gpu, problem(footprint, q, dtype), "auto")
            assert kernels
            assert all(kernel.shared <= gpu.shared_per_block and kernel.threads <= 1024 for kernel in kernels)


@pytest.mark.gpu
def test_a_small_tile_leaves_a_larger_one_its_shared_memory(rng):
    """Both footprints take the same compiled kernel."""
    x, runtime = noise(rng, (256, 256), "u2"), get_runtime("cuda")
    footprints = [disk(20), disk(3)]
    schemes = [choose_rank(runtime.device, problem(footprint, 0, "u2"), "running").scheme for footprint in footprints]
    operations = [scheme.bind(runtime) for scheme in schemes]
    for index in (0, 1, 0):
        operations[index](runtime.upload(x), out := runtime.empty(x.shape, x.dtype))
        expected = scipy.ndimage.minimum_filter(x, footprint=footprints[index], mode="constant", cval=1)
        np.testing.assert_array_equal(runtime.download(out), expected)
