"""Computed PSFs, and those made from images of beads."""

from pathlib import Path

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import scipy.special
import tifffile
import xarray as xr
import zarr

import haloconv as hc
from haloconv.inspecting.weights import save_weights
from haloconv.steps.weights.beads import psf_of_beads, psf_of_skewed_beads
from haloconv.steps.weights.optics import computed_psf
from haloconv.steps.weights.optics_settings import Optics
from tests.helpers import cli, cli_json, convolution, job, make_zarr, plan, run, save
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
WATER = {"na": 1.0, "wavelength": "520nm", "index": 1.33}
VOXEL = {"path": "in.zarr", "voxel_size": ["0.2um", "0.1um", "0.1um"]}


def computed(voxel, volume=None, **options):
    """By default the volume is so small that the PSF is only its core."""
    return computed_psf(Optics.model_validate(WATER | options), voxel, volume or [1] * len(voxel))


def widths(psf, voxel):
    """At half maximum, along each axis through the middle."""
    middle = [n // 2 for n in psf.shape]
    lines = [psf[(*middle[:axis], slice(None), *middle[axis + 1 :])] for axis in range(psf.ndim)]
    return [size * scipy.signal.peak_widths(line, [line.argmax()])[0][0] for line, size in zip(lines, voxel)]


def test_the_focal_plane_is_airys_pattern():
    psf = computed([0.01, 0.013])
    y, x = np.ix_(*(size * (np.arange(n) - n // 2) for n, size in zip(psf.shape, [0.01, 0.013])))
    argument = 2 * np.pi / 0.52 * np.maximum(np.hypot(y, x), 1e-9)
    assert_close(psf / psf.max(), (2 * scipy.special.j1(argument) / argument) ** 2, 1e-3)


def test_widths_are_those_of_theory():
    voxel = [0.04, 0.025, 0.025]
    axial, lateral = 0.886 * 0.52 / (1.33 - np.sqrt(1.33**2 - 1)), 0.514 * 0.52
    assert widths(computed(voxel), voxel) == pytest.approx([axial, lateral, lateral], 0.02)
    # Two like Gaussians multiply to one that is the square root of 2 narrower.
    closed = computed(voxel, kind="confocal", excitation="520nm", pinhole=0.05)
    assert widths(closed, voxel) == pytest.approx(np.array([axial, lateral, lateral]) / np.sqrt(2), 0.04)
    sheet = computed(voxel, kind="lightsheet", sheet="0.5um")
    assert widths(sheet, voxel) == pytest.approx([(axial**-2 + 0.5**-2) ** -0.5, lateral, lateral], 0.03)


def test_spherical_aberration_lengthens_and_skews_a_psf_that_stays_centred():
    voxel, oil = [0.1, 0.1, 0.1], {"na": 1.2, "index": 1.518}
    psf = computed(voxel, **oil, sample_index=1.33, depth="20um")
    assert psf.argmax() == psf.size // 2
    assert widths(psf, voxel)[0] > 1.2 * widths(computed(voxel, **oil), voxel)[0]
    on_axis = psf[:, psf.shape[1] // 2, psf.shape[2] // 2]
    assert on_axis[len(psf) // 2 + 1 :].sum() > 1.2 * on_axis[: len(psf) // 2].sum()


def test_optics_follows_the_images_axes_and_voxel_size():
    sizes = {"y": 0.1, "x": 0.13, "z": 0.3}
    expected = computed_psf(Optics(**WATER), [0.3, 0.1, 0.13], extent=[11, 21, 15]).transpose(1, 2, 0)
    point = np.zeros((21, 15, 11))
    point.flat[point.size // 2] = 1
    coordinates = {dim: (dim, np.arange(n) * sizes[dim], {"units": "um"}) for dim, n in zip(sizes, point.shape)}
    optics = WATER | {"extent": {"z": "3.3um", "y": "2.1um", "x": 15}}
    result = hc.convolve(xr.DataArray(point, coordinates, list(sizes)), {"optics": optics}, mode="constant")
    assert_close(result, expected / expected.sum(), 1e-9)


@pytest.mark.parametrize(
    ("change", "source", "message"),
    [
        ({}, "in.zarr", "Give input.voxel_size"),
        ({"wavelength": 520}, VOXEL, "wavelength: .*with a unit"),
        ({"wavelength": "520um"}, VOXEL, "Check its unit"),
        ({"na": 1.4}, VOXEL, "under the index"),
        ({"kind": "confocal"}, VOXEL, "needs excitation"),
        ({"sheet": "2um"}, VOXEL, "is for kind: lightsheet"),
        ({"extent": "2s"}, VOXEL, "optics.extent: .*does not convert"),
        ({"extent": "1m"}, VOXEL, "limit"),
        ({"depth": "2um"}, VOXEL, "go together"),
        ({"depth": "2m", "sample_index": 1.5}, VOXEL, "too many wavelengths"),
        ({}, {"path": "in.zarr", "voxel_size": "0.1nm"}, "limit"),
    ],
)
def test_wrong_optics_are_named(change, source, message):
    make_zarr("in.zarr", np.ones((9, 9, 9)))
    with pytest.raises(hc.JobError, match=message):
        plan(convolution({"optics": WATER | change}), source)


def fourier_psf(shape, voxel, wavelength=0.52, fine=3):
    """The widefield PSF of WATER's objective, from the Fourier transform of its pupil on a grid of finer pixels."""
    size = 4 * max(shape[1:]) * fine
    frequencies = np.hypot(*np.ix_(*[scipy.fft.fftfreq(size, voxel[1] / fine)] * 2))
    pupil = np.clip((1 / wavelength - frequencies) * size * voxel[1] / fine + 0.5, 0, 1)
    axial = np.sqrt(np.maximum((1.33 / wavelength) ** 2 - frequencies**2, 0))
    middle = np.ix_(*(np.arange(n * fine) - n * fine // 2 for n in shape[1:]))
    planes = [
        np.abs(scipy.fft.ifft2((pupil * np.exp(2j * np.pi * z * axial)).astype("c8"))[middle]) ** 2
        for z in voxel[0] * np.arange(shape[0] // 2 + 1)
    ]
    psf = np.array(planes[:0:-1] + planes, float).reshape(shape[0], shape[1], fine, shape[2], fine).sum((2, 4))
    return psf / psf.sum()


def test_a_computed_widefield_psf_removes_the_haze_of_a_ball(device, rng):
    shape, voxel = (29, 41, 41), (0.5, 0.25, 0.25)
    axes = [size * (np.arange(n) - n // 2) for n, size in zip(shape, voxel)]
    distance = np.sqrt(sum(axis**2 for axis in np.ix_(*axes)))
    truth, whole = 1000.0 * (distance < 2.5), fourier_psf(shape, voxel)
    x = rng.poisson(np.maximum(scipy.signal.fftconvolve(truth, whole, "same"), 0)).astype("u2")
    x = xr.DataArray(x, {dim: (dim, axis, {"units": "um"}) for dim, axis in zip("zyx", axes)}, list("zyx"))
    ours, best = (hc.apply(x, {"deconvolve": {"psf": psf}}, device=device).values for psf in ({"optics": WATER}, whole))
    assert np.linalg.norm(ours - truth) < 1.15 * np.linalg.norm(best - truth)
    assert ours[distance < 2].mean() == pytest.approx(1000, 0.12)
    assert ours[distance > 3].sum() < 0.03 * ours.sum()


@pytest.mark.parametrize("kind", ["confocal", "lightsheet"])
def test_confocal_and_light_sheet_psfs_hold_nearly_all_their_light(kind):
    shape, voxel = (41, 41, 41), (0.3, 0.2, 0.2)
    whole = fourier_psf(shape, voxel)
    if kind == "lightsheet":
        options = {"sheet": "3um"}
        whole *= (0.5 ** (0.3 * np.arange(-20, 21) / 1.5) ** 2)[:, None, None]
    else:
        options = {"excitation": "520nm", "pinhole": 3}
        pinhole = np.clip(3 * 0.61 * 0.52 / 0.2 + 0.5 - np.hypot(*np.ogrid[-6:7, -6:7]), 0, 1)
        whole *= scipy.signal.fftconvolve(whole, pinhole[None], "same")
    psf = computed(voxel, shape, kind=kind, **options)
    psf = np.pad(psf, [((n - own) // 2,) * 2 for n, own in zip(shape, psf.shape)])
    assert np.abs(psf / psf.sum() - whole / whole.sum()).sum() < 0.08


@pytest.mark.parametrize("shape", [(2000, 16000, 16000), (100, 2048, 2048)])
def test_a_large_widefield_volume_is_planned_in_ordinary_memory(shape):
    zarr.create_array("in.zarr", shape=shape, chunks=(64, 128, 128), dtype="u2")
    found = plan([{"deconvolve": {"psf": {"optics": WATER}}}], VOXEL, memory="16GB", workers=1, device="cpu")
    assert min(found["weights"][0]["shape"]) > 60
    assert found["host_bytes"] <= 16e9


def test_a_saved_widefield_psf_is_not_called_background():
    make_zarr("in.zarr", np.ones((9, 9, 9)))
    psf = computed([0.2, 0.1, 0.1])[:, 10:-10, 10:-10]
    np.save("psf.npy", psf)
    assert plan(convolution("psf.npy"))["warnings"] == []
    np.save("psf.npy", psf + psf.max() / 50)
    assert "mostly background" in plan(convolution("psf.npy"))["warnings"][0]


def bead(shape, centre, sigmas=(2.5, 1.3, 1.6)):
    offsets = np.ix_(*((np.arange(n) - c) / sigma for n, c, sigma in zip(shape, centre, sigmas)))
    return np.exp(-0.5 * sum(offset**2 for offset in offsets))


def test_several_noisy_beads_are_averaged_and_bad_ones_left_out(rng):
    shape = 50, 130, 130
    good = [(24 + rng.uniform(-3, 3), y + rng.random(), x + rng.random()) for y in (20, 65) for x in (20, 65, 105)]
    bad = [(25, 108, 20), (25, 108, 28), (1, 108, 65), (25, 108, 104), (25, 108, 105)]
    image = 100 + rng.poisson(5 + sum(300 * bead(shape, centre) for centre in good + bad))
    image[10, 40, 40] = 60_000
    psf, counts = psf_of_beads(image.astype("u2"))
    assert counts._asdict() == {"used": 6, "at_edge": 1, "near_another": 2, "too_bright": 1}
    assert max(psf.shape) < 30
    expected = bead(psf.shape, np.array(psf.shape) // 2)
    assert_close(psf / psf.sum(), expected / expected.sum(), 0.06)


@pytest.mark.parametrize(
    ("others", "counts"),
    [
        pytest.param([(60 + y, 60 + x, 1500) for y in (-2, 0, 2) for x in (-2, 0, 2)], (3, 0, 0, 1), id="clump"),
        pytest.param([(60, 60, 1000), (60, 74, 400)], (3, 0, 2, 0), id="dim neighbour"),
        pytest.param([(60, 60, 1500), (60, 90, 150)], (4, 0, 0, 0), id="speck"),
        pytest.param([(60, 60, 20_000), (60, 90, 20_000), (20, 90, 20_000)], (3, 0, 0, 3), id="saturated"),
    ],
)
def test_other_spots_dont_spoil_the_psf(rng, others, counts):
    shape = 30, 80, 110
    spots = [(20, 20, 1000), (20, 55, 1000), (60, 20, 1000), *others]
    image = np.minimum(100 + rng.poisson(5 + sum(height * bead(shape, (15, y, x)) for y, x, height in spots)), 8191)
    psf, found = psf_of_beads(image)
    assert found == counts
    expected = bead(psf.shape, np.array(psf.shape) // 2)
    assert_close(psf / psf.sum(), expected / expected.sum(), 0.04)


@pytest.mark.parametrize("places", [[(48, 48)], [(24, 24), (24, 72), (72, 25), (71, 72)]])
def test_beads_keep_the_haze_that_lies_under_the_noise(rng, places):
    whole = computed_psf(Optics(**WATER), (0.3, 0.12, 0.12), extent=(25, 95, 95))
    points = np.zeros((1, 96, 96))
    points[0][tuple(zip(*places))] = 1500
    image = 100 + rng.poisson(np.maximum(scipy.signal.fftconvolve(whole, points)[:, 47:-47, 47:-47], 0))
    psf, _ = psf_of_beads(np.rint(image + rng.normal(0, 2, image.shape)))
    planes, expected = psf.sum((1, 2)), whole.sum((1, 2))
    assert planes.sum() / planes[len(psf) // 2] == pytest.approx(expected.sum() / expected[12], 0.2)


def test_a_real_bead(data):
    path = str(data / "microscopy/pycudadecon_psf.tif")
    psf, _ = psf_of_beads(tifffile.imread(path))
    assert np.abs(np.subtract(scipy.ndimage.center_of_mass(psf), np.array(psf.shape) // 2)).max() < 1
    raw = tifffile.imread(path).astype(float)
    # The camera's offset drifts by 13 counts over the planes, and none of that may pass for haze.
    assert psf[:, :10, :10].mean() < 0.1
    assert psf.sum() == pytest.approx((raw - np.median(raw, (1, 2), keepdims=True)).sum(), 0.3)
    make_zarr("in.zarr", np.ones((9, 9, 9)))
    assert plan(convolution({"path": path, "beads": True}))["warnings"] == []
    assert "noise once" in plan(convolution({"path": path, "background": "median"}))["warnings"][0]


def test_beads_are_resampled_and_make_another_job(client, rng):
    make_zarr("in.zarr", np.ones((9, 9, 9)))
    np.save("beads.npy", rng.poisson(100 + 5000 * bead((40, 40, 40), (18, 21, 17))))
    run(client, convolution("beads.npy"), VOXEL)
    with pytest.raises(hc.JobError, match="another job"):
        plan(convolution({"path": "beads.npy", "beads": True}), VOXEL)
    point = np.pad([[[1.0]]], 12)
    image = xr.DataArray(point, {dim: (dim, np.arange(25.0), {"units": "um"}) for dim in "zyx"}, list("zyx"))
    psf = hc.convolve(image, {"path": "beads.npy", "beads": True, "voxel_size": ["0.5um", "1um", "1um"]}).values
    assert psf.sum() == pytest.approx(1)
    assert widths(psf, [1, 1, 1]) == pytest.approx(2.355 * np.array([1.25, 1.3, 1.6]), 0.07)


def test_an_image_without_beads_is_refused(rng):
    with pytest.raises(hc.JobError, match="beads: no bead stands out"):
        hc.convolve(np.ones((9, 9)), {"values": rng.poisson(100, (60, 60)), "beads": True})


@pytest.mark.parametrize("measure", [psf_of_beads, lambda image: psf_of_skewed_beads(image, 0.3)])
def test_saturated_beads_are_refused(rng, measure):
    with pytest.raises(hc.JobError, match="saturated"):
        measure(np.minimum(rng.poisson(100 + 9000 * bead((30, 40, 40), (15, 20, 20))), 4095))


def test_the_command_saves_the_treated_weights_and_draws_them():
    make_zarr("in.zarr", np.ones((9, 9, 9)), dimension_names=list("zyx"))
    steps = convolution({"optics": WATER}) + convolution({"values": [1, 2, 5], "normalize": True})
    psf, row = cli_json("weights", save(job(steps, VOXEL)), "--out", "saved")["weights"]
    expected = computed([0.2, 0.1, 0.1], (9, 9, 9))
    assert_close(np.load(psf["path"]), expected / expected.sum())
    assert (row["axes"], np.load(row["path"]).tolist()) == (["x"], [0.125, 0.25, 0.625])
    assert Path(psf["picture"]).read_bytes().startswith(b"\x89PNG")
    Path(row["path"]).write_text("mine")
    assert "holds something else" in cli("weights", "job.yaml", "--out", "saved", status=2).stderr
    assert Path(row["path"]).read_text() == "mine"


def test_the_command_gives_a_psfs_widths_and_its_beads(rng):
    shape, sigmas = (30, 60, 60), np.array([2.5, 1.3, 1.6])
    centres = [(15, 15, 15), (15, 15, 45), (15, 45, 15), (1, 45, 45)]
    np.save("beads.npy", 100 + rng.poisson(sum(3000 * bead(shape, centre, sigmas) for centre in centres)))
    make_zarr("in.zarr", np.ones((9, 9, 9)), dimension_names=list("zyx"))
    steps = [{"deconvolve": {"psf": {"path": "beads.npy", "beads": True}, "iterations": "auto"}}]
    saved = save_weights(hc.Job.load(job(steps, VOXEL)), "saved")
    widths = saved.to_dict()["weights"][0]["fwhm"]
    assert [width["voxels"] for width in widths] == pytest.approx(2.355 * sigmas, 0.03)
    assert [width["size"] for width in widths] == pytest.approx(2.355 * sigmas * [0.2, 0.1, 0.1], 0.03)
    assert "z 5.9 voxels (1.18 um)" in str(saved)
    assert "3 used; left out: 1 at an edge" in str(saved)
