"""Simulated microscope stacks with a known answer, for the tests and the benchmark of deconvolution."""

import functools

import numpy as np
import scipy.ndimage
import scipy.signal

from haloconv.steps.weights.optics import computed_psf
from haloconv.steps.weights.optics_settings import Optics

WATER = {"na": 1.0, "wavelength": "520nm", "index": 1.33}
MICROSCOPES = {
    "lightsheet": ({**WATER, "kind": "lightsheet", "sheet": "2um"}, (0.2, 0.08, 0.08)),
    "confocal": ({**WATER, "kind": "confocal", "excitation": "488nm"}, (0.15, 0.06, 0.06)),
    "widefield": (WATER, (0.3, 0.1, 0.1)),
}
"""The optics, and the voxel size in micrometres."""
LONGEST_PSF = 31
READ_NOISE = 1.5


@functools.cache
def psf_of(microscope):
    optics, voxel = MICROSCOPES[microscope]
    psf = computed_psf(Optics(**optics), voxel)
    psf = psf[tuple(slice(max(0, (n - LONGEST_PSF) // 2), (n + LONGEST_PSF) // 2) for n in psf.shape)]
    return psf / psf.sum()


def add_filament(scene, rng, steps, bend, brightness):
    """Draw a randomly bent line in steps of half a voxel. It wraps around at the faces."""
    turns = np.cumsum(rng.normal(0, bend, (steps, 3)), 0) + rng.normal(size=3)
    path = rng.uniform(0, scene.shape) + np.cumsum(0.5 * turns / np.linalg.norm(turns, axis=1, keepdims=True), 0)
    np.add.at(scene, tuple((path % scene.shape).astype(int).T), brightness)


def puncta(shape, rng):
    """Beads, filaments and hollow cells on a dim background."""
    scene = np.zeros(shape)
    for _ in range(scene.size // 6000):
        scene[tuple(rng.integers(0, shape))] += rng.uniform(10, 40)
    for _ in range(scene.size // 25000):
        add_filament(scene, rng, steps=120, bend=0.15, brightness=2)
    offsets = np.ix_(*[np.arange(-13, 14)] * 3)
    distance = np.sqrt(sum(offset**2 for offset in offsets))
    for _ in range(scene.size // 60000):
        radius = rng.uniform(4, 10)
        place = np.ix_(*((middle + np.arange(-13, 14)) % n for middle, n in zip(rng.integers(0, shape), shape)))
        scene[place] += 0.8 * np.exp(-((distance - radius) ** 2)) + 0.2 * (distance < radius)
    scene = scipy.ndimage.gaussian_filter(scene, 0.7)
    return scene + 0.005 * scene.max()


def nuclei(shape, rng):
    """Solid ellipsoids with a soft texture, on a dim background."""
    scene = np.zeros(shape)
    positions = np.ix_(*map(np.arange, shape))
    for _ in range(max(2, scene.size // 50000)):
        axes = zip(positions, rng.uniform(0, shape), rng.uniform(9, 18, 3))
        is_inside = sum(((position - middle) / radius) ** 2 for position, middle, radius in axes) < 1
        scene[is_inside] = rng.uniform(0.5, 1)
    texture = scipy.ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    scene = scipy.ndimage.gaussian_filter(scene * np.exp(0.3 * texture / texture.std()), 1)
    return scene + 0.02 * scene.max()


def filaments(shape, rng):
    """Bent filaments on an almost black background."""
    scene = np.zeros(shape)
    for _ in range(scene.size // 21000):
        add_filament(scene, rng, steps=250, bend=0.1, brightness=1)
    scene = scipy.ndimage.gaussian_filter(scene, 0.9)
    return scene + 0.001 * scene.max()


def beads(shape, rng):
    """Separate beads on a dim background."""
    scene = scipy.ndimage.gaussian_filter((rng.random(shape) < 2e-4) * rng.uniform(1, 3, shape), 1.2)
    return scene + 0.01 * scene.max()


def tissue(shape, rng):
    """A smooth texture that fills the stack."""
    texture = scipy.ndimage.gaussian_filter(rng.normal(size=shape), 2)
    return np.exp(0.5 * texture / texture.std())


SPECIMENS = {"puncta": puncta, "nuclei": nuclei, "filaments": filaments, "beads": beads, "tissue": tissue}


def stack(psf, counts, shape, seed=0, specimen="puncta"):
    """The truth, and its image with `counts` photons at the brightest. The specimen goes on beyond the faces."""
    rng = np.random.default_rng(seed)
    scene = SPECIMENS[specimen]([n + k - 1 for n, k in zip(shape, psf.shape)], rng)
    blurred = scipy.signal.fftconvolve(scene, psf, "valid")
    scale = counts / blurred.max()
    truth = scale * scene[tuple(slice(k // 2, k // 2 + n) for n, k in zip(shape, psf.shape))]
    return truth, (rng.poisson(scale * blurred) + rng.normal(0, READ_NOISE, shape)).astype(np.float32)


def error(result, truth):
    return float(np.linalg.norm(result - truth) / np.linalg.norm(truth))
