import numpy as np
import pytest
import skimage.restoration
import tifffile
import zarr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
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


def test_plans_and_provenance_say_what_the_halo_does(client, rng, folder):
    zarr.create_array("big.zarr", shape=(4096,) * 3, chunks=(128,) * 3, dtype="u2")
    with pytest.raises(hc.JobError, match="halo: auto"):
        plan([step(np.ones((31,) * 3), 50)], "big.zarr", memory="8GB")
    warnings = plan([step(np.ones((11,) * 3), 10)], "big.zarr", memory="8GB")["warnings"]
    assert "Consider deconvolve with halo: auto" in " ".join(warnings)
    make_zarr("in.zarr", rng.random((128, 128), np.float32), (32, 32))
    for halo, voxels in (("exact", 40), ("auto", 11)):
        description = job([step(np.ones((5, 5)), 10, halo=halo)], output={"overwrite": True}, block=64)
        found = hc.run(description, client).to_dict()["plan"]
        assert (found["halo"], "lets blocks change" in " ".join(found["warnings"])) == ([voxels] * 2, halo == "auto")
        assert zarr.open_array("out.zarr").attrs["haloconv"]["steps"][0]["richardson_lucy"]["halo"] == halo
        assert verify_job(hc.Job.load(description), None).problems == []
    assert read("out.zarr").min() >= 0
