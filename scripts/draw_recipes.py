"""Draws the pictures of docs/recipes.md: each is the preview of a job in configs/, on simulated data."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import scipy.ndimage
import zarr
from astropy.io import fits

import haloconv as hc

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
