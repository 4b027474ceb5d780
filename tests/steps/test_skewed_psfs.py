"""A PSF for a skewed stack is the image that a point has in that stack."""

import numpy as np
import pytest
import tifffile

import haloconv as hc
from haloconv.steps.weights.optics import computed_psf
from haloconv.steps.weights.optics_settings import Optics
from haloconv.steps.weights.widths import upright_widths
from tests.helpers import job, make_zarr
from tests.reference import assert_close
from tests.steps.regridded import program_of
from tests.steps.test_deskew import beads_in, in_sample, scan, skewed_input, stack_axes

OPTICS = {"na": 1.1, "wavelength": "520nm", "index": 1.33, "kind": "lightsheet", "sheet": "1um"}


def weights_of(weights, step, angle, along):
    axes = stack_axes((64, 128, 128), "zyx", step, angle, along)
    ((linear, _),) = program_of([{"correlate": {"weights": weights}}], axes, "f4").nodes
    return linear.stencil.parts[0]


@pytest.mark.parametrize(("angle", "along"), [(60, "x"), (-60, "y")])
def test_a_computed_psf_follows_the_skew(angle, along):
    """With a shear of two pixels, the planes are those of the upright PSF."""
    psf = weights_of({"optics": OPTICS | {"extent": {"z": "2.4um", "y": 21, "x": 21}}}, 0.4, angle, along)
    upright = computed_psf(Optics(**OPTICS), (0.4 * scan(angle)[1], 0.1, 0.1), extent=(7, 21, 21))
    wide = np.pad(upright / upright.sum(), [(0, 0), (0, 0), (7, 7)])
    expected = np.array([np.roll(plane, -2 * np.sign(angle) * (k - 3), 1) for k, plane in enumerate(wide)])
    psf = psf if along == "x" else psf.transpose(0, 2, 1)
    assert_close(np.pad(psf, [(0, 0), (0, 0), [(35 - psf.shape[2]) // 2] * 2]), expected, 1e-4)


def test_the_widths_of_a_skewed_psf_are_those_of_the_upright_one():
    points = in_sample((25, 21, 101), 0.3, 32.45, "x")
    sigmas = 0.5, 0.2, 0.2
    psf = beads_in(points, [[axis[12, 10, 50] for axis in points]], sigmas)
    widths, voxel_sizes = upright_widths(psf, stack_axes(psf.shape, "zyx", 0.3, 32.45, "x"), [0, 1, 2])
    sizes = [width * voxel.value for width, voxel in zip(widths, voxel_sizes)]
    assert sizes == pytest.approx(2.355 * np.array(sigmas), 0.03)


def test_a_computed_psf_lies_on_the_optical_axis_between_pixels():
    psf = weights_of({"optics": OPTICS}, 0.3, 32.45, "x")
    _, _, x = in_sample(psf.shape, 0.3, 32.45, "x")
    centres = (psf**2 * x).sum((1, 2)) / (psf**2).sum((1, 2))
    bright = psf.sum((1, 2)) > 0.2 * psf.sum((1, 2)).max()
    assert bright.sum() > 5 and np.ptp(centres[bright]) < 0.01


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("step", "angle", "along", "voxels"),
    [
        (0.3, 32.45, "x", [(9, 20, 60), (15, 60, 30), (22, 22, 25), (29, 58, 55), (20, 40, 2)]),
        (0.5, -32.45, "y", [(18, 30, 44)]),
    ],
)
def test_a_psf_from_skewed_beads(rng, step, angle, along, voxels):
    points = in_sample((40, 80, 85), step, angle, along)
    beads = [[axis[voxel] + rng.uniform(-0.06, 0.06) for axis in points] for voxel in voxels]
    sigmas = 0.4, 0.14, 0.14
    image = 100 + rng.poisson(5 + 2000 * beads_in(points, beads, sigmas))
    image[4, 70, 9] = 60_000
    tifffile.imwrite("beads.tif", image.astype("u2"))
    psf = weights_of({"path": "beads.tif", "beads": True}, step, angle, along)
    points = in_sample(psf.shape, step, angle, along)
    expected = beads_in(points, [[axis[tuple(n // 2 for n in psf.shape)] for axis in points]], sigmas)
    assert_close(psf, expected / expected.sum(), 0.04)


@pytest.mark.usefixtures("folder")
def test_a_psf_across_planes_needs_the_axis_of_the_skew():
    make_zarr("in.zarr", np.zeros((8, 9, 10), "u2"), dimension_names=list("zyx"))
    with pytest.raises(hc.JobError, match="three axes"):
        hc.plan(job([{"convolve": {"weights": {"optics": OPTICS}, "axes": ["z", "y"]}}], skewed_input(0.3, 30)))


def bead(shape, step, angle, along):
    """A bead in the middle of a stack. At 90 degrees, the stack is upright."""
    points = in_sample(shape, step, angle, along)
    return beads_in(points, [[axis[tuple(n // 2 for n in shape)] for axis in points]], (0.4, 0.14, 0.14))


@pytest.mark.parametrize(("angle", "along", "beads"), [(32.45, "x", True), (-45, "y", False)])
def test_a_psf_that_was_scanned_with_the_objective(rng, angle, along, beads):
    upright = bead((51, 32, 32), 0.1, 90, "x")
    values = 100 + rng.poisson(5 + 5000 * upright) if beads else upright / upright.sum()
    psf = weights_of({"values": values, "beads": beads, "voxel_size": "0.1um", "skewed": False}, 0.3, angle, along)
    expected = bead(psf.shape, 0.3, angle, along)
    assert_close(psf, expected / expected.sum(), 0.03)


@pytest.mark.parametrize(("step", "angle"), [(0.16, 90), (0.3, -32.45), (0.1, 32.45)])
def test_a_psf_from_another_kind_of_scan_is_refused(step, angle):
    def deconvolution(values, **keys):
        axes = stack_axes((64, 128, 128), "zyx", 0.3, 32.45, "x")
        return program_of([{"deconvolve": {"psf": {"values": values, **keys}}}], axes, "f4")

    other = bead((31, 9, 45), step, angle, "x")
    with pytest.raises(hc.JobError, match="not scanned as the stack was"):
        deconvolution(other)
    with pytest.raises(hc.JobError, match="distance between its planes"):
        deconvolution(other, skewed=False)
    assert deconvolution(other, skewed=True).nodes and deconvolution(bead(other.shape, 0.3, 32.45, "x")).nodes
