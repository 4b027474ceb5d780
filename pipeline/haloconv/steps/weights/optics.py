"""Computes a microscope's PSF with the scalar model of Gibson and Lanni (1992). Raises ValueError."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from haloconv.base import limits
from haloconv.steps.sampled_gaussian import FWHM_IN_SIGMAS
from haloconv.steps.weights.load import check_size
from haloconv.steps.weights.optics_settings import Optics, micrometres
from haloconv_workers.core.layout import Array

_FAINT = 0.01
"""A PSF ends along z where its intensity on the axis stays under this share of the peak."""
_LEVELS = 1 << 24
_MOST_RAYS = 1 << 13
_MOST_SUBSAMPLES = 15
_MOST_PLANE_SAMPLES = 1 << 24


def _intensity(optics: Optics, wavelength: float, planes: Array, radii: Array) -> Array:
    """By plane and by distance from the axis, in micrometres. A higher plane is a focus deeper in the sample."""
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
        raise ValueError("this PSF spreads over too many wavelengths to compute. Check depth and the voxel size.")
    pupil = (np.arange(int(rays)) + 0.5) / int(rays)
    field = (np.exp(1j * wavenumber * paths(pupil)) * pupil) @ j0(wavenumber * optics.na * np.outer(pupil, radii))
    return np.abs(field) ** 2


def _sheet(optics: Optics, offsets: Array) -> Array:
    """The illumination at these distances from the focus."""
    if optics.sheet is None:
        return np.ones(len(offsets))
    return np.exp(-0.5 * (offsets * FWHM_IN_SIGMAS / micrometres(optics.sheet)) ** 2)


def _focus_and_reach(optics: Optics) -> tuple[float, float]:
    """The plane of the peak, and how far from it the PSF goes along z."""
    wavelength = micrometres(optics.wavelength)
    depth_of_field = wavelength / (optics.index - math.sqrt(optics.index**2 - optics.na**2))
    shift = micrometres(optics.depth) * (optics.index / (optics.sample_index or optics.index) - 1)
    planes = shift + np.linspace(-1, 1, 2001) * (4 * depth_of_field + 2 * abs(shift))
    on_axis = _intensity(optics, wavelength, planes, np.zeros(1))[:, 0]
    offsets = planes - planes[on_axis.argmax()]
    on_axis *= _sheet(optics, offsets)
    return float(planes[0] - offsets[0]), float(np.abs(offsets[on_axis >= _FAINT * on_axis.max()]).max())


def computed_psf(optics: Optics, voxel: Sequence[float]) -> Array:
    """For voxels of these micrometres along (z, y, x), or the focal plane for (y, x). A pixel sums over its area."""
    import scipy.signal

    wavelength = micrometres(optics.wavelength)
    airy_radius = 0.61 * wavelength / optics.na
    focus, axial_reach = _focus_and_reach(optics)
    axial_reach = axial_reach if len(voxel) == 3 else 0
    lateral_reach = max(4 * airy_radius, axial_reach * optics.na / optics.index)
    reaches = [axial_reach, lateral_reach, lateral_reach][-len(voxel) :]
    halves = [math.ceil(min(reach / size, limits.AXIS_LENGTH)) for reach, size in zip(reaches, voxel)]
    shape = tuple(2 * half + 1 for half in halves)
    check_size(shape)
    offsets = np.arange(-halves[0], halves[0] + 1) * voxel[0] if len(voxel) == 3 else np.zeros(1)

    # An odd number of samples across each pixel, so that one lies on the axis.
    counts = [min(math.ceil(min(12 * size / airy_radius, 99)) | 1, _MOST_SUBSAMPLES) for size in voxel[-2:]]
    pinhole_radius = (optics.pinhole or 1) * airy_radius if optics.excitation else 0
    steps = [size / count for size, count in zip(voxel[-2:], counts)]
    margins = [math.ceil(pinhole_radius / step) for step in steps]
    extents = [n * count // 2 + margin for n, count, margin in zip(shape[-2:], counts, margins)]
    if 4 * math.prod(extents) > _MOST_PLANE_SAMPLES:
        raise ValueError("this PSF is too wide to compute. Check the voxel size and the pinhole.")

    def distances(halves: Sequence[int]) -> Array:
        return np.hypot(*np.ix_(*(np.arange(-half, half + 1) * step for half, step in zip(halves, steps))))

    from_axis = distances(extents)
    inner = distances([extent - margin for extent, margin in zip(extents, margins)])
    pinhole = np.clip((pinhole_radius - distances(margins)) / min(steps) + 0.5, 1e-9, 1)
    farthest = min(from_axis.max(), 2 * (lateral_reach + pinhole_radius))
    radii = np.linspace(0, farthest, math.ceil(32 * farthest / airy_radius))
    emitted = _intensity(optics, wavelength, focus + offsets, radii) * _sheet(optics, offsets)[:, None]
    excited = optics.excitation and _intensity(optics, micrometres(optics.excitation), focus + offsets, radii)
    planes = []
    for index, profile in enumerate(emitted):
        plane = np.interp(from_axis, radii, profile, right=0)
        if excited is not None:
            detected = np.maximum(scipy.signal.fftconvolve(plane, pinhole, "valid"), 0)
            plane = detected * np.interp(inner, radii, excited[index], right=0)
        planes.append(plane.reshape(shape[-2], counts[0], shape[-1], counts[1]).sum((1, 3)))
    # Rounded, so that machines agree on the faintest values too, and with them on a job's fingerprint.
    return np.rint(np.reshape(planes, shape) * (_LEVELS / np.max(planes))) / _LEVELS
