"""Sizes along an axis, such as lengths, angles and times, and the units that people write them in."""

from __future__ import annotations

import math
from typing import NamedTuple

from haloconv.base.amounts import format_bytes as format_bytes
from haloconv.base.amounts import format_duration as format_duration
from haloconv.base.amounts import format_shape as format_shape
from haloconv.base.amounts import split_number
from haloconv_workers.core.errors import JobError

_PREFIXES = {"k": ("kilo", 1e3), "": ("", 1.0), "c": ("centi", 1e-2), "m": ("milli", 1e-3), "u": ("micro", 1e-6),
             "n": ("nano", 1e-9), "p": ("pico", 1e-12)}  # fmt: skip

_RADIAN = 180 / math.pi

_UNITS: dict[str, tuple[str, float]] = {
    **{name: ("length", size) for p, (word, size) in _PREFIXES.items() for name in (f"{p}m", f"{word}meter")},
    **{name: ("time", size) for p, (word, size) in _PREFIXES.items() for name in (f"{p}s", f"{word}second")},
    "micron": ("length", 1e-6),
    **dict.fromkeys(("angstrom", "å"), ("length", 1e-10)),
    "sec": ("time", 1.0),
    **dict.fromkeys(("min", "minute"), ("time", 60.0)),
    **dict.fromkeys(("h", "hr", "hrs", "hour"), ("time", 3600.0)),
    **dict.fromkeys(("d", "day"), ("time", 86400.0)),
    "week": ("time", 7 * 86400.0),
    "megameter": ("length", 1e6),
    **dict.fromkeys(("deg", "degree", "°", "degrees_north", "degrees_east"), ("angle", 1.0)),
    "arcmin": ("angle", 1 / 60),
    "arcsec": ("angle", 1 / 3600),
    **dict.fromkeys(("px", "pixel", "voxel"), ("pixel", 1.0)),
    "mas": ("angle", 1 / 3_600_000),
    **dict.fromkeys(("rad", "radian"), ("angle", _RADIAN)),
    **dict.fromkeys(("urad", "microradian"), ("angle", _RADIAN / 1e6)),
    **dict.fromkeys(("degree_north", "degree_n", "degrees_n", "degreen", "degreesn"), ("angle", 1.0)),
    **dict.fromkeys(("degree_east", "degree_e", "degrees_e", "degreee", "degreese"), ("angle", 1.0)),
    "arcminute": ("angle", 1 / 60),
    "arcsecond": ("angle", 1 / 3600),
    **dict.fromkeys(("ft", "foot", "feet"), ("length", 0.3048)),
    "inch": ("length", 0.0254),
    **{f"{prefix}hz": ("frequency", 1000.0**power) for power, prefix in enumerate(("", "k", "m", "g", "t"))},
    "pa": ("pressure", 1.0),
    **dict.fromkeys(("hpa", "mb", "mbar", "millibar"), ("pressure", 100.0)),
    **dict.fromkeys(("m/s", "m s-1"), ("speed", 1.0)),
    **dict.fromkeys(("km/s", "km s-1"), ("speed", 1e3)),
}
"""Each unit's dimension and size, by its name in lower case. Old headers write MM and MHZ, and people write mhz."""

_CASED_UNITS = {"Mm": ("length", 1e6), "Ms": ("time", 1e6), "mHz": ("frequency", 1e-3)}
"""The SI symbols that stand for another unit in lower case."""

LIGHT_SPEED = 299_792_458.0
"""The speed of light in metres per second."""


class Quantity(NamedTuple):
    """A number with its unit."""

    value: float
    unit: str

    def in_units_of(self, other: Quantity) -> float | None:
        """This quantity divided by `other`, or None if the two measure different things."""
        mine = lookup_unit(self.unit)
        theirs = lookup_unit(other.unit)
        if not mine or not theirs or mine[0] != theirs[0]:
            return None
        # Twelve digits undo the rounding of the powers of ten, so that 400 nm and 0.4 um give the same filter.
        size = other.value * theirs[1]
        return float(f"{self.value * mine[1] / size:.12g}") if size else math.inf

    def __str__(self) -> str:
        return f"{self.value:.12g} {self.unit}"


def lookup_unit(unit: str) -> tuple[str, float] | None:
    """A unit's dimension and its size in degrees or in SI units, or None if the unit is unknown."""
    if unit.strip() in _CASED_UNITS:
        return _CASED_UNITS[unit.strip()]
    name = unit.strip().casefold().replace("μ", "u").replace("metre", "meter").replace(" / ", "/")
    return _UNITS.get(name) or (_UNITS.get(name[:-1]) if len(name) > 3 and name.endswith("s") else None)


def in_steps(width: Quantity, step: Quantity, rest: Quantity | None) -> float | None:
    """A width as a number of an axis's steps, or None if their units don't convert.

    `rest` is a spectral line's frequency or wavelength. A width in velocity is the same share of the speed of light as
    one in those units is of `rest`. That is the radio convention for a frequency, and the optical one for a wavelength.
    """
    steps = width.in_units_of(step)
    if steps is not None or rest is None:
        return steps
    light = Quantity(LIGHT_SPEED, "m/s")
    for whole, other in ((light, rest), (rest, light)):
        if (share := width.in_units_of(whole)) is not None:
            return Quantity(share * other.value, other.unit).in_units_of(step)
    return None


def parse_length(text: str) -> float | Quantity:
    """The number of pixels, or the physical size, in a text such as "2" or "0.4um". Raises JobError."""
    value, unit = split_number(text, "2 or 0.4um")
    if unit and not lookup_unit(unit):
        raise JobError(
            f'"{text}" has an unknown unit.',
            "Use nm, um, mm, m, km, ms, s, h, d, deg, arcsec, mas, MHz or km/s, or none for pixels.",
        )
    return Quantity(value, unit) if unit and lookup_unit(unit) != _UNITS["px"] else value
