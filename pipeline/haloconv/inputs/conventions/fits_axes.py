"""What a FITS header says of an image's axes. They are in NumPy's order, the reverse of the header's."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from haloconv.axes.axis import Axes, Axis, apart_from_map
from haloconv.axes.units import LIGHT_SPEED, Quantity, lookup_unit
from haloconv.base.extras import require
from haloconv.inputs.conventions.wcs import CELESTIAL
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_NAMED_CHANNELS = ("FREQ", "WAVE", "AWAV", "VELO", "VRAD", "VOPT", "FELO", "ENER", "STOKES")
_CHANNELS = (
    *_NAMED_CHANNELS,
    "WAVN",
    "ZOPT",
    "BETA",
    "LAMBDA",
    "VLSR",
    "VHEL",
    "FDEP",
    "FARADAY",
    "COMPLEX",
    "CUBEFACE",
)
_NAMED_TIMES = ("TIME", "UTC", "MJD")
_TIME_SCALES = re.compile(r"(TAI|TT|TDT|ET|IAT|UT1?|GMT|GPS|TCG|TCB|TDB|LOCAL|JD|PHASE)([-(].*)?")
_NOT_LINEAR = re.compile(r"-(LOG|TAB|GR[IA]|[FWVA]2[FWVA])$")
_MATRIX = re.compile(r"(CD|PC)\d")
_SCALE = re.compile(r"CDELT\d+|(CD|PC)(\d+_\d+|00\d00\d)")

Header = Mapping[str, Any]


def _type(header: Header, number: int) -> str:
    return str(header.get(f"CTYPE{number}", "")).strip().upper()


def _is_celestial(header: Header, number: int) -> bool:
    return bool(CELESTIAL.fullmatch(_type(header, number))) or _type(header, number) in ("RA", "DEC")


def plain_axes(header: Header, ndim: int) -> Axes:
    """The axes with their names, and with the pixel sizes that CD or CDELT gives without wcslib."""
    axes = []
    space = iter("xyz")
    for i in range(1, ndim + 1):
        kind = _type(header, i)
        if kind.startswith(_NAMED_CHANNELS):
            axis = Axis(kind.lower().partition("-")[0], "channel")
        else:
            axis = Axis("time", "time") if kind.startswith(_NAMED_TIMES) else Axis(next(space, f"axis{i}"))
        column = (header.get(f"CD{j}_{i}", 0) for j in range(1, ndim + 1))
        step = math.hypot(*map(float, column)) or header.get(f"CDELT{i}")
        unit = str(header.get(f"CUNIT{i}") or ("deg" if kind.startswith(("RA--", "DEC-", "GLON", "GLAT")) else ""))
        if isinstance(step, int | float) and step and lookup_unit(unit):
            axis = axis.with_spacing(Quantity(abs(step), unit))
        axes.append(axis)
    return tuple(reversed(axes))


@functools.lru_cache(64)
def _matrix(cards: tuple[tuple[str, Any], ...], ndim: int) -> list[list[float]]:
    """How far each world coordinate moves for a pixel along each axis, in its CUNIT.

    wcslib is given no projection, so that a header which it would refuse for another fault still has a scale.
    CROTA only rotates, and changes no pixel's size.
    """
    wcs = require("astropy.wcs", "fits", "A FITS header")
    with warnings.catch_warnings(action="ignore"):
        system = wcs.WCS({"WCSAXES": ndim, **dict(cards)}, fix=False)
        matrix: list[list[float]] = system.pixel_scale_matrix.tolist()
    return matrix


def _unit(header: Header, number: int) -> str:
    standard = {"FREQ": "Hz", "VRAD": "m/s", "VOPT": "m/s", "VELO": "m/s", "WAVE": "m", "AWAV": "m"}
    implied = "deg" if _is_celestial(header, number) else standard.get(_type(header, number)[:4], "")
    return str(header.get(f"CUNIT{number}") or "").strip() or implied


def _is_scaled(header: Header, number: int) -> bool:
    """Whether the header gives a pixel axis any size. The standard's default of 1 says nothing."""
    column = re.compile(rf"CDELT{number}|(CD|PC)(\d+_0*{number}|00\d00{number})")
    return any(map(column.fullmatch, header))


def _pixel_size(header: Header, matrix: list[list[float]], number: int) -> Quantity | None:
    unit = _unit(header, number)
    moves = [Quantity(row[number - 1], _unit(header, i)) for i, row in enumerate(matrix, 1) if row[number - 1]]
    parts = [move.value if move.unit == unit else move.in_units_of(Quantity(1, unit)) for move in moves]
    size = math.hypot(*(part for part in parts if part))
    return Quantity(size, unit) if size and lookup_unit(unit) and _is_scaled(header, number) else None


def _scale_cards(header: Header) -> tuple[dict[str, float], int]:
    """The cards that give the scale, and how many axes they span."""
    cards = {
        key: value
        for key, value in header.items()
        if _SCALE.fullmatch(key) and isinstance(value, int | float)
        if value or not key.startswith("CDELT")
    }
    return cards, max((int(digit) for key in cards for digit in re.findall(r"[1-9]", key)), default=0)


def _scale_matrix(header: Header, ndim: int) -> list[list[float]] | None:
    """The header's `_matrix`. There is none without astropy, which a Zarr input doesn't need."""
    cards, count = _scale_cards(header)
    if not cards:
        return None
    count = max(count, ndim)
    if any(re.match(r"CD\d", key) for key in cards):
        # Cubes often have CD for the sky and CDELT for the rest, which would make the matrix singular.
        for i in range(1, count + 1):
            if not any(cards.get(f"CD{j}_{i}") or cards.get(f"CD00{j}00{i}") for j in range(1, count + 1)):
                cards[f"CD{i}_{i}"] = cards.get(f"CDELT{i}", 1.0)
    with contextlib.suppress(JobError, ValueError):
        return _matrix(tuple(cards.items()), count)
    return None


def _falls(header: Header, matrix: list[list[float]], number: int) -> bool:
    """Whether an axis's own world coordinate falls along it, as right ascension does from left to right."""
    rotation = header.get("CROTA2") if number <= 2 and not any(map(_MATRIX.match, header)) else None
    turn = math.cos(math.radians(rotation)) if isinstance(rotation, int | float) else 1
    return matrix[number - 1][number - 1] * turn < 0


def _rest(header: Header, kind: str) -> Quantity | None:
    """The line's rest frequency for an axis in the radio convention, and its rest wavelength for an optical one."""
    stated = {key: value for key, value in header.items() if isinstance(value, int | float) and value > 0}
    wavelength = stated.get("RESTWAV")
    frequency = stated.get("RESTFRQ") or stated.get("RESTFREQ") or (wavelength and LIGHT_SPEED / wavelength)
    if not frequency or _NOT_LINEAR.search(kind):
        return None
    if kind.startswith(("FREQ", "VRAD")):
        return Quantity(frequency, "Hz")
    return Quantity(LIGHT_SPEED / frequency, "m") if kind.startswith(("WAVE", "AWAV", "VOPT")) else None


def understood_axes(axes: Axes, header: Header) -> Axes:
    """Spectral, Stokes and time axes are not space, nor is anything else beside a pair of celestial ones."""
    ndim = len(axes)
    matrix = _scale_matrix(header, ndim)
    found = []
    for number, axis in zip(range(ndim, 0, -1), axes):
        kind = _type(header, number)
        size = _pixel_size(header, matrix, number) if matrix else None
        # The stated size stays where it is right, so that sizes in pixels keep their last digits.
        is_same = size and axis.spacing and math.isclose(size.in_units_of(axis.spacing) or 0, 1, rel_tol=1e-9)
        axis = axis.with_spacing(axis.spacing if is_same or not size else size)
        if kind.endswith("-TAB"):
            # The axis has its coordinates in a table, and CDELT only counts that table's rows.
            axis = axis.with_spacing(None)
        axis = axis._replace(rest=_rest(header, kind), falls=matrix is not None and _falls(header, matrix, number))
        if axis.kind == "space" and kind.startswith(_CHANNELS):
            axis = axis.taken_as("channel")
        elif axis.kind == "space" and (kind.startswith(_NAMED_TIMES) or _TIME_SCALES.fullmatch(kind)):
            axis = axis.taken_as("time")
        found.append(axis)
    sky = {ndim - number for number in range(1, ndim + 1) if _is_celestial(header, number)}
    return apart_from_map(tuple(found), sky, "two celestial axes") if len(sky) == 2 else tuple(found)


def world_values(header: Header, number: int, indices: Array) -> tuple[Array, str | None] | None:
    """The world coordinates of these indices along one axis, with their unit. Raises JobError."""
    cards, count = _scale_cards(header)
    others = (other for other in range(1, count + 1) if other != number)
    is_mixed = any(cards.get(f"{name}{number}_{other}") for other in others for name in ("CD", "PC"))
    if is_mixed or _is_celestial(header, number):
        raise JobError("the world coordinates of this axis also vary along another.", "Select by index.")
    if not _is_scaled(header, number):
        return None
    own = {f"{name}1": f"{name}{number}" for name in ("CTYPE", "CUNIT", "CRVAL", "CRPIX", "CDELT")}
    own |= {f"{name}1_1": f"{name}{number}_{number}" for name in ("CD", "PC")}
    own |= {name: name for name in ("RESTFRQ", "RESTFREQ", "RESTWAV")}
    wcs = require("astropy.wcs", "fits", "Selecting by a FITS header's coordinates")
    with warnings.catch_warnings(action="ignore"):
        system = wcs.WCS({new: header[old] for new, old in own.items() if old in header})
        values = system.wcs_pix2world(indices[:, None], 0)[:, 0]
    return values, str(system.wcs.cunit[0]).replace(" ", "") or None


def velocities(header: Header, number: int, values: Array) -> Array | None:
    """The velocities in m/s at an axis's `world_values`: radio ones for frequencies, optical ones for wavelengths.

    Wavelengths in air have none, since a rest wavelength may be given in air or in vacuum.
    """
    kind = _type(header, number)
    if not kind.startswith(("FREQ", "WAVE")) or (rest := _rest(header, kind)) is None:
        return None
    shifts: Array = LIGHT_SPEED * (values / rest.value - 1)
    return -shifts if kind.startswith("FREQ") else shifts


def sky_system(header: Header, ndim: int) -> tuple[list[int], Any]:
    """The image's two axes on the sky, and astropy's WCS for them. Raises JobError."""
    numbers = [number for number in range(1, ndim + 1) if _is_celestial(header, number)]
    if len(numbers) != 2 or not all(_is_scaled(header, number) for number in numbers):
        raise JobError("its header doesn't give two celestial axes with their pixel sizes.", "Add CTYPE and CDELT.")
    wcs = require("astropy.wcs", "fits", "A FITS header")
    cards = {key: value for key, value in header.items() if value is not None}
    # wcslib refuses DEGREE, which old programs write. Degrees are the default.
    cards |= {f"CUNIT{n}": "deg" for n in numbers if lookup_unit(_unit(header, n)) == lookup_unit("deg")}
    with warnings.catch_warnings(action="ignore"):
        return [ndim - number for number in numbers], wcs.WCS(cards, naxis=numbers)


def sky_matrix(header: Header, ndim: int) -> tuple[list[int], Array]:
    """The image's two axes on the sky, and how many degrees east and north a pixel along each leads.

    The matrix has a row for east and one for north, and a column for each axis. Raises JobError.
    """
    axes, system = sky_system(header, ndim)
    with warnings.catch_warnings(action="ignore"):
        matrix = system.pixel_scale_matrix
    is_latitude_first = bool(re.match("DEC|.LAT|..LT", _type(header, ndim - axes[0])))
    return axes, matrix[::-1] if is_latitude_first else matrix


def spectral_and_stokes(header: Header, ndim: int) -> tuple[int | None, int | None]:
    """Those two of the image's axes."""
    kinds = {ndim - number: _type(header, number) for number in range(1, ndim + 1)}
    stokes = [axis for axis, kind in kinds.items() if kind.startswith("STOKES")]
    spectral = [axis for axis, kind in kinds.items() if kind.startswith(_CHANNELS) and axis not in stokes]
    return next(iter(spectral), None), next(iter(stokes), None)
