"""Decides if a unit stays true when a step such as `bin` makes one pixel out of several."""

from __future__ import annotations

import re
from collections.abc import Sequence

from haloconv.inputs.conventions.beams import has_beam
from haloconv.steps.context import Context
from haloconv.steps.input_beams import units_of
from haloconv_workers.program import Value


def _per(names: str) -> re.Pattern[str]:
    """A pattern for units that are divided by one of these, as in `Jy/beam` or `Jy beam-1`."""
    return re.compile(rf"/[\s(]*(?:[^/()]*[\s.*])?(?:{names})(?![a-z])|(?<![a-z])(?:{names})[\s*^(]*-\d", re.IGNORECASE)


_PER_PIXEL = _per("pix|pixels?|px|spaxel|voxel")
_PER_SOLID_ANGLE = _per("beam|bm|sr|steradian|arcsec|arcmin|deg")


def keeps_unit_when_combined(context: Context, source: Value, statistic: str, axes: Sequence[int]) -> bool:
    """Tell if the source's unit is true of a statistic along these axes. If it is not, add a warning that says why.

    A flux for each pixel, as in Jy/pixel, must be summed to be the flux of the larger pixel. A brightness, as in
    Jy/beam or MJy/sr, doesn't depend on the pixel's size, and must be averaged.
    """
    if not any(context.axes[axis].kind == "space" for axis in axes):
        return True
    unit = units_of(context).get(source, "")
    if _PER_PIXEL.search(unit):
        keeps_unit, better = statistic == "sum", "sum"
    else:
        is_radio = unit == "K" and (header := context.fits_header()) is not None and has_beam(header)
        keeps_unit, better = statistic != "sum" or not (is_radio or _PER_SOLID_ANGLE.search(unit)), "mean"
    if not keeps_unit:
        context.notes.warnings.append(
            f"{context.where('statistic')}: the {statistic} of pixels in {unit} is not in {unit} on the new grid, so "
            f"the output states no unit. To keep the flux and the unit, use statistic: {better}."
        )
    return keeps_unit


def keeps_unit_when_interpolated(context: Context, source: Value, axes: Sequence[int]) -> bool:
    """Tell if the source's unit is true of pixels of another size along these axes. If not, add a warning."""
    unit = units_of(context).get(source, "")
    if not _PER_PIXEL.search(unit) or not any(context.axes[axis].kind == "space" for axis in axes):
        return True
    context.notes.warnings.append(
        f"{context.where('')}: interpolated values in {unit} are still those of the old pixels, so the output states "
        "no unit. To keep the flux and the unit, use the step bin with statistic: sum."
    )
    return False
