"""Computes a microscope's PSF with the scalar model of Gibson and Lanni (1992). Raises JobError."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from haloconv.base import limits
from haloconv.steps.sampled_gaussian import FWHM_IN_SIGMAS
from haloconv.steps.weights.load import check_size
from haloconv.steps.weights.optics_settings import Optics, micrometres
from haloconv.steps.weights.psf import trimmed
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_CORE_INTENSITY = 0.01
"""A PSF's core ends along z where the intensity on the axis stays under this share of the peak."""
_CORE_AIRY_RADII = 4
_HAZE_DEPTHS_OF_FIELD = 64
_HAZE_AIRY_RADII = 64
_HAZE_SHEETS = 1.5
_HAZE_VOXELS = 128
"""By default the haze ends at the nearest of these four distances from the peak."""
_BLOCK_REACHES = 12
"""The smallest block of a deconvolution is about this many times as long as the haze reaches, halos included."""
_MARGIN_REACHES = 4
"""A whole axis is longer by about this many reaches, with its margins and the padding of an FFT."""
_BLOCK_VOXELS = 1 << 26
"""By default the haze is cut until the smallest block has at most this many voxels, which need about 3 GB."""
_LOST_LIGHT = 0.01
"""By default the ends of an axis are left out where they hold at most this share of the light."""
_RADII_PER_AIRY_RADIUS = 32
_LEVELS = 1 << 24
_MOST_RAYS = 1 << 13
_MOST_RADII = 1 << 14
_RADII_AT_ONCE = 512
_MOST_SUBSAMPLES = 15
_MOST_PLANE_SAMPLES = 1 << 24


def _intensity(optics: Optics, wavelength: float, planes: Array, radii: Array) -> Array:
    """The intensity by plane and by distance from the axis, both in micrometres.

    A higher plane is a focus deeper in the sample.
    """
    from scipy.special import j0

    depth = micrometres(optics.depth)
    wavenumber = 2 * math.pi / wavelength

    def paths(pupil: Array) -> Array:
        in_immersion = np.sqrt(optics.index**2 - (optics.na * pupil) ** 2)
        # Beyond the critical angle the root is imaginary, and the wave decays.
        in_sample = np.sqrt((optics.sample_index or optics.index) ** 2 - (optics.na * pupil) ** 2 + 0j)
        return depth * (in_sample - in_immersion) - planes[:, None] * in_immersion

    longest = np.ptp(paths(np.linspace(0, 1, 9)).real, axis=1).max() + optics.na * radii.max()
    if not (rays := 256 + 24 * longest / wavelength) <= _MOST_RAYS:
        raise JobError("this PSF spreads over too many wavelengths to compute.", "Check depth, extent and voxel size.")
    pupil = (np.arange(int(rays)) + 0.5) / int(rays)
    waves = np.exp(1j * wavenumber * paths(pupil)) * pupil
    intensity = np.empty((len(planes), len(radii)))
    for start in range(0, len(radii), _RADII_AT_ONCE):
        part = slice(start, start + _RADII_AT_ONCE)
        bessel = j0(wavenumber * optics.na * np.outer(pupil, radii[part]))
        intensity[:, part] = (waves.real @ bessel) ** 2 + (waves.imag @ bessel) ** 2
    return intensity


def _sheet(optics: Optics, offsets: Array) -> Array:
    """The illumination at these distances from the focus."""
    if optics.sheet is None:
        return np.ones(len(offsets))
    return np.exp(-0.5 * (offsets * FWHM_IN_SIGMAS / micrometres(optics.sheet)) ** 2)


def _airy_radius(optics: Optics) -> float:
    return 0.61 * micrometres(optics.wavelength) / optics.na


def _depth_of_field(optics: Optics) -> float:
    return micrometres(optics.wavelength) / (optics.index - math.sqrt(optics.index**2 - optics.na**2))


def _focus_and_core(optics: Optics) -> tuple[float, float]:
    """The plane of the peak, and how far from it the PSF's core goes along z."""
    shift = micrometres(optics.depth) * (optics.index / (optics.sample_index or optics.index) - 1)
    planes = shift + np.linspace(-1, 1, 2001) * (4 * _depth_of_field(optics) + 2 * abs(shift))
    on_axis = _intensity(optics, micrometres(optics.wavelength), planes, np.zeros(1))[:, 0]
    offsets = planes - planes[on_axis.argmax()]
    on_axis *= _sheet(optics, offsets)
    return float(planes[0] - offsets[0]), float(np.abs(offsets[on_axis >= _CORE_INTENSITY * on_axis.max()]).max())


def _smallest_block(reaches: Sequence[int], volume: Sequence[int]) -> int:
    return math.prod(
        min(length + _MARGIN_REACHES * reach, _BLOCK_REACHES * reach + 1) for reach, length in zip(reaches, volume)
    )


def _default_reaches(optics: Optics, core_depth: float, voxel: Sequence[float], volume: Sequence[int]) -> list[int]:
    """How many voxels a PSF reaches from its peak: the core, and as much haze as fits the volume and memory.

    Every plane of a widefield PSF holds as much light as the focal one. So the PSF is as large as the stack.
    """

    def in_voxels(depth: float, radius: float) -> list[int]:
        lengths = [depth, radius, radius][-len(voxel) :]
        return [math.ceil(min(length / size, limits.AXIS_LENGTH)) for length, size in zip(lengths, voxel)]

    airy_radius = _airy_radius(optics)
    cores = in_voxels(core_depth, max(_CORE_AIRY_RADII * airy_radius, core_depth * optics.na / optics.index))
    haze_depth = _HAZE_SHEETS * micrometres(optics.sheet) or _HAZE_DEPTHS_OF_FIELD * _depth_of_field(optics)
    hazes = in_voxels(haze_depth, _HAZE_AIRY_RADII * airy_radius)
    for most in range(_HAZE_VOXELS, 0, -1):
        reaches = [min(haze, length // 2, most) for haze, length in zip(hazes, volume)]
        if _smallest_block(reaches, volume) <= _BLOCK_VOXELS:
            break
    return list(map(max, cores, reaches))


def _overlap(distance: Array, first: float, second: Array) -> Array:
    """The area that two disks with these radii share, when their centres lie this far apart."""
    distance, second = np.maximum(distance, 1e-6), np.maximum(second, 1e-6)
    area = np.zeros(())
    for own, other in ((first, second), (second, first)):
        angle = np.arccos(np.clip((distance**2 + own**2 - other**2) / (2 * distance * own), -1, 1))
        area = area + own**2 * (angle - np.sin(2 * angle) / 2)
    return area


def _through_pinhole(profiles: Array, radius: float) -> Array:
    """Radial profiles, each summed over a disk around every sample. The disk's radius is in samples."""
    import scipy.sparse

    count = profiles.shape[1]
    band = np.arange(-math.ceil(radius) - 1, math.ceil(radius) + 2)
    centres, rings = np.broadcast_arrays(np.arange(count)[:, None], np.arange(count)[:, None] + band)
    exists = (rings >= 0) & (rings < count)
    centres, rings = centres[exists], rings[exists]
    areas = _overlap(centres, radius, rings + 0.5) - _overlap(centres, radius, rings - 0.5)
    return np.maximum(profiles @ scipy.sparse.csr_array((areas, (rings, centres)), shape=(count, count)), 0)


def _samples_a_pixel(reaches: Sequence[int], pixel: Sequence[float], detail: float) -> list[int]:
    """The numbers of samples across a pixel that lie about `detail` apart. They are odd, so one lies in its middle."""
    counts = [min(math.ceil(min(size / detail, 99)) | 1, _MOST_SUBSAMPLES) for size in pixel]
    if math.prod((reach + 1) * count for reach, count in zip(reaches, counts)) > _MOST_PLANE_SAMPLES:
        raise JobError("this PSF is too wide to compute.", "Check the voxel size, or give a smaller extent.")
    return counts


def _in_pixels(profiles: Array, radii: Array, reaches: Sequence[int], pixel: Sequence[float], detail: float) -> Array:
    """Radial profiles as planes, in which each pixel sums samples that lie about `detail` apart."""
    import scipy.sparse

    counts = _samples_a_pixel(reaches, pixel, detail)
    # One quadrant is computed, and mirrored.
    y, x = np.ix_(*(np.arange((reach + 1) * count) for reach, count in zip(reaches, counts)))
    pixels = y // counts[0] * (reaches[1] + 1) + x // counts[1]
    distances = np.hypot((y - counts[0] // 2) * pixel[0] / counts[0], (x - counts[1] // 2) * pixel[1] / counts[1])
    is_inside = distances < radii[-2]
    shares, below = np.modf(distances[is_inside] / radii[1])
    size = len(radii), (reaches[0] + 1) * (reaches[1] + 1)
    quadrants = np.zeros((len(profiles), size[1]))
    for weights, rows in ((1 - shares, below), (shares, below + 1)):
        quadrants += profiles @ scipy.sparse.csr_array((weights, (rows.astype(int), pixels[is_inside])), shape=size)
    corners = quadrants.reshape(len(profiles), reaches[0] + 1, reaches[1] + 1)
    return np.pad(corners, [(0, 0), (reaches[0], 0), (reaches[1], 0)], "reflect")


def _in_skewed_pixels(
    profiles: Array, radii: Array, reaches: Sequence[int], pixel: Sequence[float], detail: float, shear: float
) -> Array:
    """As `_in_pixels`, for planes that each lie `shear` columns further along. They are wider, to hold the shifts."""
    down, across = _samples_a_pixel(reaches, pixel, detail)
    middle = len(profiles) // 2
    half_width = reaches[1] + math.ceil(middle * abs(shear))
    check_size((len(profiles), 2 * reaches[0] + 1, 2 * half_width + 1))
    halves = np.zeros((len(profiles), reaches[0] + 1, 2 * half_width + 1))
    y = (np.arange((reaches[0] + 1) * down) - down // 2) / down
    x = (np.arange((2 * reaches[1] + 1) * across) - across // 2) / across - reaches[1]
    for index, profile in enumerate(profiles):
        axis_at = (middle - index) * shear
        distances = np.hypot(y[:, None] * pixel[0], (x + round(axis_at) - axis_at) * pixel[1])
        samples = np.interp(distances, radii, profile, right=0).reshape(reaches[0] + 1, down, -1, across)
        first = half_width + round(axis_at) - reaches[1]
        halves[index, :, first : first + 2 * reaches[1] + 1] = samples.sum(axis=(1, 3))
    return np.pad(halves, [(0, 0), (reaches[0], 0), (0, 0)], "reflect")


def computed_psf(
    optics: Optics,
    voxel: Sequence[float],
    volume: Sequence[int] | None = None,
    extent: Sequence[float] | None = None,
    shear: float = 0,
) -> Array:
    """The PSF for voxels of these micrometres along (z, y, x), or its focal plane for (y, x).

    `volume` is the image's shape, which bounds the default size. `extent` is the size in voxels, or 0 for the default.
    In a skewed stack, each plane lies `shear` pixels further along x. The sizes are then those before the shear.
    """
    airy_radius = _airy_radius(optics)
    focus, core_depth = _focus_and_core(optics)
    is_stack = len(voxel) == 3
    extent = extent or [0] * len(voxel)
    defaults = _default_reaches(optics, core_depth * is_stack, voxel, volume or [limits.AXIS_LENGTH] * len(voxel))
    reaches = [round(min(size, limits.AXIS_LENGTH)) // 2 if size else own for size, own in zip(extent, defaults)]
    shape = tuple(2 * reach + 1 for reach in reaches)
    check_size(shape)
    offsets = np.arange(-reaches[0], reaches[0] + 1) * voxel[0] if is_stack else np.zeros(1)

    pinhole_radius = (optics.pinhole or 1) * airy_radius if optics.excitation else 0
    corner = math.hypot(*((reach + 0.5) * size for reach, size in zip(reaches[-2:], voxel[-2:])))
    cone_radius = offsets[-1] * math.tan(math.asin(optics.na / optics.index))
    farthest = min(corner, cone_radius + 2 * _HAZE_AIRY_RADII * airy_radius) + pinhole_radius
    step = airy_radius / _RADII_PER_AIRY_RADIUS
    if farthest / step > _MOST_RADII:
        raise JobError("this PSF is too wide to compute.", "Check the voxel size, or give a smaller extent.")
    radii = step * np.arange(math.ceil(farthest / step) + 2)
    profiles = _intensity(optics, micrometres(optics.wavelength), focus + offsets, radii)
    profiles *= _sheet(optics, offsets)[:, None]
    if optics.excitation:
        profiles = _through_pinhole(profiles, pinhole_radius / step)
        profiles *= _intensity(optics, micrometres(optics.excitation), focus + offsets, radii)
    sampling = profiles, radii, reaches[-2:], voxel[-2:], airy_radius / 12
    psf = _in_skewed_pixels(*sampling, shear) if shear else _in_pixels(*sampling).reshape(shape)
    # Rounded, so that machines agree on the faintest values too, and with them on a job's fingerprint.
    psf = np.rint(psf * (_LEVELS / psf.max())) / _LEVELS
    return trimmed(psf, [axis for axis, size in enumerate(extent) if not size], _LOST_LIGHT)
