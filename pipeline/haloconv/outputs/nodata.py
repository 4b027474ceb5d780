"""Chooses the stored value that stands for a hole in an integer output. No valid result takes that value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from haloconv.inputs.model.image import Image
from haloconv.steps.hole_free import is_free_of_holes
from haloconv.steps.quantity import ResultQuantity, given_numbers, only_averages
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.program import Program
from haloconv_workers.steps.expression import Expression
from haloconv_workers.steps.unpack import storable

_FAR_FROM_ZERO = 999
"""A nodata value of this size, such as -9999, suits any result. A smaller one lies among masks and differences."""


class Nodata(NamedTuple):
    """The stored integers that have a special meaning in an output."""

    hole: int | None = None
    """The value that holes get and that the output declares. Without one, a hole stops the run."""
    reserved: int | None = None
    """The value that valid results avoid: `hole`, or else one that the format's readers always mask."""


def declares_holes(image: Image) -> bool:
    """Tell if an image says that it may have holes. Floats can also hold NaN without saying so."""
    if image.unpack.nodata or image.unpack.valid:
        return True
    has_marker = any(key in image.attributes for key in ("_FillValue", "missing_value"))
    is_nan_declared = has_marker or image.array.fill != image.array.fill or image.description.fits is not None
    return image.array.dtype.kind in "fc" and is_nan_declared


def _inherited(image: Image, program: Program, quantity: ResultQuantity) -> int | None:
    """The input's own nodata value, unless it lies where results are likely to, as 0 does for `where(mask, x, 0)`."""
    dtype = program.output
    expressions = (step for step, _ in program.nodes if isinstance(step, Expression))
    has_numbers = any(not math.isnan(number) for step in expressions for number in given_numbers(step))
    unpack = image.unpack
    # FITS's unsigned integers are stored with an offset, and so is their nodata value.
    shift = int(unpack.offset) if unpack.integer_dtype(image.array.dtype) else 0
    is_unscaled = (unpack.scale, unpack.offset) == (1, shift)
    keeps_values = quantity in ("stored", "same") and is_unscaled and not has_numbers
    far = min(_FAR_FROM_ZERO, np.iinfo(dtype).max)
    marks = (storable(value.real + shift, dtype) for value in unpack.nodata)
    return next((int(mark) for mark in marks if mark is not None and (keeps_values or abs(mark) >= far)), None)


def choose_nodata(
    asked: int | Literal["none"] | None,
    image: Image,
    program: Program,
    quantity: ResultQuantity,
    expects_holes: bool,
    implied: Mapping[str, float],
) -> Nodata:
    """The output's nodata value. Raises JobError.

    With `expects_holes`, a value is chosen even if the input has none that suits. `implied` has, by dtype, the value
    that readers of the output's format take as a hole if none is declared.
    """
    dtype = program.output
    if dtype.kind not in "iu":
        if isinstance(asked, int):
            raise JobError(f"holes are NaN in {dtype}.", "Give an integer output.dtype, or leave nodata out.")
        return Nodata()
    limits = np.iinfo(dtype)
    if isinstance(asked, int):
        if storable(asked, dtype) is None:
            raise JobError(f"{dtype} can't hold {asked}.", f"Give a value from {limits.min} to {limits.max}.")
        return Nodata(asked, asked)
    if is_free_of_holes(program):
        asked = "none"
    hole = None if asked else _inherited(image, program, quantity)
    if hole is None and expects_holes and not asked:
        hole = limits.max if dtype.kind == "u" else limits.min
    if hole is None and dtype.name in implied:
        return Nodata(None, int(implied[dtype.name]))
    return Nodata(hole, hole)


def could_swap(nodata: Nodata, image: Image, program: Program) -> bool:
    """Tell if an earlier release may have stored a valid result as a hole. Those let a result take the nodata value."""
    if nodata.reserved is None:
        return program.output.kind in "iu" and bool(image.unpack.nodata) and is_free_of_holes(program)
    limits = np.iinfo(program.output)
    is_at_an_end = nodata.reserved in (limits.min, limits.max)
    if nodata.hole is None:
        # Results pile up only at the ends of the range, and a conversion of a narrower dtype doesn't reach those.
        return is_at_an_end and (bool(program.nodes) or image.array.dtype == program.output)
    is_outside = is_at_an_end or abs(nodata.hole) >= _FAR_FROM_ZERO
    is_inherited = nodata.hole in image.unpack.nodata
    return not (is_inherited and is_outside and only_averages(program))


def is_stored_right(stored: Array, exact: Array, allowed: Array, nodata: float | None) -> Array:
    """A mask of the stored integers that agree with the exact results, within the `allowed` error of each."""
    limits = np.iinfo(stored.dtype)
    saturated = np.clip(exact, limits.min, limits.max)
    error = np.abs(stored - saturated)
    if nodata is None:
        return np.where(np.isnan(exact), stored == 0, error <= 0.5 + allowed)
    may_be_moved = np.abs(saturated - nodata) <= 0.5 + allowed
    is_close = error <= np.where(may_be_moved, 1, 0.5) + allowed
    return np.where(np.isnan(exact), stored == nodata, is_close & (stored != nodata))
