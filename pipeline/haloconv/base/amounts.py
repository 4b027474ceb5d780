"""Byte counts, durations and shapes, as people write and read them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from haloconv_workers.core.errors import JobError

_NUMBER = re.compile(r"\s*+([+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?)\s*+([^\d\s.,+-]*+)\s*")
_LARGEST_BYTE_COUNT = 1e30
"""A larger number is cut to this one, so that it stays finite when it is multiplied by its unit."""


def split_number(text: str, example: str) -> tuple[float, str]:
    """The number and the unit in a text such as "8 GB". The error for any other text shows `example`."""
    if not (match := _NUMBER.fullmatch(text)):
        remedy = "Use a decimal point, and brackets round a list." if "," in text else ""
        raise JobError(f'"{text}" is not a number like {example}.', remedy)
    if math.isinf(value := float(match[1])):
        raise JobError(f'"{text[:40]}" is too large a number.', "Check its exponent.")
    return value, match[2]


def parse_bytes(text: str) -> int:
    """The number of bytes in a text such as "8GB" or "8 GiB". Raises JobError."""
    import dask.utils

    value, unit = split_number(text, "8GB or 8 GiB")
    value = max(-_LARGEST_BYTE_COUNT, min(value, _LARGEST_BYTE_COUNT))
    try:
        return int(value * dask.utils.parse_bytes(f"1{unit}"))
    except ValueError:
        raise JobError(f'"{text}" has an unknown unit.', "Use MB, GB, MiB or GiB.") from None


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))
