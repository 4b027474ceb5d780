"""Finds the indices that a coordinate, a date or a range of them means. Raises JobError."""

from __future__ import annotations

import math
import re

import numpy as np

from haloconv.axes.axis import even_step
from haloconv.axes.units import Quantity
from haloconv.base.amounts import split_number
from haloconv.inputs.conventions.dates import DATE, Calendar
from haloconv.inputs.selection.positions import Positions
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_TWO_DAYS = re.compile(r"(\d{4}-[\d-]+)?\s*:\s*(\d{4}-[\d-]+)?")
_TURN = 360


def _ends(text: str, has_dates: bool) -> list[str]:
    """One text, or the two ends of a range. A colon does for `..` where it can't be part of a time."""
    if ".." in text:
        return [end.strip() for end in text.split("..", 1)]
    is_range = bool(_TWO_DAYS.fullmatch(text.strip())) if has_dates else text.count(":") == 1
    return [end.strip() for end in text.split(":")] if is_range else [text.strip()]


def _rounding(values: Array) -> float:
    """How far a value may lie from the number that it was meant to be, as after being stored in single precision."""
    if values.dtype.kind != "f":
        return 0.0
    finite = values[np.isfinite(values)].astype(np.float64)
    gaps = np.abs(np.diff(np.unique(finite)))
    single = float(np.abs(finite).max(initial=0)) * 2.0**-23
    return min(single, float(gaps.min(initial=math.inf)) / (10 if values.dtype.itemsize < 8 else 1000))


def _in_own_unit(positions: Positions, text: str, other_end: str = "") -> float:
    """An end without a unit has that of the other, as in 10..20um, or else the coordinate's."""
    value, unit = split_number(text, "0.5, 500hPa or 10deg..20deg")
    unit = unit or (split_number(other_end, "10deg..20deg")[1] if other_end else "")
    if not unit or unit == positions.unit:
        return value
    if (converted := Quantity(value, unit).in_units_of(Quantity(1, positions.unit or ""))) is None:
        held = f"are in {positions.unit}" if positions.unit else "have no known unit"
        raise JobError(
            f'"{text}" does not convert: the coordinates of this axis {held}.',
            'Numbers without a unit, as in "10..20", are taken as they are.',
        )
    return converted


def _is_velocity(text: str) -> bool:
    unit = split_number(text, "1.4GHz or -20km/s..20km/s")[1]
    return Quantity(1, unit).in_units_of(Quantity(1, "m/s")) is not None


def _dates(values: Array, calendar: Calendar, ends: list[str]) -> Array:
    start = calendar.period(ends[0])[0] if ends[0] else -math.inf
    stop = calendar.period(ends[-1])[1] if ends[-1] else math.inf
    if start >= stop:
        raise JobError(f"{ends[0]} is after {ends[-1]}.", "Give the earlier date first.")
    # A time that was rounded down still belongs to the day or the minute that it began.
    is_single = values.dtype.itemsize < 8
    nudged = values.astype(np.float64) + (_rounding(values) if is_single else np.abs(values) * 2.0**-50)
    return np.flatnonzero((nudged >= start) & (nudged < stop))


def _longitudes_between(values: Array, low: float, high: float, slack: float) -> Array:
    """The columns from `low` eastward to `high`, each meridian once. They keep their stored direction."""
    unwrapped = np.unwrap(values, period=_TURN)
    step = abs(unwrapped[-1] - unwrapped[0]) / (values.size - 1)
    falls = unwrapped[-1] < unwrapped[0]
    is_whole_turn = abs(high - low) >= _TURN
    if falls or is_whole_turn:
        low, high = sorted((low, high))
    is_as_typed = (values >= low - slack) & (values <= high + slack)
    if is_whole_turn and (is_as_typed.all() or step * (values.size + 0.5) < _TURN):
        return np.arange(values.size)
    east = (values - low + slack) % _TURN
    inside = np.flatnonzero(east <= (_TURN if is_whole_turn else (high - low) % _TURN + 2 * slack))
    if step * (values.size - 0.5) > _TURN:
        # Of a meridian that is stored twice, the copy is kept whose longitude lies in the range as it was typed.
        inside = inside[np.argsort(~is_as_typed[inside], kind="stable")]
        inside = inside[np.unique(inside % round(_TURN / step), return_index=True)[1]]
    return inside[np.argsort(-east[inside] if falls else east[inside], kind="stable")]


def _between(positions: Positions, first: str, last: str) -> Array:
    """Both ends are included, and they may come in either order. Longitudes go east from the first."""
    values = positions.values.astype(np.float64)
    slack = _rounding(positions.values)
    low = _in_own_unit(positions, first, last) if first else -math.inf
    high = _in_own_unit(positions, last, first) if last else math.inf
    if positions.is_longitude and first and last and values.size > 1:
        return _longitudes_between(values, low, high, slack)
    return np.flatnonzero((values >= min(low, high) - slack) & (values <= max(low, high) + slack))


def _nearest(positions: Positions, text: str) -> Array:
    """On an even grid, the voxel that holds the point. Among levels, only the very one."""
    offsets = positions.values.astype(np.float64) - _in_own_unit(positions, text)
    distances = np.abs((offsets + _TURN / 2) % _TURN - _TURN / 2 if positions.is_longitude else offsets)
    index = int(np.argmin(np.nan_to_num(distances, nan=math.inf)))
    step = even_step(positions.values) if len(distances) > 2 else None
    reach = abs(step or 0) / 2 + _rounding(positions.values)
    return np.array([index] if distances[index] <= reach else [], int)


def _extent(positions: Positions) -> str:
    values = positions.values[np.isfinite(positions.values)].tolist()
    shown = positions.calendar.text if positions.calendar else "{:.8g}".format
    unit = f" {positions.unit}" if positions.unit else ""
    if len(values) <= 40 and not positions.calendar:
        return f"has {', '.join(map(shown, values))}{unit}"
    return f"has {len(values):,} entries from {shown(values[0])} to {shown(values[-1])}{unit}"


def looks_like_coordinates(text: str) -> bool:
    return bool(re.match(r"\s*+(:|\.\.)?\s*+[+-]?\.?\d", text))


def indices_at(positions: Positions, text: str) -> list[int]:
    ends = _ends(text, positions.calendar is not None)
    if positions.calendar:
        found = _dates(positions.values, positions.calendar, ends)
    elif any("-" in end and DATE.fullmatch(end) for end in ends):
        raise JobError(f'"{text}" is a date, but this axis {_extent(positions)}.', "Give one of those, or an index.")
    else:
        if positions.velocities is not None and any(_is_velocity(end) for end in ends if end):
            positions = Positions(positions.velocities, "m/s")
        found = _between(positions, *ends) if len(ends) == 2 else _nearest(positions, text)
    if not found.size:
        raise JobError(f'nothing lies at "{text}": this axis {_extent(positions)}.', "Choose among those.")
    indices: list[int] = found.tolist()
    return indices
