"""The manual's examples, the example jobs, and the package as it is installed elsewhere."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import tifffile
import xarray as xr
import yaml
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.verify import verify_job
from tests import reference
from tests.conftest import ROOT
from tests.helpers import convolution, job, make_zarr, read, save
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("folder")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples(page, client, rng):
    text, names = page.read_text(), {"__name__": "__main__"}
    make_zarr("raw.zarr", rng.integers(0, 99, (16, 64, 64), np.uint16), (8, 32, 32), dimension_names=list("zyx"))
    np.save("psf.npy", rng.random((3, 5, 5)))
    with client.as_current():
        for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(code, names)
            elif language == "yaml":
                example = {**job(convolution([1]), "raw.zarr"), **yaml.safe_load(code)}
                assert hc.Job.load(example).steps
                if page.name == "README.md":
                    assert hc.run(example).to_dict()["state"] == "finished"


def test_the_recipes_are_the_example_jobs():
    recipes = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    names = "deconvolve light_sheet vessels cells matched_filter sources psf_matching moment_map terrain eddies"
    examples = [(ROOT / f"configs/{name}.yaml").read_text() for name in names.split()]
    assert list(map(yaml.safe_load, recipes)) == list(map(yaml.safe_load, examples))


def example(name):
    return shutil.copy(ROOT / f"configs/{name}.yaml", ".")


def test_deconvolving_a_real_stack(client, data):
    os.symlink(data / "microscopy/DeconvolutionSampleVerticalGrid1AU-crop.tif", "stack.tif")
    os.symlink(data / "microscopy/Bead_Image1_crop.tif", "beads.tif")
    hc.run(example("deconvolve"), client)
    before, after = (tifffile.imread(name).astype(float) for name in ("stack.tif", "deconvolved.ome.tif"))
    assert after.sum() == pytest.approx(before.sum(), 0.03)
    assert after.std() > 1.2 * before.std()


def test_light_sheet(client, rng):
    def stack(shape, plane, row, column):
        """A ball that is sheared as the recipe's scan shears it."""
        z, y, x = np.ix_(*(np.arange(length) - centre for length, centre in zip(shape, (plane, row, column))))
        return (100 + rng.poisson(2 + 1000 * np.exp(-((1.49 * z) ** 2 + y**2 + (x + 2.344 * z) ** 2) / 8))).astype("u2")

    tifffile.imwrite("beads.tif", stack((21, 32, 48), 10, 16, 24))
    tifffile.imwrite("lattice.tif", stack((30, 24, 50), 14, 11, 25))
    hc.run(example("light_sheet"), client)
    volume, projection = read("cells.ome.zarr/0"), tifffile.imread("mip.ome.tif").squeeze()
    np.testing.assert_allclose(volume.max(0)[projection > 1], projection[projection > 1], atol=0.501)
    # 14 steps of 2.78 pixels, and 25 pixels at 32.45 degrees.
    assert scipy.ndimage.center_of_mass(np.nan_to_num(projection) ** 2) == pytest.approx((11, 59.98), abs=0.2)
    assert projection[11, 60] > 2000


def test_smoothing_the_chlorophyll_cube(client, data):
    os.symlink(data / "geo/xcube_cube.zarr", "cube.zarr")
    hc.run(example("chlorophyll"), client)
    before, after = (xr.open_zarr(path, consolidated=False).conc_chl[0].values for path in ("cube.zarr", "smooth.zarr"))
    assert np.isnan(after[np.isnan(before)]).all()
    assert np.isfinite(after).sum() > 0.99 * np.isfinite(before).sum()
    assert np.nanstd(after) < np.nanstd(before)


def test_pixel_features(client, rng):
    make_zarr("volume.zarr", x := rng.random((20, 40, 40), np.float32), (20, 20, 20))
    hc.run(example("pixel_features"), client)
    features = read("features.zarr")
    assert len(features) == 20
    assert_close(features[11], scipy.ndimage.gaussian_laplace(x, 3.5), scale=x)
    assert_close(features[17:].sum(0), features[11], scale=x)


def test_flat_field(client, rng):
    make_zarr("raw.zarr", x := rng.poisson(110, (3, 90, 100)).astype("u2"), (1, 32, 32), dimension_names=list("zyx"))
    flat = rng.uniform(0.8, 1.2, (90, 100)).astype("f4")
    flat[20, 30], flat[60, 70] = 0, 1e-12
    tifffile.imwrite("flat.tif", flat)
    hc.run(example("flat_field"), client)
    is_live = flat > 0.5
    even = np.maximum(x - 100.0, 0) / np.where(is_live, flat, np.inf)
    background = scipy.ndimage.gaussian_filter(even, [0, 20, 20]) / scipy.ndimage.gaussian_filter(is_live * 1.0, 20)
    corrected = read("corrected.zarr")
    assert_close(corrected[:, is_live], (even - background)[:, is_live])
    assert np.isnan(corrected[:, ~is_live]).all()


def test_vessels(client):
    z, y, x = np.ix_(np.arange(-16, 16), *[np.arange(-32, 32) / 2] * 2)
    vessel, blob = np.exp(-(z**2 + (y + 8) ** 2) / 8), np.exp(-(z**2 + (y - 8) ** 2 + x**2) / 8)
    make_zarr("raw.zarr", (1000 * (vessel + blob)).astype("u2"), (16, 32, 32), dimension_names=list("zyx"))
    hc.run(example("vessels"), client)
    found = read("vessels.ome.zarr/0")
    assert found[16, 16].min() > 200
    assert found[16, 48, 32] < 50


def test_terrain(client, rng):
    heights = 2000 + 30 * np.tan(np.radians(20)) * np.add.outer(0.6 * np.arange(80), 0.8 * np.arange(60))
    heights[40:] += rng.normal(0, 2, (40, 60))
    heights[5, 5] = heights[10:22, 25:45] = heights[:3, -4:] = -9999
    make_zarr("heights.zarr", heights.astype("f4"), (32, 32), dimension_names=["y", "x"])
    hc.run(example("terrain"), client)
    slope, roughness = result = read("terrain.zarr")
    assert (np.isnan(result) == (heights == -9999)).all()
    is_smooth = heights[:26] != -9999
    np.testing.assert_allclose(slope[:26][is_smooth], 20, atol=0.02)
    assert roughness[:26][is_smooth].max() < 0.01
    for part in (roughness[50:, 15:45], roughness[50:, [0, -1]]):
        assert part.mean() == pytest.approx(2, 0.2)
    assert verify_job(hc.Job.load("terrain.yaml"), None).ok


def test_matched_filter(client, rng):
    variance = rng.uniform(1, 9, (70, 80))
    image = rng.normal(0, np.sqrt(variance))
    faults = rng.integers(0, 500, image.shape)
    faults[30:52, 30:52] = 0
    fits.writeto("image.fits", np.where(faults == 0, np.nan, image))
    fits.writeto("variance.fits", np.select([faults == 1, faults == 2, faults == 3], [np.nan, 0, np.inf], variance))
    hc.run(example("matched_filter"), client)
    psf = scipy.ndimage.gaussian_filter(np.pad([[1.0]], 8), 2)
    weight = (faults > 3) / variance
    signal = reference.correlate(image * weight, psf, "constant")
    with np.errstate(invalid="ignore"):
        expected = signal / np.sqrt(reference.correlate(weight, psf**2, "constant"))
    assert np.isnan(expected).sum() == 6 * 6
    assert_close(read("significance.zarr"), expected, 1e-4)


@pytest.mark.parametrize("origin", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
def test_installed_outside_the_checkout(folder, rng, origin):
    def call(*command, **options):
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    if origin == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    source = next(Path("dist").glob("*.whl")) if origin == "wheel" else f"git+{ROOT.as_uri()}"
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        "site",
        source,
    )
    assert Path("site/haloconv_workers/cuda/kernels/frame.cuh").exists()
    # With -S, the dependencies are found but the editable install is not.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "site"), *site.getsitepackages()])}
    assert str(folder) in call(sys.executable, "-S", "-c", "import haloconv; print(haloconv.__file__)", env=environment)
    x, weights = rng.random((20, 20)), rng.random((3, 4))
    make_zarr("in.zarr", x, (8, 8))
    call(
        sys.executable,
        "-S",
        "site/bin/haloconv",
        "run",
        save(job(convolution(weights), halos="overlap", block=8)),
        env=environment,
    )
    assert_close(read("out.zarr"), reference.convolve(x, weights))
