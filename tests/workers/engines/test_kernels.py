"""The CUDA kernels without a GPU: they compile for every supported card, and compute rightly when emulated."""

import dataclasses

import numpy as np
import pytest

import haloconv as hc
from haloconv_workers.codecs.chunks import copy_runs
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.device import TYPICAL_GPU
from haloconv_workers.core.formula import OPERATIONS
from haloconv_workers.core.layout import Layout
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Region
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.cuda.frame import Frame, divisor
from haloconv_workers.engines.choice import choose, correlator, offers
from haloconv_workers.engines.cuda.rows import rows_unit
from haloconv_workers.engines.cuda.sections import Patches, Section
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.expression import Expression, Tree, source_tree
from tests import reference
from tests.emulator import H100, KERNELS, Emulator
from tests.reference import assert_close

CARDS = {
    75: TYPICAL_GPU,
    80: dataclasses.replace(H100, capability=80, shared_per_block=163 << 10, shared_per_multiprocessor=164 << 10),
    89: dataclasses.replace(
        H100,
        capability=89,
        shared_per_block=99 << 10,
        shared_per_multiprocessor=100 << 10,
        threads_per_multiprocessor=1536,
        double_ratio=64,
    ),
    90: H100,
    100: dataclasses.replace(H100, capability=100),
}
CARDS[120] = dataclasses.replace(CARDS[89], capability=120)


def problem(shape, weights, source="f4", target="f4", mode="reflect"):
    stencil = Stencil.correlation(weights, range(weights.ndim), [0] * weights.ndim)
    layouts = (Layout.contiguous(shape, np.dtype(dtype)) for dtype in (source, target))
    return Problem(stencil, Boundary.everywhere(mode, len(shape), 0.5), *layouts, (0,) * len(shape))


class Recorder(Emulator):
    def __init__(self, device):
        super().__init__(device)
        self.kernels = set()

    def launcher(self, kernel, blocks, *_):
        self.kernels.add(kernel)
        return lambda *_: None


def deconvolved(runtime, x, psf):
    """By the block FFT, with the ratio, the update and the momentum in its stores."""
    step = {"deconvolve": {"psf": psf, "iterations": 3, "method": "block_fft"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("haloconv.api.eager.get_runtime", lambda _: runtime)
        return hc.apply(x, step, device="cuda")


@pytest.mark.parametrize(
    "capability", [pytest.param(card, marks=[pytest.mark.slow] * (card in (89, 100))) for card in CARDS]
)
def test_every_kernel_compiles(capability):
    compiler = pytest.importorskip("haloconv_workers.cuda.compiler", reason="needs CuPy and NVRTC, but no GPU")
    runtime = Recorder(CARDS[capability])
    for size, source, target, method in [
        ((3, 3, 3), "f4", "f4", "direct"), ((5, 5), "f8", "f8", "separable"), ((31, 31), "u2", "f4", "block_fft"),
        ((31, 31, 31), "f2", "f4", "block_fft"), ((31, 31), "i8", "f8", "patch_fft"),
    ]:  # fmt: skip
        correlator(runtime, problem((300,) * len(size), np.ones(size), source, target), method)
    for size, kind in [
        ((9, 9), "one pass, sweeps"),
        ((5, 5, 5), "one pass, columns"),
        ((3, 3, 3), "columns"),
        ((3, 3), "tiles"),
        ((3, 3), "one pass, tiles"),
    ]:
        schemes = offers(runtime.device, problem((300,) * len(size), np.ones(size)), "auto")
        next(scheme for scheme in schemes if scheme.detail.startswith(kind)).bind(runtime)
    has_tensor_cores = capability in (80, 90, 100)
    if has_tensor_cores:
        correlator(runtime, problem((300, 300), np.ones((9, 9)), "u2" if capability == 80 else "f4"), "tensor")
    runtime.conversion(*(Layout.contiguous((9,), np.dtype(dtype)) for dtype in ("f4", "u2")), 0)
    slabs = [Slab.contiguous(Region.whole((9, 9)), np.dtype(dtype)) for dtype in ("u2", "f2", "f4", "f8")]
    for target in slabs[2:]:
        every_operation = Expression(
            tuple(
                Tree(name, (source_tree(0), source_tree(1), source_tree(0))[: getattr(function, "nin", 3)])
                for name, function in OPERATIONS.items()
            )
        )
        every_operation.bind(runtime, (9, 9), slabs[:2], [target] * len(OPERATIONS))
    copy_runs(runtime, *np.ones((3, 1), int))
    units = {kernel.unit for kernel in runtime.kernels}
    deconvolved(runtime, np.ones((30, 40, 40), np.uint16), np.ones((9, 9, 9)))
    finishing = {kernel.unit for kernel in runtime.kernels if ("FINISH", 1) in kernel.unit.macros}
    # No kernel runs, so the counts stay NaN. The ratio and the update are then bound both without and with holes.
    assert len(finishing) == 4
    units |= finishing
    units |= {rows_unit(np.dtype("i2"), np.dtype("f4"), 360, True), rows_unit(*[np.dtype("f8")] * 2, 4320, False, 16)}
    others = "rank_*", "boxes", "histograms", "interpolate", "moments", "peaks"
    tested_elsewhere = {path for name in others for path in KERNELS.glob(f"{name}.cu")}
    unused = set() if has_tensor_cores else {KERNELS / "tensor_sweep.cu"}
    assert {KERNELS / unit.file for unit in units} == set(KERNELS.glob("*.cu")) - tested_elsewhere - unused
    assert all(compiler.compile_unit(unit, capability).startswith(b"\x7fELF") for unit in units)


def test_compiled_code_is_cached_on_disk_and_checked(tmp_path, monkeypatch):
    compiler = pytest.importorskip("haloconv_workers.cuda.compiler", reason="needs CuPy and NVRTC, but no GPU")
    monkeypatch.setenv("HALOCONV_CACHE_DIR", str(tmp_path))
    unit = compiler.Unit.of("guard.cu", np.dtype("f4"), np.dtype("f4"))
    code, compiled = compiler.cubin(unit, 80)
    assert (compiled, compiler.cubin(unit, 80)) == (True, (code, False))
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert compiler.cubin(unit, 80) == (code, True)


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_card_gets_kernels_that_fit(capability, dtype):
    gpu = CARDS[capability]
    for size in [(3,), (999,), (3, 3), (1, 81), (81, 1), (65, 65), (127, 127), (7, 7, 7), (81, 2, 2), (61, 21, 21)]:
        for method in ("auto", "direct", "separable", "fft"):
            runtime = Recorder(gpu)
            choose(gpu, problem((130,) * len(size), np.ones(size), dtype, dtype), method).scheme.bind(runtime)
            assert all(kernel.shared <= gpu.shared_per_block and kernel.threads <= 1024 for kernel in runtime.kernels)


@pytest.mark.parametrize(
    ("shape", "size", "method", "mode"),
    [
        ((70, 150), (4, 7), "direct", "constant"),
        ((9, 21, 133), (3, 4, 5), "separable", "mirror"),
        ((40, 50), (30, 33), "direct", "wrap"),
        ((150, 140), (20, 41), "block_fft", "reflect"),
        ((40, 50, 40), (5, 9, 12), "block_fft", "nearest"),
        ((90, 1100), (140, 30), "block_fft", "constant"),
        ((70, 90), (9, 12), "patch_fft", "wrap"),
    ],
)
def test_emulated_kernels_match_the_reference(emulator, rng, shape, size, method, mode):
    x, weights = rng.random(shape, np.float32), rng.random(size) + 0.1
    if method == "separable":
        weights = np.einsum("i,j,k->ijk", *(rng.random(n) for n in size))
    weights[..., 1] = 0
    x.flat[1] = np.nan
    runtime, asked = emulator(multiprocessors=2, scratch=1 << 20), problem(shape, weights, mode=mode)
    correlator(runtime, asked, method)(x, out := runtime.empty(shape, x.dtype))
    assert_close(out, reference.correlate(x, weights, mode, 0.5))


@pytest.mark.parametrize(
    ("planes", "mode", "cval"),
    [
        (40, "constant", 0),
        (40, "constant", 0.5),
        (40, "reflect", 0),
        (6, "mirror", 0),
        (40, "wrap", 0),
        (3, "reflect", 0),
    ],
)
def test_the_emulated_fft_needs_no_planes_beyond_the_faces(emulator, rng, planes, mode, cval):
    x, weights = rng.random((planes, 20, 30), np.float32), rng.random((10, 3, 4))
    runtime, asked = emulator(multiprocessors=2), problem(x.shape, weights)
    asked = asked._replace(boundary=Boundary.everywhere(mode, 3, cval))
    correlator(runtime, asked, "block_fft")(x, out := runtime.empty(x.shape, x.dtype))
    assert_close(out, reference.correlate(x, weights, mode, cval))


def test_emulated_patches_run_on_from_one_band_into_the_next(emulator, rng):
    x, weights = rng.random((300, 140), np.float32), rng.random((20, 13))
    x[100, 139] = x[250, 0] = np.nan
    runtime, asked = emulator(multiprocessors=2), problem(x.shape, weights)
    assert Patches.of(Frame.of(asked), Section(32, 128)).strips == 1
    assert Patches.of(Frame.of(problem((300, 1050), weights)), Section(32, 128)).strips > 1
    scheme = next(scheme for scheme in offers(runtime.device, asked, "block_fft") if scheme.detail.endswith(" 64x128"))
    scheme.bind(runtime)(x, out := runtime.empty(x.shape, x.dtype))
    assert_close(out, reference.correlate(x, weights, "reflect"))


@pytest.mark.parametrize(("shape", "size"), [((70, 90), (6, 9)), ((20, 30, 40), (5, 4, 7))])
def test_emulated_iterations_are_those_of_the_cpu(emulator, rng, shape, size):
    x, psf = rng.random(shape, np.float32), rng.random(size)
    expected = hc.apply(x, {"deconvolve": {"psf": psf, "iterations": 3}}, device="cpu")
    assert_close(deconvolved(emulator(multiprocessors=2), x, psf), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "size"),
    [((150, 1100), (4, 7)), ((150, 1100), (30, 31)), ((45, 70, 140), (3, 4, 5)), ((45, 70, 140), (6, 3, 4))],
)
def test_every_scheme_matches_the_reference(rng, shape, size):
    """Also those that no conformance test's shape makes the cheapest."""
    from haloconv_workers.runtimes import get_runtime

    x, runtime = rng.random(shape, np.float32), get_runtime("cuda")
    x[(20,) * len(shape)] = np.nan
    weights = np.einsum(",".join("ijk"[: len(size)]), *(rng.random(n) + 0.1 for n in size))
    expected = reference.correlate(x, weights, "constant", 0.5)
    for scheme in offers(runtime.device, problem(shape, weights, mode="constant"), "auto"):
        # Each section and each length along z is enough, without all their combinations.
        is_of_sections = len(size) == 3 and "passes, patches" in scheme.detail
        if is_of_sections and not ("x128x64" in scheme.detail or "of 64x" in scheme.detail):
            continue
        scheme.bind(runtime)(runtime.upload(x), out := runtime.xp.zeros(shape, np.float32))
        assert_close(out.get(), expected)


def test_division_by_multiplying(rng):
    for value in [1, 2, 3, 7, 641, 2**16, 2**31 - 1, *rng.integers(1, 2**31, 200).tolist()]:
        _, magic, shift = divisor(value)
        assert magic < 2**32
        for n in [
            0,
            value - 1,
            value,
            2**31 - 1,
            (2**31 - 1) // value * value - 1,
            *rng.integers(0, 2**31, 20).tolist(),
        ]:
            assert n * magic >> shift == n // value
