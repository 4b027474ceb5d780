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
from astropy.table import Table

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


def points_of_light(rng, shape, heights, sigma):
    """Gaussian spots of these heights, at random voxels."""
    spots = np.zeros(shape)
    spots[tuple(rng.integers(0, shape, (len(heights), len(shape))).T)] = heights
    return scipy.ndimage.gaussian_filter(spots, sigma) * np.prod(np.sqrt(2 * np.pi) * np.array(sigma))


def cells(rng):
    """Nuclei in a round piece of tissue. The mask is eight times coarser."""
    shape = (24, SIDE, SIDE)
    y, x = np.ogrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    is_tissue = np.broadcast_to(np.hypot(y, x) < 0.8, shape)
    nuclei = points_of_light(rng, shape, rng.uniform(250, 450, 900), (0.8, 1.6, 1.6))
    light = 50 + scipy.ndimage.gaussian_filter(is_tissue * 1.0, 2) * (60 + nuclei)
    zarr.create_array("brain.zarr", data=rng.poisson(light).astype(np.uint16), dimension_names=list("zyx"))
    tifffile.imwrite("tissue.tif", is_tissue[4::8, 4::8, 4::8].astype(np.uint8), photometric="minisblack")


def sky_header(arcseconds, **cards):
    """A header whose pixels have this size."""
    sky = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CRVAL1": 150.1, "CRVAL2": 2.2}
    return fits.Header(sky | {"CDELT1": -arcseconds / 3600, "CDELT2": arcseconds / 3600} | cards)


def sources(rng):
    """Stars from well below the noise to well above it, on a background that varies by more than the noise."""
    shape = (2 * SIDE, 2 * SIDE)
    stars = points_of_light(rng, shape, rng.lognormal(0.8, 0.8, 90), (1.4, 1.4))
    image = 50 + 2.5 * np.linspace(0, 1, shape[1]) + rng.normal(stars, 1)
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(image, sky_header(0.06), name="SCI")]).writeto("field.fits")


def psf_matching(rng):
    """Sharp stars with shot noise, flagged hot pixels, and a kernel that widens their PSF."""
    shape = (SIDE // 2, SIDE // 2)
    stars = points_of_light(rng, shape, rng.lognormal(2.2, 0.6, 30), (1, 1))
    error = np.sqrt(1 + stars / 4)
    flags = (rng.random(shape) < 0.003).astype(np.uint32)
    arrays = {"SCI": rng.normal(stars, error) + 30 * flags, "ERR": error, "DQ": flags}
    hdus = [fits.ImageHDU(values, sky_header(0.06), name=name) for name, values in arrays.items()]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("cal.fits")
    profile = np.exp(-0.5 * (np.arange(-8, 9) / 2) ** 2)
    fits.writeto("kernel.fits", np.outer(profile, profile))


def draw_psf_matching(job):
    hc.run(job)
    panels = [Panel("input", fits.getdata("cal.fits", "SCI"))]
    panels += [Panel(name, fits.getdata("matched.fits", name)) for name in ("SCI", "ERR")]
    (ROOT / "docs/psf_matching.png").write_bytes(side_by_side(panels))


def moment_map(rng):
    """A tilted disk that rotates, in channels whose beams grow from 6 to 8 arcseconds."""
    y, x = np.ogrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    radius = np.hypot(x, 1.7 * y)
    disk = np.exp(-((radius / 0.6) ** 2)) * (1 + 0.6 * np.cos(2 * np.arctan2(1.7 * y, x) - 12 * radius))
    velocities = 2.5 * np.arange(-20, 20)[:, None, None]
    cube = disk * np.exp(-0.5 * ((velocities - 40 * x / np.hypot(radius, 0.15)) / 5) ** 2)
    widths = np.linspace(6, 8, len(cube))
    for plane, width in zip(cube, widths):
        plane[...] = scipy.ndimage.gaussian_filter(rng.normal(plane, 0.5), width / 2.355 / 1.5)
    header = sky_header(1.5, CTYPE3="VRAD", CUNIT3="km/s", CDELT3=2.5, BUNIT="Jy/beam", CASAMBM=True)
    columns = {"BMAJ": widths, "BMIN": widths, "BPA": 0 * widths, "CHAN": np.arange(len(cube)), "POL": 0 * widths}
    beams = fits.BinTableHDU(Table(columns, units=["arcsec", "arcsec", "deg", None, None]), name="BEAMS")
    fits.HDUList([fits.PrimaryHDU(cube.astype(np.float32), header), beams]).writeto("cube.fits")


def terrain(rng):
    """Hills that are rough near their tops, and a hole."""
    shape = (SIDE, SIDE)
    hills = smooth_noise(rng, shape, 20)
    heights = 1500 + 250 * hills + 20 * smooth_noise(rng, shape, 5) + rng.normal(0, 4, shape) * hills.clip(0)
    heights[170:190, 40:75] = -9999
    zarr.create_array("heights.zarr", data=heights.astype(np.float32), dimension_names=["y", "x"])


if __name__ == "__main__":
    for simulate in (vessels, cells, matched_filter, sources, moment_map, terrain):
        name = simulate.__name__
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            simulate(np.random.default_rng(0))
            hc.preview(shutil.copy(ROOT / f"configs/{name}.yaml", ".")).save(ROOT / f"docs/{name}.png")
    for simulate, draw in ((light_sheet, draw_light_sheet), (psf_matching, draw_psf_matching)):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            simulate(np.random.default_rng(0))
            draw(shutil.copy(ROOT / f"configs/{simulate.__name__}.yaml", "."))
