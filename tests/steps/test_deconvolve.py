"""`deconvolve`: its rules against the formulas, its results against the truth, and its seams."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import skimage.restoration
import tifffile
import xarray as xr
import zarr

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from scripts import stacks
from tests import reference
from tests.helpers import cli, job, make_zarr, plan, read, run, save
from tests.reference import assert_close
from tests.steps.test_filters import blocked
from tests.steps.test_varying_weights import expected as varying
from tests.workers.engines.test_conformance import random_weights

FAST = ["accelerated", "wiener_butterworth"]
ALGORITHMS = [*FAST, "plain", "wiener"]


def step(psf, algorithm="accelerated", **options):
    return {"deconvolve": {"psf": psf, "algorithm": algorithm, **options}}


def deconvolved(x, *arguments, device="cpu", **options):
    return hc.apply(x, step(*arguments, **options), device=device)


def skewed_psf():
    z, y, x = np.ix_(*(np.arange(n) - n // 2 for n in (15, 7, 19)))
    psf = np.exp(-0.5 * ((z / 2) ** 2 + (y / 1.1) ** 2 + ((x - 0.8 * z) / 1.2) ** 2))
    return psf / psf.sum()


def test_plain_is_scikit_images_away_from_the_faces(engine, rng):
    x, psf = rng.random((70, 150), np.float32) * 900, random_weights(rng, (5, 7), engine)
    expected = skimage.restoration.richardson_lucy(x.astype(float), psf / psf.sum(), 4, clip=False)
    result = deconvolved(x + 100, psf, "plain", iterations=4, offset=100, **engine)
    assert_close(result[16:-16, 24:-24], expected[16:-16, 24:-24])


def test_accelerated_follows_its_formula_with_an_even_psf(engine, rng):
    x, psf = 1 + rng.random((6, 50, 70), np.float32), random_weights(rng, (1, 4, 3), engine)
    psf /= psf.sum()
    start = previous = np.ones(x.shape)
    for k in range(1, 6):
        result = start * reference.correlate(x / reference.convolve(start, psf), psf)
        start, previous = result + (k - 1) / (k + 2) * (result - previous), result
    assert_close(deconvolved(x, psf, iterations=5, **engine)[:, 20:-20, 10:-10], result[:, 20:-20, 10:-10])


def test_wiener_is_the_filter_of_the_fourier_domain(device, rng):
    x, psf = rng.random((128, 128), np.float32), rng.random((4, 5))
    spectrum = np.fft.fft2(reference.convolve(np.eye(1, x.size).reshape(x.shape), psf / psf.sum(), "wrap"))
    expected = 1.1 * np.fft.ifft2(np.fft.fft2(x) * spectrum.conj() / (np.abs(spectrum) ** 2 + 0.1)).real
    result = deconvolved(x, psf, "wiener", alpha=0.1, seam=1e-5, device=device)
    assert_close(result[40:-40, 40:-40], expected[40:-40, 40:-40], 1e-3)


@pytest.mark.parametrize("microscope", stacks.MICROSCOPES)
@pytest.mark.parametrize("counts", [200, 2000])
def test_the_fast_algorithms_reach_the_error_of_50_plain_iterations(device, microscope, counts):
    psf = stacks.psf_of(microscope)
    truth, x = stacks.stack(psf, counts, (32, 48, 48))
    plain = stacks.error(deconvolved(x, psf, "plain", device=device), truth)
    assert plain < 0.75 * stacks.error(x, truth)
    for algorithm in FAST:
        result = deconvolved(x, psf, algorithm, device=device)
        assert stacks.error(result, truth) < 1.02 * plain
        assert result.sum() == pytest.approx(truth.sum(), 0.04)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_noisy_psf_does_no_harm_and_faces_do_not_ring_under_a_skewed_one(device, rng, algorithm):
    psf = skewed_psf()
    truth, x = stacks.stack(psf, 2000, (32, 40, 48))
    measured = np.maximum(rng.poisson(300 * psf / psf.max()) + rng.normal(0, 1.5, psf.shape), 0)
    result = deconvolved(x, measured, algorithm, device=device)
    assert stacks.error(result, truth) < 0.95 * stacks.error(x, truth)
    assert result.max() < 1.5 * truth.max()
    ramp = np.add.outer(np.arange(32.0), np.add.outer(np.zeros(12), np.arange(48.0))) + 100
    assert np.abs(deconvolved(ramp, psf, algorithm, device=device) / ramp - 1).max() < 0.05


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_flux_is_kept_and_zeros_are_safe(device, rng, algorithm):
    psf = stacks.psf_of("confocal")[15, 8:-8, 8:-8]
    scene = np.pad(1e5 * (rng.random((20, 30)) < 0.02), 40)
    x = rng.poisson(reference.convolve(scene, psf / psf.sum())).astype(np.uint16)
    assert deconvolved(x, psf, algorithm, device=device).sum() == pytest.approx(x.sum(), 1e-3)
    assert not deconvolved(0 * x, psf, algorithm, device=device).any()
    assert_close(deconvolved(0 * x + 7, psf, algorithm, device=device), np.full(x.shape, 7.0))


def test_total_variation_smooths_noise_and_keeps_edges(device, rng):
    truth = 20 + 100 * np.kron(rng.random((4, 4)), np.ones((16, 16)))
    psf = scipy.ndimage.gaussian_filter(np.pad([[1.0]], 5), 1.5)
    x = rng.poisson(reference.convolve(truth, psf, "nearest")).astype(np.float32)
    smoothed, rough = (stacks.error(deconvolved(x, psf, tv=tv, device=device), truth) for tv in (0.02, 0))
    assert smoothed < 0.6 * rough
    assert smoothed < stacks.error(x, truth)


def test_a_psf_that_widens_with_depth(device, rng):
    sets = [scipy.ndimage.gaussian_filter(np.pad([[1.0]], 7), sigma) for sigma in (0.8, 1.4, 2)]
    psf = {"positions": {0: [0, 40, 80]}, "sets": sets}
    truth = 1 + 100 * scipy.ndimage.gaussian_filter(1.0 * (rng.random((80, 60)) < 0.02), 0.8)
    x = varying("convolve", truth, psf, mode="nearest")
    right, fixed = (stacks.error(deconvolved(x, own, iterations=40, device=device), truth) for own in (psf, sets[1]))
    assert right < 0.5 * fixed


@pytest.mark.parametrize("options", [{}, {"algorithm": "wiener_butterworth", "tv": 0.05}, {"algorithm": "wiener"}])
@pytest.mark.parametrize("varies", [False, True])
def test_the_exact_halo_hides_the_blocks(device, rng, options, varies):
    x, psf = rng.random((2, 45, 50)), rng.random((3, 4))
    psf = {"positions": {0: [0, 1], 2: [10, 30]}, "sets": list(rng.random((4, 3, 4)))} if varies else psf
    options = options if options.get("algorithm") == "wiener" else {"iterations": 3, **options}
    steps = [step(psf, halo="exact", **options), {"uniform": {"size": 3, "mode": "wrap"}}]
    assert_close(blocked(x, steps, device, 15), hc.apply(x, steps, device="cpu"))


def largest_seam(x, steps, device, axis):
    """With the volume cut in two along an axis. Half of it must be longer than the halo."""
    chunks = [(n + 1) // 2 if own == axis else n for own, n in enumerate(x.shape)]
    whole = hc.apply(x, steps, device=device)
    seam = np.abs(blocked(x, steps, device, chunks) - whole).max() / whole.max()
    assert seam > 0
    return seam


@pytest.mark.parametrize("algorithm", FAST)
@pytest.mark.parametrize(
    ("microscope", "axis", "length"), [("lightsheet", 0, 160), ("confocal", 2, 100), ("widefield", 0, 440)]
)
def test_seams_on_simulated_stacks(device, algorithm, microscope, axis, length):
    psf = stacks.psf_of(microscope)
    _, x = stacks.stack(psf, 200, [length if own == axis else 14 for own in range(3)])
    assert largest_seam(x, step(psf, algorithm), device, axis) < 0.001


@pytest.mark.parametrize("algorithm", [*FAST, "plain"])
@pytest.mark.parametrize("seam", [1e-2, 1e-4])
def test_seams_on_layers_which_are_the_worst_case(rng, algorithm, seam):
    psf = stacks.psf_of("widefield").sum((1, 2))[None]
    scene = np.concatenate([rng.random((20, 400)) ** 8 + 0.02, np.repeat(rng.random((20, 16)), 25, 1)])
    x = reference.convolve(scene, psf).astype(np.float32)
    assert largest_seam(x, step(psf, algorithm, seam=seam), "cpu", 1) < seam


@pytest.mark.parametrize("algorithm", FAST)
@pytest.mark.parametrize(
    ("stack", "psf"),
    [
        ("DeconvolutionSampleVerticalGrid1AU-crop", {"path": "Bead_Image1_crop.tif", "beads": True, "crop": 21}),
        ("Bead_Image1_crop", {"path": "pycudadecon_psf.tif", "beads": True, "crop": 21}),
        ("flowdec_bars_data", {"path": "flowdec_bars_kernel.tif", "crop": 21}),
    ],
)
def test_seams_on_real_stacks(data, algorithm, stack, psf):
    x = tifffile.imread(data / f"microscopy/{stack}.tif")
    middle = x.shape[1] // 2
    x = np.pad(x[:24, middle - 8 : middle + 8], ((0, 0), (0, 0), (0, 200)), "reflect")[..., :200]
    psf = {**psf, "path": data / "microscopy" / psf["path"]}
    assert largest_seam(x, step(psf, algorithm), "cpu", 2) < 0.001


@pytest.mark.parametrize(
    "options",
    [{"tv": 0.01}, {"algorithm": "wiener_butterworth", "iterations": 4}, {"algorithm": "wiener"}, {"varies": True}],
)
def test_verify_agrees_at_the_faces_and_measures_the_seam(folder, client, rng, device, options):
    x = rng.poisson(150, (2, 120, 30)).astype(np.uint16)
    make_zarr("in.zarr", x, (1, 30, 30), dimension_names=list("cyx"))
    options = dict(options)
    psf = rng.random((5, 4))
    psf = {"positions": {"y": [10, 90]}, "sets": [psf, psf**3]} if options.pop("varies", False) else psf
    steps = [step({"channels": [psf, rng.random((3, 3))]}, offset=[100, 120], seam=0.02, **options)]
    description = job(steps, block=[1, 30, 30], device=device)
    hc.run(description, client)
    verdict = verify_job(hc.Job.load(description), None)
    assert verdict.ok
    whole = hc.apply(xr.DataArray(x, dims=list("cyx")), steps, device="cpu").values
    seam = np.abs(read("out.zarr") - whole).max() / whole.max()
    assert verdict.to_dict().get("seam", 0) == pytest.approx(seam, rel=0.3, abs=1e-5)
    assert verdict.to_dict()["relative_error"] == pytest.approx(stacks.error(read("out.zarr"), whole), 0.3, 1e-6)
    assert ("Seams" in str(verdict)) == (options.get("algorithm") != "wiener")
    zarr.open_array("out.zarr")[1, 60, 7] += 0.05 * whole.max()
    assert not verify_job(hc.Job.load(description), None).ok


def test_each_channel_has_its_own_offset_and_plan_shows_its_psf(folder, client, rng):
    x = rng.poisson(150, (2, 20, 30)).astype(np.uint16)
    xr.Dataset({"v": (list("cyx"), x)}, {"c": np.array(["red", "green"], object)}).to_zarr(
        "in.zarr", consolidated=False
    )
    psfs = {"green": rng.random((3, 3)), "red": rng.random((5, 4))}
    for name, psf in psfs.items():
        np.save(f"{name}.npy", psf)
    steps = [step({"channels": {name: f"{name}.npy" for name in psfs}}, offset={"green": 120, "red": 100})]
    run(client, steps)
    expected = [deconvolved(x[0], psfs["red"], offset=100), deconvolved(x[1], psfs["green"], offset=120)]
    assert_close(read("out.zarr/v"), np.stack(expected), 1e-4)
    names = [entry["name"] for entry in plan(steps)["weights"]]
    assert [name.partition("psf, ")[2] for name in names] == [f"channel {name}: {folder}/{name}.npy" for name in psfs]
    assert "channel green" in str(hc.plan(job(steps)))


def test_a_terabyte_fits_16_gb_with_little_wasted_work(folder, as_if_on_an_h100):
    zarr.create_array("in.zarr", shape=(2000, 16000, 16000), chunks=(128,) * 3, dtype="u2")
    psf = scipy.ndimage.gaussian_filter(np.pad([[[1.0]]], [(31, 31), (15, 15), (15, 15)]), [7, 3.5, 3.5])
    for algorithm in FAST:
        found = plan([step(psf, algorithm)], device="cuda", memory="16GB", device_memory="16GB")
        assert found["work"] <= 2.5


def test_preview_shows_several_iteration_counts(folder, rng):
    make_zarr("in.zarr", x := rng.random((6, 20, 30), np.float32))
    psf = rng.random((3, 3, 3))
    picture = hc.preview(job([step(psf), {"compute": "2 * x"}]), {0: 2}, iterations=[2, 5])
    assert_close(picture.after, np.stack([2 * deconvolved(x, psf, iterations=n)[2] for n in (2, 5)]))
    cli("preview", save(job([step(psf.tolist())])), "--iterations", "2,5")
    assert (folder / "preview.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(hc.JobError, match="no step iterates"):
        hc.preview(job([step(psf, "wiener")]), iterations=[2])
    with pytest.raises(hc.JobError, match="iterations"):
        hc.preview(job([step(psf)]), iterations=[0])


def test_preview_shows_several_iteration_counts_with_a_psf_for_each_channel(folder, rng):
    make_zarr("in.zarr", x := rng.random((2, 20, 30), np.float32), dimension_names=list("cyx"))
    psfs = [rng.random((3, 3)), rng.random((5, 3))]
    picture = hc.preview(job([step({"channels": psfs})]), {"c": 1}, iterations=[2, 5])
    assert_close(picture.after, np.stack([deconvolved(x[1], psfs[1], iterations=n) for n in (2, 5)]))
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_richardson_lucy_on_small_dask_chunks_names_deconvolve():
    x = da.zeros((1024, 2048, 2048), "u2", chunks=128)
    with pytest.warns(UserWarning, match="tasks of .* Use deconvolve"):
        hc.apply(x, {"richardson_lucy": {"psf": np.ones((15, 15, 15)), "iterations": 20}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"psf": [1, -1, 3]}, "psf: a PSF must be real.*background: 0"),
        ({"alpha": 0.1}, "alpha is for wiener_butterworth and wiener"),
        ({"algorithm": "wiener", "iterations": 5}, "doesn't iterate"),
        ({"algorithm": "fast"}, "algorithm: expected 'accelerated'"),
        ({"iterations": 10**6}, "iterations: .*2000"),
        ({"tv": 1}, "tv: .*0.1"),
        ({"nan": "interpolate"}, "stay holes. Leave nan out"),
        ({"mode": "wrap"}, "treated as unknown"),
        ({"seam": 0}, "seam: "),
        ({"offset": "nan"}, "finite"),
        ({"offset": [1, 2]}, "offset: offsets by channel need one channel axis"),
        ({"psf": {"disk": 10**5}}, "limit"),
    ],
)
def test_refusals(folder, settings, message):
    make_zarr("in.zarr", np.ones((9, 9)))
    with pytest.raises(hc.JobError, match=message):
        plan([{"deconvolve": {"psf": [1, 2], **settings}}])


def test_infinities_and_complex_values_are_refused(folder, device):
    with pytest.raises(hc.JobError, match="complex.*abs"):
        deconvolved(np.ones(9, complex), [1, 2], device=device)
    x = np.ones((9, 9), np.float32)
    x[1, 1], x[7, 2] = np.nan, np.inf
    make_zarr("in.zarr", x)
    stderr = cli("run", save(job([step([1, 2])], device=device)), status=2).stderr
    assert "the value at [7, 2] is infinite" in " ".join(stderr.split())
    result = hc.apply(x, [{"compute": "x + 0 * x"}, step([1, 2])], device=device)
    np.testing.assert_allclose(result, np.where(np.isfinite(x), 1, np.nan), 1e-5)
