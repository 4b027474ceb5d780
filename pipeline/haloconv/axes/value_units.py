"""Tells whether the units of two images' values differ, however FITS headers and CF attributes spell them."""

from __future__ import annotations

import collections
import math
import re

from haloconv.axes.units import lookup_unit

_PREFIXES = {"": 1.0, "M": 1e6, "k": 1e3, "m": 1e-3, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "n": 1e-9}
_SYMBOLS = {f"{prefix}{name}": (name, size) for name in ("Jy", "K", "g", "W") for prefix, size in _PREFIXES.items()}
_NAMES = {
    **dict.fromkeys(("jy", "jansky"), ("Jy", 1.0)),
    **dict.fromkeys(("k", "kelvin", "degk"), ("K", 1.0)),
    **dict.fromkeys(("degc", "celsius", "degcelsius"), ("degC", 1.0)),
    **dict.fromkeys(("degf", "fahrenheit", "degfahrenheit"), ("degF", 1.0)),
    **dict.fromkeys(("beam", "bm"), ("beam", 1.0)),
    **dict.fromkeys(("pixel", "pix"), ("pixel", 1.0)),
    **dict.fromkeys(("knot", "knots"), ("speed", 1852 / 3600)),
    "sr": ("sr", 1.0),
    "kpa": ("pressure", 1e3),
}
"""Each unit's dimension and size, by its name in lower case."""
_DERIVED = {"speed": {"length": 1, "time": -1}, "frequency": {"time": -1}}
_DEGREES = re.compile(r"(?:°|deg(?:rees?)?)[\s_]*(?=(?:[CFK]|celsius|fahrenheit)\b)", re.IGNORECASE)
_FACTOR = re.compile(r"\s*([/.*]?)\s*([^\W\d_]+)(?:\*\*|\^)?([+-]?\d)?\s*")
_TEMPERATURES = ({"K": 1}, {"degC": 1}, {"degF": 1})


def _parsed(unit: str) -> tuple[dict[str, int], float] | None:
    """A unit's power of each dimension, and its size. None unless all its parts are known."""
    text = _DEGREES.sub("deg", unit)
    if not text or _FACTOR.sub("", text):
        return None
    powers = collections.Counter[str]()
    size = 1.0
    for sign, name, exponent in _FACTOR.findall(text):
        if not (known := _SYMBOLS.get(name) or _NAMES.get(name.lower()) or lookup_unit(name)):
            return None
        power = int(exponent or 1) * (-1 if sign == "/" else 1)
        powers.update({base: power * own for base, own in _DERIVED.get(known[0], {known[0]: 1}).items()})
        size *= known[1] ** power
    return {base: power for base, power in powers.items() if power}, size


def conversion_factor(unit: str, target: str) -> float | None:
    """The factor that takes values from one unit to another. NaN if no factor does, and None if a unit is unknown."""
    if not (own := _parsed(unit)) or not (other := _parsed(target)):
        return None
    return float(f"{own[1] / other[1]:.9g}") if own[0] == other[0] and other[1] else math.nan


def is_temperature(unit: str) -> bool:
    """Tell whether a unit is one of temperature, which adding a number may change, as from kelvin to Celsius."""
    return (parsed := _parsed(unit)) is not None and parsed[0] in _TEMPERATURES
