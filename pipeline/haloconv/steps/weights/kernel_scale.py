"""The voxel sizes that weights declare in ways that an image would not."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from haloconv.axes.axis import Axes
from haloconv.axes.units import Quantity
from haloconv.inputs.model.description import FitsHeader

_ARCSECOND_KEYWORDS = ("PIXSCALE", "PIXELSCL", "SECPIX")


def _number(cards: Mapping[str, Any], keyword: str, default: float = 0.0) -> float:
    value = cards.get(keyword)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else default


def _pixel_size(cards: Mapping[str, Any], number: int) -> Quantity | None:
    """The size along the header's axis 1 or 2."""
    for keyword in _ARCSECOND_KEYWORDS:
        if _number(cards, keyword) > 0:
            return Quantity(_number(cards, keyword), "arcsec")
    if str(cards.get(f"CUNIT{number}") or "").strip() or "PIX" in str(cards.get(f"CTYPE{number}")).upper():
        return None
    step = math.hypot(*(_number(cards, f"CD{row}_{number}") for row in (1, 2))) or math.hypot(
        *(_number(cards, f"CDELT{row}") * _number(cards, f"PC{row}_{number}", row == number) for row in (1, 2))
    )
    # A step of 1 is the standard's default, and whole numbers count detector pixels.
    return Quantity(step, "deg") if 0 < step < 1 else None


def with_kernel_scale(axes: Axes, header: FitsHeader | None) -> Axes:
    """The axes of a FITS kernel, with pixel sizes where its header has no WCS that gives them.

    Kernels by custom have PIXSCALE in arcseconds, or CD1_1 in degrees. Their pixels are square unless two sizes appear.
    """
    if header is None or len(axes) < 2:
        return axes
    cards = header.by_keyword()
    *others, y, x = axes
    width = x.spacing or _pixel_size(cards, 1)
    height = y.spacing or _pixel_size(cards, 2) or width
    return (*others, y.with_spacing(height), x.with_spacing(width)) if x.kind == y.kind == "space" else axes


def oversampling(header: FitsHeader | None) -> float | None:
    """How many of a FITS kernel's pixels make one of the image's, if its header says so.

    WebbPSF's DET_SAMP comes first, since its OVERSAMP may be that of an earlier stage. PSFEx's PSF_SAMP is the inverse.
    """
    cards = header.by_keyword() if header else {}
    step = _number(cards, "PSF_SAMP")
    factors = _number(cards, "DET_SAMP"), _number(cards, "OVERSAMP"), step and 1 / step
    return next((factor for factor in factors if factor > 0), None)


def with_steps(axes: Axes, steps: Sequence[str | None] | None) -> Axes:
    """The axes with these voxel sizes, each a number, a space and a unit."""
    sized = list(axes)
    for index, step in enumerate((steps or ())[: len(axes)]):
        if step:
            value, _, unit = step.partition(" ")
            sized[index] = axes[index].with_spacing(Quantity(float(value), unit))
    return tuple(sized)
