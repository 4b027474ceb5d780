"""Moves the world coordinates of a FITS header to another grid, such as a selection.

The header's own keywords are changed, so that it keeps its form: CD, PC or CROTA, with any alternate descriptions.
Axes are numbered as FITS does it, from 1.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from haloconv_workers.core.grid import AxisMap

_OF_AXIS = re.compile(r"(CTYPE|CUNIT|CRVAL|CRPIX|CDELT|CROTA|CNAME|CRDER|CSYER)(\d+)([A-Z]?)")
_OF_PAIR = re.compile(r"(CD|PC|PV|PS)0*(\d+)_0*(\d+)([A-Z]?)")
_OLD_MATRIX = re.compile(r"(CD|PC)00(\d)00(\d)()")
_SIP_TERM = re.compile(r"(A|B|AP|BP)_(\d+)_(\d+)")
_SIP = re.compile(r"(A|B|AP|BP)_(\d+_\d+|ORDER|DMAX)")
_PIXEL_AREA = re.compile(r"PIXAR_(SR|A2)")
_PIXEL_SIDE = re.compile(r"(?:PIXSCALE?|PIXELSCL|SECPIX)([12]?)")
_OF_WHOLE_GRID = re.compile(
    r"(WCSAXES|WCSNAME|RADE(C)?SYS|EQUINOX|L(ON|AT)POLE|SPECSYS|SSYSOBS|VELOSYS|REST(FRQ|FREQ|WAV))[A-Z]?|EPOCH|VELREF"
    r"|ALTR(VAL|PIX)|LT[VM]\d.*|CNPIX\d|WAT\d_\d+|(CPDIS|CPERR|D2IM\D*|DP)\d.*|D2IMEXT|S_REGION"
    r"|(PLT(RA|DEC)|PPO\d|AMD[XY]\d).*|[XY]PIXELSZ"
)
"""Keywords for the frames of the world coordinates, and for distortions and plate solutions."""
CELESTIAL = re.compile(r"(RA--|DEC-|.LON|.LAT|..LN|..LT)(-.*)?")

Header = dict[str, Any]


def _number(header: Header, keyword: str, default: float) -> float:
    value = header.get(keyword)
    return value if isinstance(value, int | float) else default


def _matrix(header: Header, version: str) -> dict[tuple[str, int, int], str]:
    """The keyword of each element of CD or PC, by that name, its world axis and its pixel axis."""
    matches = (_OF_PAIR.fullmatch(key) or _OLD_MATRIX.fullmatch(key) for key in header)
    return {(m[1], int(m[2]), int(m[3])): m[0] for m in matches if m and m[1] in ("CD", "PC") and m[4] == version}


def _stretch(header: Header, version: str, axis: int, step: float) -> None:
    """Multiply one pixel axis's column of the matrix."""
    matrix = _matrix(header, version)
    column = {(name, i): key for (name, i, j), key in matrix.items() if j == axis}
    is_mixed = any(
        name == "PC" and i != j and axis in (i, j) and _number(header, key, 0) for (name, i, j), key in matrix.items()
    )
    scaled = [key for (name, _), key in column.items() if name == "CD" or is_mixed]
    increment = f"CDELT{axis}{version}"
    if is_mixed:
        scaled += [] if ("PC", axis) in column else [f"PC{axis}_{axis}{version}"]
    elif increment in header or ("CD", axis) not in column:
        scaled.append(increment)
    for key in scaled:
        header[key] = _number(header, key, 1.0) * step


def _moved_pixel(pixel: float, grid: AxisMap) -> float:
    """A pixel coordinate on the new grid. FITS gives the first pixel's centre the coordinate 1."""
    return pixel - grid.first_centre if grid.scale == 1 else (pixel - 1 - grid.first_centre) / grid.scale + 1


def _move(header: Header, axis: int, grid: AxisMap) -> None:
    matches = (_OF_AXIS.fullmatch(key) for key in list(header))
    for version in sorted({match[3] for match in matches if match and int(match[2]) == axis}):
        reference = f"CRPIX{axis}{version}"
        header[reference] = _moved_pixel(_number(header, reference, 0.0), grid)
        if grid.scale != 1:
            _stretch(header, version, axis, grid.scale)
    # IRAF's detector coordinates, and the corner of a Digitized Sky Survey plate.
    if f"LTV{axis}" in header:
        header[f"LTV{axis}"] = _moved_pixel(_number(header, f"LTV{axis}", 0.0), grid)
        header[f"LTM{axis}_{axis}"] = _number(header, f"LTM{axis}_{axis}", 1.0) / grid.scale
    if f"CNPIX{axis}" in header:
        header[f"CNPIX{axis}"] = _number(header, f"CNPIX{axis}", 0) + grid.first_centre


def _stretch_distortion(header: Header, along_x: float, along_y: float) -> None:
    """SIP's polynomials take and give pixels."""
    for key in header:
        if term := _SIP_TERM.fullmatch(key):
            own = along_x if term[1].startswith("A") else along_y
            header[key] = _number(header, key, 0.0) * along_x ** int(term[2]) * along_y ** int(term[3]) / own


def celestial_axes(header: Mapping[str, Any], ndim: int) -> set[int]:
    return {i for i in range(1, ndim + 1) if CELESTIAL.fullmatch(str(header.get(f"CTYPE{i}", "")).strip())}


def with_pixel_sizes(values: Mapping[str, Any], scales: tuple[float, float]) -> Header:
    """The header for pixels that are this many times larger along the two axes of the sky.

    Beside the world coordinates, a header may state a pixel's side, or the area by which photometry multiplies. A
    card that gives one side for both axes is dropped if their scales differ.
    """
    header = dict(values)
    first, second = map(abs, scales)
    if (first, second) == (1, 1):
        return header
    for key, value in values.items():
        if not isinstance(value, int | float):
            continue
        if _PIXEL_AREA.fullmatch(key):
            header[key] = value * first * second
        elif side := _PIXEL_SIDE.fullmatch(key):
            if side[1] or math.isclose(first, second):
                header[key] = value * (second if side[1] == "2" else first)
            else:
                del header[key]
    return header


def sky_axes(header: Mapping[str, Any], ndim: int) -> tuple[int, int]:
    """The two celestial axes, or else the first two."""
    found = celestial_axes(header, ndim)
    return (min(found), max(found)) if len(found) == 2 else (1, 2)


def _with_partners(header: Header, axes: set[int], ndim: int) -> set[int]:
    """These axes, and those whose world coordinates depend on them."""
    coupled = ({i, j} for (_, i, j), key in _matrix(header, "").items() if _number(header, key, 0))
    groups = [celestial_axes(header, ndim), *coupled]
    for group in groups * ndim:
        if group & axes:
            axes = axes | group
    return axes


def describes(keyword: str, axes: set[int]) -> bool:
    """Tell whether a keyword is part of the world coordinates of any of these axes."""
    if match := _OF_AXIS.fullmatch(keyword) or _OF_PAIR.fullmatch(keyword) or _OLD_MATRIX.fullmatch(keyword):
        return int(match[2]) in axes or (match[1] in ("CD", "PC") and int(match[3]) in axes)
    return bool(axes & {1, 2} and _SIP.fullmatch(keyword))


def describes_grid(keyword: str) -> bool:
    """Tell whether a keyword says where an image's pixels lie, or how large they are."""
    patterns = _OF_AXIS, _OF_PAIR, _OLD_MATRIX, _SIP, _PIXEL_AREA, _PIXEL_SIDE, _OF_WHOLE_GRID
    return any(pattern.fullmatch(keyword) for pattern in patterns)


def moved_header(values: Mapping[str, Any], maps: Mapping[int, AxisMap | None], ndim: int) -> tuple[Header, set[int]]:
    """The new header, and the axes that lost their coordinates. `maps` has None for an uneven selection."""
    header = dict(values)
    uneven = {axis for axis, grid in maps.items() if grid is None}
    described = {axis for axis in uneven if any(describes(keyword, {axis}) for keyword in header)}
    lost = _with_partners(header, described, ndim)
    has_cd = any(name == "CD" for name, _, _ in _matrix(header, ""))
    header = {keyword: value for keyword, value in header.items() if not describes(keyword, lost)}
    if has_cd:
        # An absent element of CD is 0, which would make the matrix singular.
        header |= {f"CD{axis}_{axis}": 1.0 for axis in lost}
    even = {axis: grid for axis, grid in maps.items() if grid is not None and axis not in lost}
    for axis, grid in even.items():
        _move(header, axis, grid)
    along_x, along_y = (even.get(axis, AxisMap()).scale for axis in (1, 2))
    if (along_x, along_y) != (1, 1):
        _stretch_distortion(header, along_x, along_y)
    first, second = (even.get(axis, AxisMap()).scale for axis in sky_axes(values, ndim))
    return with_pixel_sizes(header, (first, second)), lost
