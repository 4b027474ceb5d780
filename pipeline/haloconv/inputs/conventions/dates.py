"""Dates as people write them, in the numbers of a CF time coordinate. Raises JobError."""

from __future__ import annotations

import datetime
import re
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import even_step
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.base.extras import require
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

DATE = re.compile(
    r"(?P<year>\d{4})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?)"
    r"(?:[T ](?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>\.\d+)?)?)?"
    r" ?(?:Z|UTC|(?P<zone>[+-]\d\d):?(?P<zone_minutes>\d\d)?)?)?)?)?"
)
_PARTS = ("year", "month", "day", "hour", "minute", "second")


class Calendar(NamedTuple):
    units: str
    """As in "days since 2000-01-01"."""
    name: str

    def _counted(self) -> tuple[str, int]:
        """Units that cftime knows, and how many of the coordinate's make one."""
        units, count = re.subn(r"^\s*(nanoseconds?|ns)\b", "microseconds", self.units)
        return units, 1000 if count else 1

    def number(self, date: Any) -> float:
        units, factor = self._counted()
        return float(_cftime().date2num(date, units, self.name)) * factor

    def text(self, number: float) -> str:
        units, factor = self._counted()
        return str(_cftime().num2date(number / factor, units, self.name).isoformat()).removesuffix("T00:00:00")

    def texts(self, numbers: Array) -> Array:
        """An array of the dates that these numbers stand for, in ISO 8601. NaN gives an empty text."""
        units, factor = self._counted()
        dates = _cftime().num2date(np.nan_to_num(numbers / factor), units, self.name)
        return np.where(np.isnan(numbers), "", np.frompyfunc(lambda date: date.isoformat(), 1, 1)(dates))

    def numbers_from(self, other: Calendar, numbers: Array) -> Array:
        """Convert the numbers of a coordinate that counts in other units, or from another date."""
        units, factor = other._counted()
        dates = _cftime().num2date(numbers.astype(np.float64) / factor, units, self.name)
        units, factor = self._counted()
        return np.asarray(_cftime().date2num(dates, units, self.name), np.float64) * factor

    def period(self, text: str) -> tuple[float, float]:
        """Where the year, month, day or moment that a text names begins, and where the next one does."""
        if not (match := DATE.fullmatch(text.strip())):
            raise JobError(f'"{text}" is not a date.', "Write one as in 2020-01, 2020-01-31 or 2020-01-31T06:00.")
        parts = [int(match[name]) for name in _PARTS if match[name]]
        try:
            start = _cftime().datetime(*parts, *(1, 1)[len(parts) - 1 :], calendar=self.name)
        except ValueError:
            raise JobError(f'there is no "{text}" in the {self.name} calendar.', "Correct the date.") from None
        if len(parts) <= 2:
            months = start.month - 1 + (12 if len(parts) == 1 else 1)
            end = start.replace(year=start.year + months // 12, month=months % 12 + 1)
        elif fraction := float(match["fraction"] or 0):
            start += datetime.timedelta(seconds=fraction)
            end = start + datetime.timedelta(seconds=10.0 ** (1 - min(7, len(match["fraction"]))))
        else:
            end = start + datetime.timedelta(**{f"{_PARTS[len(parts) - 1]}s": 1})
        zone = match["zone"] or "+0"
        ahead = datetime.timedelta(hours=int(zone), minutes=int(zone[0] + (match["zone_minutes"] or "0")))
        return self.number(start - ahead), self.number(end - ahead)


def time_step(times: Array, units: str) -> Quantity | None:
    """The step of a time coordinate, if it is even. `units` is for numbers, as in "days since 2000-01-01"."""
    if times.dtype.kind in "MmO" and times.size > 1:
        try:
            elapsed = (times - times[0]).astype("m8[ns]" if times.dtype.kind != "O" else "m8[us]")
        except (TypeError, ValueError):
            return None
        return time_step(elapsed / np.timedelta64(1, "s"), "s")
    unit = units.partition(" since ")[0].strip()
    measure = lookup_unit(unit)
    step = even_step(times) if measure and measure[0] == "time" else None
    return Quantity(abs(step), unit) if step else None


def _cftime() -> Any:
    return require("cftime", "xarray", "Reading dates")
