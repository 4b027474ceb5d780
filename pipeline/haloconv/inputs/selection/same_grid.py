"""Checks that the pixels of an extra input lie where the input's do, on a map or on the sky.

Only a position in the world is evidence. A stage position is none, since a flat field is taken anywhere on a slide.
"""

from __future__ import annotations

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.inputs.conventions import projections
from haloconv.inputs.conventions.cf_axes import map_coordinates
from haloconv.inputs.conventions.fits_axes import sky_system
from haloconv.inputs.model.description import Description, FitsHeader
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_SAMPLES = 9
"""The number of pixels that are compared along each axis."""
SAME_PLACE = 0.4
"""In pixels. It allows for rounding and for two astrometric solutions, but not for a shift of half a pixel."""
_FRAME_TYPES = ("IMAGETYP", "OBSTYPE", "FRAMETYP", "FRAME", "EXPTYPE", "OBJECT", "FILETYPE", "REFTYPE")
_CALIBRATION = re.compile(r"flat|\b(master[ _]?)?(dark|bias|zero)( (frame|field|current))?$|bad.?pix|\bbpm", re.I)
"""What a header calls a frame that belongs to the detector, whatever the telescope pointed at."""
_SKY_UNIT = re.compile(r"jy|beam|\bsr\b|arcsec|erg|magg|^\s*m?K\b", re.IGNORECASE)
_SAME_PIXEL_AREA = 0.05
"""The share by which the pixels of one detector may differ between two WCSs."""


class Grid(NamedTuple):
    """What a file says of an image, and the stored indices along each axis that are paired."""

    description: Description
    indices: Sequence[Sequence[int]]


class _Map(NamedTuple):
    axes: tuple[int, int]
    """Those of the rows and of the columns."""
    crs: str | None
    is_geographic: bool
    locate: Callable[[Array, Array], tuple[Array, Array]]
    """Gives x and y for stored rows and columns."""


def map_of(description: Description) -> _Map | None:
    """The map on which an image lies, by its transform or else by its coordinates."""
    if (georeference := description.georeference) and (transform := georeference.transform):
        is_geographic = bool(re.match(r"GEOG|EPSG:4326$", georeference.crs or ""))
        axes = georeference.row_axis, georeference.column_axis
        return _Map(axes, georeference.crs, is_geographic, lambda *pixels: projections.on_plane(transform, *pixels))
    if found := map_coordinates(description):
        crs = "EPSG:4326" if found.is_geographic else None
        return _Map(found.axes, crs, found.is_geographic, lambda rows, columns: (found.x[columns], found.y[rows]))
    return None


def _samples(grid: Grid, axes: Sequence[int]) -> dict[int, Array]:
    """For two axes, the positions in `grid.indices` of a lattice of pixels that reaches the corners."""
    along = [np.linspace(0, len(grid.indices[axis]) - 1, _SAMPLES).round().astype(np.int64) for axis in axes]
    return dict(zip(axes, (positions.ravel() for positions in np.meshgrid(*along))))


def _stored(grid: Grid, axis: int, positions: Array) -> Array:
    return np.array([grid.indices[axis][position] for position in positions])


def _apart(first: Sequence[Array], second: Sequence[Array], is_geographic: bool) -> Array:
    """The differences in x and in y. Longitudes that differ by a whole turn are the same."""
    across, down = np.subtract(first, second)
    return np.array([(across + 180) % 360 - 180 if is_geographic else across, down])


def _map_mismatch(image: Grid, extra: Grid, matched: Sequence[int | None]) -> str | None:
    own, other = map_of(image.description), map_of(extra.description)
    if not own or not other:
        return None
    paired = [matched[axis] for axis in other.axes]
    if any(axis not in (None, *own.axes) for axis in paired):
        return "its rows and columns are paired with other axes than those of the input's map"
    samples = _samples(image, own.axes)
    rows, columns = samples.values()
    here = own.locate(rows, columns)
    there = other.locate(
        *(_stored(extra, a, 0 * rows if b is None else samples[b]) for a, b in zip(other.axes, paired))
    )
    if own.crs and other.crs and own.crs != other.crs:
        # Without pyproj, the numbers are compared as they are.
        with contextlib.suppress(JobError):
            if transformer := projections.transformer(other.crs, own.crs):
                there = transformer.transform(*there)
    down, across = (np.where(samples[a] > 0, samples[a] - 1, min(1, len(image.indices[a]) - 1)) for a in own.axes)
    neighbours = own.locate(down, columns), own.locate(rows, across)
    pixel = sum(np.abs(_apart(here, neighbour, own.is_geographic)) for neighbour in neighbours)
    is_near = np.abs(_apart(here, there, own.is_geographic)) <= SAME_PLACE * pixel
    # An extra input with one column, such as a zonal mean, has no position along x. The same holds for one row and y.
    is_compared = [[axis in paired] for axis in reversed(own.axes)]
    wrong = np.flatnonzero((~is_near & is_compared).any(axis=0))
    if not wrong.size:
        return None
    k = wrong[0]
    return (
        f"the input's pixel at x {here[0][k]:.8g}, y {here[1][k]:.8g} would be paired with its pixel at "
        f"x {there[0][k]:.8g}, y {there[1][k]:.8g}"
    )


def is_calibration(header: FitsHeader) -> bool:
    """Tell if a header calls its image a frame of the detector, such as a flat or a dark."""
    cards = header.by_keyword()
    return any(_CALIBRATION.search(str(cards.get(key, "")).strip()) for key in _FRAME_TYPES)


def _sky_mismatch(image: Grid, extra: Grid, matched: Sequence[int | None]) -> str | None:
    """How two images differ on the sky, unless the extra one may be a frame of the input's detector.

    It may be one if its header says so, or if it has the same pixel size, another field, and no unit of the sky.
    """
    headers = image.description.fits, extra.description.fits
    if not headers[0] or not headers[1] or is_calibration(headers[1]):
        return None
    try:
        axes, system = sky_system(headers[0].by_keyword(), len(image.indices))
        other_axes, other_system = sky_system(headers[1].by_keyword(), len(extra.indices))
        paired = [axis for own in other_axes if (axis := matched[own]) in axes and axis is not None]
        if len(paired) < 2:
            return None
        samples = _samples(image, axes)
        here = system.pixel_to_world(*samples.values())
        there = other_system.pixel_to_world(*(_stored(extra, a, samples[b]) for a, b in zip(other_axes, paired)))
        # astropy gives lists for a frame that it doesn't know.
        if isinstance(here, list) or isinstance(there, list):
            return None
        pixel = np.linalg.norm(system.pixel_scale_matrix, axis=0).max()
        pixels_apart = here[:, None].separation(there[None]).degree / pixel
    except (ValueError, KeyError, MemoryError):
        # A header without a WCS that astropy can use is no evidence. wcslib reports some faults as MemoryError.
        return None
    overlaps = (pixels_apart <= max(len(image.indices[axis]) for axis in axes) / _SAMPLES).any()
    farthest = np.nan_to_num(pixels_apart.diagonal()).max()
    areas = [abs(np.linalg.det(own.pixel_scale_matrix)) for own in (system, other_system)]
    has_sky_unit = _SKY_UNIT.search(str(headers[1].by_keyword().get("BUNIT", "")))
    may_be_detector_frame = not overlaps and not has_sky_unit and math.isclose(*areas, rel_tol=_SAME_PIXEL_AREA)
    if may_be_detector_frame or farthest <= SAME_PLACE:
        return None
    return f"by the two WCSs, paired pixels lie up to {farthest:.3g} pixels apart on the sky"


def check_same_location(image: Grid, extra: Grid, matched: Sequence[int | None], by_index: str) -> None:
    """Raise JobError if paired pixels lie apart. `by_index` tells the user how to pair them all the same."""
    with warnings.catch_warnings(action="ignore"):
        mismatch = _map_mismatch(image, extra, matched) or _sky_mismatch(image, extra, matched)
    if mismatch:
        raise JobError(
            f"it lies on another grid than the input: {mismatch}.",
            "Put it on the input's grid, in the same order, as rioxarray's reproject_match or the package reproject "
            f"does. To pair the pixels as they are, {by_index}.",
        )
