import numpy as np
import pytest
import scipy.ndimage
import skimage.restoration
import tifffile
import zarr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from haloconv_workers.engines.cuda import block_fft
from haloconv_workers.engines.cuda.finish import FinishedStore
from scripts import stacks
from tests import reference
from tests.helpers import job, make_zarr, plan, read
from tests.reference import MODES, assert_close
from tests.steps.test_filters import blocked
from tests.workers.engines.test_conformance import random_weights


def step(psf, iterations=4, **options):
    return {"richardson_lucy": {"psf": psf, "iterations": iterations, **options}}


def deconvolved(x, psf, engine, **options):
    return hc.apply(x, step(psf, method=engine["method"], **options), device=engine["device"])


def test_it_is_scikit_images_away_from_the_faces(engine, rng):
    x, psf = rng.random((70, 150), np.float32) * 900, random_weights(rng, (5, 7), engine)
    expected = skimage.restoration.richardson_lucy(x.astype(float), psf / psf.sum(), 4, clip=False)
    assert_close(deconvolved(x, psf, engine)[16:-16, 24:-24], expected[16:-16, 24:-24])
    assert_close(deconvolved(x, psf, engine, mode="constant"), expected)


def test_an_even_psf_gets_its_true_adjoint(engine, rng):
    x, psf = rng.random((9, 11), np.float32), random_weights(rng, (4, 2), engine)
    blur = np.stack(
        [reference.convolve(unit.reshape(x.shape), psf / psf.sum(), "wrap").ravel() for unit in np.eye(x.size)], 1
    )
    expected = np.ones(x.size)
    for _ in range(4):
        expected *= blur.T @ (x.ravel() / (blur @ expected))
    assert_close(deconvolved(x, psf, engine, mode="wrap"), expected.reshape(x.shape))


def test_a_flat_image_stays_flat(engine):
    assert_close(deconvolved(np.ones((32, 32), np.float32), np.ones((5, 5)), engine, iterations=10), np.ones((32, 32)))


def test_zeros_are_safe(engine):
    x = np.zeros((70, 150), np.float32)
    x[30, 40], x[10, 10] = 1e6, -5
    result = deconvolved(x, np.ones((5, 7)), engine, iterations=10)
    assert result.min() >= 0
    assert result.sum() == pytest.approx(1e6, 1e-4)
    assert not deconvolved(0 * x, np.ones((5, 7)), engine).any()


@pytest.mark.parametrize("mode", MODES)
def test_the_exact_halo_hides_the_blocks(device, rng, mode):
    x, steps = rng.random((60, 70)), [step(rng.random((3, 4)), 3, mode=mode), {"uniform": {"size": 3, "mode": "wrap"}}]
    assert_close(blocked(x, steps, device, 20), hc.apply(x, steps, device="cpu"))


@pytest.mark.parametrize(
    ("stack", "psf"),
    [
        ("Bead_Image1_crop", "pycudadecon_psf"),
        ("DeconvolutionSampleVerticalGrid1AU-crop", "pycudadecon_psf"),
        ("flowdec_bars_data", "flowdec_bars_kernel"),
    ],
)
def test_the_automatic_halo_keeps_seams_small(data, stack, psf):
    x = tifffile.imread(data / f"microscopy/{stack}.tif")[:, :160, :160]
    treated = {"path": str(data / f"microscopy/{psf}.tif"), "background": "median", "center": "peak", "crop": 15}
    steps = step(treated, 10, halo="auto")
    whole = hc.apply(x, steps, device="cpu")
    parts = blocked(x, steps, "cpu", (-1, x.shape[1] // 2, x.shape[2] // 2))
    assert np.abs(parts - whole).max() < 1e-3 * whole.max()


@pytest.mark.parametrize(
    ("mode", "cval"), [*((mode, 0) for mode in MODES), ("constant", 100), ("constant", -1), ("constant", np.nan)]
)
@pytest.mark.parametrize("iterations", [2, 20])
def test_the_automatic_halo_bounds_the_seams_of_layers_in_every_mode(rng, mode, cval, iterations):
    psf = stacks.psf_of("widefield").sum((1, 2))[None]
    x = reference.convolve(np.repeat(rng.random((20, 80)), 25, 1), psf).astype(np.float32)
    steps = step(psf, iterations, mode=mode, cval=cval, halo="auto")
    whole, parts = (y[:, 900:1100] for y in (hc.apply(x, steps, device="cpu"), blocked(x, steps, "cpu", (20, 1000))))
    assert np.abs(parts - whole).max() < 1e-3 * whole.max()


@pytest.mark.parametrize("cval", [0, 300])
def test_the_constant_mode_starts_from_a_flat_half(engine, rng, cval):
    x, psf = rng.random((20, 30), np.float32) * 900, random_weights(rng, (5, 3), engine)
    psf = psf / psf.sum()
    expected = np.full(x.shape, 0.5)
    for _ in range(4):
        ratio = x / scipy.ndimage.convolve(expected, psf, mode="constant", cval=cval)
        expected *= scipy.ndimage.correlate(ratio, psf, mode="constant", cval=float(cval != 0))
    assert_close(deconvolved(x, psf, engine, mode="constant", cval=cval), expected)


def test_an_infinite_value_spoils_only_what_it_reaches(engine, rng):
    x, psf = 1 + rng.random((40, 50), np.float32), random_weights(rng, (3, 3), engine)
    expected = deconvolved(x, psf, engine, iterations=2)
    x[20, 20] = np.inf
    result = deconvolved(x, psf, engine, iterations=2)
    assert not np.isfinite(result[19:22, 19:22]).any()
    result[17:24, 17:24] = expected[17:24, 17:24]
    assert_close(result, expected)


@pytest.mark.parametrize(("mode", "has_holes"), [("wrap", False), ("constant", True)])
def test_emulated_kernels_apply_the_formulas_as_they_store(emulator, rng, monkeypatch, mode, has_holes):
    x, steps = 1 + rng.random((40, 50), np.float32), step(rng.random((5, 4)), 3, mode=mode)
    x[:9, :7] = np.nan if has_holes else 0
    expected = hc.apply(x, steps, device="cpu")
    runtime, stores = emulator(multiprocessors=2), []
    monkeypatch.setattr("haloconv.api.eager.get_runtime", lambda _: runtime)
    monkeypatch.setattr(block_fft, "FinishedStore", lambda *given: stores.append(given) or FinishedStore(*given))
    steps["richardson_lucy"]["method"] = "block_fft"
    np.testing.assert_allclose(hc.apply(x, steps, device="cuda"), expected, 1e-4, 1e-4)
    assert stores


@pytest.mark.parametrize("halo", ["exact", "auto"])
def test_only_older_jobs_with_the_automatic_halo_are_corrected(folder, rng, halo):
    make_zarr("in.zarr", rng.integers(0, 999, (64, 64), np.uint16), (32, 32))
    corrections = hc.plan(job([step(rng.random((9, 9)), halo=halo)])).design.identity.recipe.corrections
    assert ["halo: auto" in correction.fault for correction in corrections] == [True] * (halo == "auto")


@pytest.mark.parametrize(("mode", "cval"), [("wrap", 0), ("constant", 0), ("constant", 0.3)])
def test_verify_agrees_in_each_mode(client, folder, rng, mode, cval):
    x = rng.random((40, 30), np.float32) - 0.1
    x[:7, :9] = np.nan
    make_zarr("in.zarr", x, (10, 30))
    description = job([step(rng.random((3, 4)), 3, mode=mode, cval=cval)], block=[10, 30])
    hc.run(description, client)
    assert verify_job(hc.Job.load(description), None).problems == []


def test_plans_and_provenance_say_what_the_halo_does(client, rng, folder):
    zarr.create_array("big.zarr", shape=(4096,) * 3, chunks=(128,) * 3, dtype="u2")
    with pytest.raises(hc.JobError, match="halo: auto"):
        plan([step(np.ones((31,) * 3), 50)], "big.zarr", memory="8GB")
    warnings = plan([step(np.ones((11,) * 3), 10)], "big.zarr", memory="8GB")["warnings"]
    assert "give richardson_lucy halo: auto" in " ".join(warnings)
    make_zarr("in.zarr", rng.random((128, 128), np.float32), (32, 32))
    for halo, voxels in (("exact", 40), ("auto", 19)):
        description = job([step(np.ones((5, 5)), 10, halo=halo)], output={"overwrite": True}, block=64)
        found = hc.run(description, client).to_dict()["plan"]
        assert found["halo"] == [voxels] * 2
        assert zarr.open_array("out.zarr").attrs["haloconv"]["steps"][0]["richardson_lucy"]["halo"] == halo
        assert verify_job(hc.Job.load(description), None).problems == []
    assert read("out.zarr").min() >= 0
