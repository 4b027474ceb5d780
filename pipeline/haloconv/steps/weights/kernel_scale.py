"""The voxel sizes that weights declare in ways that an image would not."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from haloconv.axes.axis import Axes
from haloconv.axes.units import Quantity
from haloconv.inputs.model.description import FitsHeader
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape

_ARCSECOND_KEYWORDS = ("PIXSCALE", "PIXELSCL", "SECPIX")


def _number(cards: Mapping[str, Any], keyword: str, default: float = 0.0) -> float:
    value = cards.get(keyword)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else default


def _pixel_size(cards: Mapping[str, Any], number: int) -> Quantity | None:
    """The pixel size along the header's axis 1 or 2."""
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

    By custom, a kernel has PIXSCALE in arcseconds or CD1_1 in degrees. With one size, its pixels are square.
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

    POPPY and STPSF (WebbPSF) write that number as DET_SAMP. Their OVERSAMP is the padding of their FFTs, which may
    differ. When they bin a PSF to the detector's pixels, they set OVERSAMP to 1 and leave DET_SAMP as it was. The
    extensions that they have not binned are named OVERSAMP and OVERDIST.

    PSFEx's PSF_SAMP is the inverse: the size of the kernel's pixel, in pixels of the image.
    """
    cards = header.by_keyword() if header else {}
    is_named_oversampled = str(cards.get("EXTNAME")).upper().startswith("OVER")
    if _number(cards, "OVERSAMP") == 1 and not is_named_oversampled:
        return 1.0
    step = _number(cards, "PSF_SAMP")
    factors = _number(cards, "DET_SAMP"), _number(cards, "OVERSAMP"), step and 1 / step
    return next((factor for factor in factors if factor > 0), None)


def check_no_polynomial(header: FitsHeader | None, shape: Shape) -> None:
    """Refuse a PSFEx kernel that varies over the field. Its planes are neither depths nor channels."""
    cards = header.by_keyword() if header else {}
    if _number(cards, "PSF_SAMP") and _number(cards, "POLNAXIS") and math.prod(shape[:-2]) > 1:
        raise JobError(
            "its planes are the terms of PSFEx's polynomial over the field, not kernels.",
            "Evaluate the polynomial at some positions and give those as sets, or run PSFEx with PSFVAR_DEGREES 0.",
        )


def with_steps(axes: Axes, steps: Sequence[str | None] | None) -> Axes:
    """The axes with these voxel sizes, each a number, a space and a unit."""
    sized = list(axes)
    for index, step in enumerate((steps or ())[: len(axes)]):
        if step:
            value, _, unit = step.partition(" ")
            sized[index] = axes[index].with_spacing(Quantity(float(value), unit))
    return tuple(sized)
