"""Draws the pictures of docs/recipes.md: each shows a job in configs/, on simulated data."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import scipy.ndimage
import tifffile
import zarr
from astropy.io import fits

import haloconv as hc
from haloconv.inspecting.picture import Panel, side_by_side

ROOT = Path(__file__).resolve().parent.parent
SIDE = 256


def smooth_noise(rng, shape, sigma):
    """With a standard deviation of 1."""
    values = scipy.ndimage.gaussian_filter(rng.normal(size=shape), sigma)
    return values / values.std()


def vessels(rng):
    """Winding tubes among round cells that are as bright, with shot noise."""
    z, y, x = np.ix_(np.arange(-12, 12), *[np.arange(SIDE) / 2] * 2)
    scene = np.zeros((24, SIDE, SIDE))
    for along, across in [(x, y), (y, x)] * 3:
        path = rng.uniform(15, 110) + 12 * np.sin(along / rng.uniform(12, 25) + rng.uniform(0, 6))
        scene = np.maximum(scene, np.exp(-(z**2 + (across - path) ** 2) / (2 * rng.uniform(1, 2.5) ** 2)))
    for middle_y, middle_x in rng.uniform(0, SIDE / 2, (25, 2)):
        scene = np.maximum(scene, np.exp(-(z**2 + (y - middle_y) ** 2 + (x - middle_x) ** 2) / 12))
    counts = 10 * rng.poisson(20 + 60 * scene)
    zarr.create_array("raw.zarr", data=counts.astype(np.uint16), dimension_names=list("zyx"))


def scanned(points, brightness, shape):
    """The light-sheet recipe's stack of points of light, which lie at (z, y, x) micrometres on a coverslip."""
    cos, sin = np.cos(np.radians(32.45)), np.sin(np.radians(32.45))
    z, y, x = points.T
    height, along = x * sin + z * cos, x * cos - z * sin
    stack = np.zeros(shape)
    for plane, image in enumerate(stack):
        weights = brightness * np.exp(-0.5 * ((height - plane * 0.3 * sin) / 0.35) ** 2)
        # The sheet's lower end touches the coverslip.
        columns = (along - plane * 0.3 * cos) / 0.108 + shape[2] - 6
        edges = [np.arange(length + 1) - 0.5 for length in shape[1:]]
        image[...] = scipy.ndimage.gaussian_filter(np.histogram2d(y / 0.108, columns, edges, weights=weights)[0], 1.3)
    return stack


def light_sheet(rng):
    """Round cells on a coverslip, each with a labelled membrane and a few vesicles, and a stack of one bead."""
    points = []
    for centre in [(3.4, 5, 5), (3.4, 6.5, 13), (3.4, 13.5, 8), (3.4, 13, 17.5)]:
        directions = rng.normal(size=(20_000, 3))
        points.append(centre + 3.2 * directions / np.linalg.norm(directions, axis=1, keepdims=True))
        points.append((centre + rng.uniform(-1.6, 1.6, (9, 3))).repeat(80, axis=0))
    cells = scanned(np.concatenate(points), 60, (116, 170, 140))
    bead = scanned(np.array([[2.0, 2.6, 4]]), 50_000, (48, 48, 80))
    for name, light in (("lattice.tif", cells), ("beads.tif", bead)):
        tifffile.imwrite(name, (100 + rng.poisson(light + 2)).astype(np.uint16))


def draw_light_sheet(job):
    """A preview shows one plane, and a skew shows from the side. So this job is run."""
    hc.run(job)
    row = 48
    volume = zarr.open_array("cells.ome.zarr/0")[:, row]
    panels = [
        Panel("input: z against x", tifffile.imread("lattice.tif")[:, row]),
        Panel("volume: z against x", np.where(volume == 0, np.nan, volume)[::-1]),
        Panel("projection", tifffile.imread("mip.ome.tif").squeeze()),
    ]
    (ROOT / "docs/light_sheet.png").write_bytes(side_by_side(panels))


def matched_filter(rng):
    """Faint stars, and noise that grows from left to right."""
    stars = np.zeros((SIDE, SIDE))
    stars[tuple(rng.integers(0, SIDE, (2, 40)))] = rng.uniform(50, 110, 40)
    variance = np.tile(np.linspace(1, 3, SIDE), (SIDE, 1))
    fits.writeto("image.fits", rng.normal(scipy.ndimage.gaussian_filter(stars, 2), np.sqrt(variance)))
    fits.writeto("variance.fits", variance)


def terrain(rng):
    """Hills that are rough near their tops, and a hole."""
    shape = (SIDE, SIDE)
    hills = smooth_noise(rng, shape, 20)
    heights = 1500 + 250 * hills + 20 * smooth_noise(rng, shape, 5) + rng.normal(0, 4, shape) * hills.clip(0)
    heights[170:190, 40:75] = -9999
    zarr.create_array("heights.zarr", data=heights.astype(np.float32), dimension_names=["y", "x"])


if __name__ == "__main__":
    for simulate in (vessels, matched_filter, terrain):
        name = simulate.__name__
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            simulate(np.random.default_rng(0))
            hc.preview(shutil.copy(ROOT / f"configs/{name}.yaml", ".")).save(ROOT / f"docs/{name}.png")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        light_sheet(np.random.default_rng(0))
        draw_light_sheet(shutil.copy(ROOT / "configs/light_sheet.yaml", "."))
