"""Joins FITS images along one of their axes, or frames by their times of observation. Faults are JobErrors."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloconv.axes.axis import Axis, even_step
from haloconv.axes.units import Quantity
from haloconv.inputs.conventions import beams, fits_axes, wcs
from haloconv.inputs.conventions.fits_extensions import EXTENSIONS, Extension
from haloconv.inputs.formats.pieces import in_common
from haloconv.inputs.joining.members import BY_INDEX, disagreement
from haloconv.inputs.model.description import FRAME_TIMES, Description, FitsHeader, with_values
from haloconv.inputs.model.image import Image
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape

Header = dict[str, Any]

_MEANING = re.compile(r"BUNIT|BMAJ|BMIN|BPA|RESTFRE?Q|RESTWAV|SPECSYS|TIMESYS")
"""The cards that say what the values and the coordinates mean. They must agree, but channels may differ in beam."""
_TIME_ORIGIN = re.compile(r"(M?JD|DATE)REF[IF]?")
_TIME_CARDS = ("MJD-OBS", "DATE-OBS", "MJD-BEG", "DATE-BEG", "EXPSTART")
_MJD_ZERO = datetime.datetime(1858, 11, 17, tzinfo=datetime.UTC)
_DAY = 86400
_SAME_PIXEL = 0.4
"""The astrometric solutions of two frames agree if they differ by no more than this many pixels."""
_SAME_COORDINATE = 0.01
"""A header describes the joined axis if it misses no coordinate by more than this share of a step."""


def _header(path: str, image: Image) -> FitsHeader:
    header = image.description.fits
    if header is None or header.has_beam_table:
        cause = "is no FITS image" if header is None else "has a table of beams, which can't be joined"
        raise JobError(f"{path} {cause}.", "Leave it out, or first bring each file to one beam with the step beam.")
    return header


def _observed(path: str, header: Header, key: str) -> float:
    """The time of a frame, in seconds since the modified Julian date 0."""
    value = header.get(key)
    if isinstance(value, int | float):
        return value * _DAY
    text = f"{value}T{header['TIME-OBS']}" if "T" not in str(value) and "TIME-OBS" in header else str(value)
    try:
        moment = datetime.datetime.fromisoformat(text.strip())
    except ValueError:
        raise JobError(f"{path} has no time in {key}.", "Give it one, as in 2020-01-31T06:00:00.") from None
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _MJD_ZERO).total_seconds()


def _lie_together(first: Header, other: Header, shape: Shape) -> bool:
    """Tell whether two headers put an image's corners and middle at the same positions on the sky."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, KeyError, MemoryError):
        (axes, system), (_, other_system) = (fits_axes.sky_system(own, len(shape)) for own in (first, other))
        pixels = np.meshgrid(*(np.linspace(0, shape[axis] - 1, 3) for axis in axes))
        there = system.world_to_pixel(other_system.pixel_to_world(*pixels))
        return bool(np.abs(np.subtract(there, pixels)).max() <= _SAME_PIXEL)
    return False


def _linear_axis(header: Header, number: int, kind: str, first: float, step: Quantity) -> Header:
    """The header with new world coordinates along one axis."""
    cards = {f"CTYPE{number}": kind, f"CRPIX{number}": 1.0, f"CRVAL{number}": first, f"CDELT{number}": step.value}
    cards |= {f"CUNIT{number}": step.unit} if step.unit else {}
    if any(re.match(r"CD\d", key) for key in header):
        cards[f"CD{number}_{number}"] = step.value
    if "WCSAXES" in header:
        cards["WCSAXES"] = max(number, header["WCSAXES"])
    return {key: value for key, value in header.items() if not wcs.describes(key, {number})} | cards


class FitsJoiner:
    """The joined header has the cards on which all files agree, and the first file's world coordinates."""

    def __init__(self, path: str, first: Image, name: str, compares_grids: bool) -> None:
        self._path = path
        self._first = first
        self._compares_grids = compares_grids
        self._cards = self._common = _header(path, first).by_keyword()
        names = [str(axis.name) for axis in first.axes]
        self.axis = names.index(name.lower()) if name.lower() in names else None
        self._number = len(names) + 1 if self.axis is None else len(names) - self.axis
        """The header's number of the joined axis."""
        self._time_card = next((key for key in _TIME_CARDS if key in self._cards), "")
        has_time = name.lower() == "time" and self._time_card and f"CTYPE{self._number}" not in self._cards
        if self.axis is None and not has_time:
            remedy = f"Its axes are {', '.join(names)}. Frames are joined by time if they have MJD-OBS or DATE-OBS."
            raise JobError(f'{path} has no axis "{name}" to be joined along.', remedy)
        self._unit: str | None = None
        self._coordinates: list[Array] = []
        self._spectral, self._stokes = fits_axes.spectral_and_stokes(self._cards, len(names))
        self._beams: list[beams.Beam | None] = []

    def _is_of_other_axes(self, key: str) -> bool:
        others = set(range(1, len(self._first.axes) + 2)) - {self._number}
        return key in ("RADESYS", "EQUINOX") or (wcs.describes(key, others) and not wcs.describes(key, {self._number}))

    def _check_alike(self, path: str, header: FitsHeader) -> None:
        cards = header.by_keyword()
        differing = sorted(key for key in self._cards.keys() | cards.keys() if self._cards.get(key) != cards.get(key))
        is_along_spectrum = self.axis is not None and self.axis == self._spectral
        for key in differing:
            if key in beams.KEYWORDS and is_along_spectrum and key in self._cards.keys() & cards.keys():
                continue
            is_of_joined_axis = self.axis is not None and (_TIME_ORIGIN.fullmatch(key) or key == f"CTYPE{self._number}")
            if _MEANING.fullmatch(key) or is_of_joined_axis:
                remedy = "Bring them to one beam first." if key in beams.KEYWORDS else "Match fewer files."
                what = f"their {key} is {self._cards.get(key)} and {cards.get(key)}"
                raise disagreement(self._path, path, what, remedy)
        moved = list(filter(self._is_of_other_axes, differing)) if self._compares_grids else []
        off_sky = [key for key in moved if not wcs.describes(key, wcs.celestial_axes(cards, len(self._first.axes)))]
        if moved and (off_sky or not _lie_together(self._cards, cards, self._first.array.shape)):
            what = f"their world coordinates differ in {(*off_sky, *moved)[0]}"
            raise disagreement(self._path, path, what, BY_INDEX)

    def _world_values(self, path: str, cards: Header, length: int) -> Array:
        with warnings.catch_warnings(action="ignore"):
            found = fits_axes.world_values(cards, self._number, np.arange(length))
        if found is None:
            raise JobError(f"{path} has no coordinates along axis {self._number}.", f"Add CDELT{self._number}.")
        if self._coordinates and found[1] != self._unit:
            raise disagreement(self._path, path, f"axis {self._number} is in {self._unit} and in {found[1]}")
        values, self._unit = found
        return values

    def add(self, path: str, image: Image) -> Array:
        header = _header(path, image)
        self._check_alike(path, header)
        cards = header.by_keyword()
        self._common = in_common(self._common, cards)
        self._beams.append(beams.header_beam(header))
        if self.axis is None:
            self._coordinates.append(np.array([_observed(path, cards, self._time_card)]))
        else:
            self._coordinates.append(self._world_values(path, cards, image.array.shape[self.axis]))
        return self._coordinates[-1]

    def shown(self, value: float) -> str:
        if self.axis is None:
            return (_MJD_ZERO + datetime.timedelta(seconds=float(value))).isoformat(timespec="milliseconds")[:-6]
        return f"{value:.10g} {self._unit or ''}".strip()

    def _along_own_axis(self, cards: Header, values: Array) -> Header:
        """The cards with world coordinates for the whole joined axis."""
        own = {key: value for key, value in self._cards.items() if wcs.describes(key, {self._number})}
        # The first file's own description may go on through the others, also where it is not linear.
        own[f"CRPIX{self._number}"] = own.get(f"CRPIX{self._number}", 0) + int(
            np.flatnonzero(values == self._coordinates[0][0])[0]
        )
        primary = {key: value for key, value in own.items() if key[-1].isdigit()}
        missed = np.abs(self._world_values(self._path, cards | primary, values.size) - values).max()
        if values.size == 1 or missed <= _SAME_COORDINATE * np.abs(np.diff(values)).min():
            return {key: value for key, value in cards.items() if key not in own} | primary
        kind = str(self._cards.get(f"CTYPE{self._number}", ""))
        if (step := even_step(values)) is None or "-" in kind:
            raise JobError(
                f"the files' coordinates along axis {self._number} are uneven, which one FITS header can't state.",
                "Match files that are evenly spaced, or put {name} in the output's path to filter each on its own.",
            )
        return _linear_axis(cards, self._number, kind, float(values[0]), Quantity(step, self._unit or ""))

    def _channel_beams(self, order: Sequence[int]) -> tuple[beams.Beam, ...]:
        """Each joined channel's beam. There are none if one beam serves for all."""
        if self.axis is None or self.axis != self._spectral or len(set(self._beams)) == 1:
            return ()
        no_beam = beams.Beam(0, 0, 0)
        return tuple(self._beams[number] or no_beam for number in order for _ in self._coordinates[number])

    def described(self, image: Image, order: Sequence[int]) -> Image:
        values = np.concatenate([self._coordinates[number] for number in order])
        cards = self._common | {key: value for key, value in self._cards.items() if self._is_of_other_axes(key)}
        axes = self._first.axes
        extras: dict[str, Any] = {}
        if self.axis is not None:
            cards = self._along_own_axis(cards, values)
            axes = fits_axes.understood_axes(fits_axes.plain_axes(cards, len(axes)), cards)
        elif step := even_step(values - values[0]):
            cards = {key: value for key, value in cards.items() if not _TIME_ORIGIN.fullmatch(key)}
            cards = _linear_axis(cards, self._number, "TIME", 0.0, Quantity(step, "s")) | {"MJDREF": values[0] / _DAY}
            axes = (Axis("time", "time", Quantity(step, "s")), *axes)
        else:
            axes = (Axis("time", "time"), *axes)
            extras[FRAME_TIMES] = (values / _DAY).tolist()
        header = _header(self._path, self._first)
        if channel_beams := self._channel_beams(order):
            polarisations = 1 if self._stokes is None else image.array.shape[self._stokes]
            header = header._replace(has_beam_table=True, joined_beams=(channel_beams,) * polarisations)
            cards = {key: value for key, value in cards.items() if key not in beams.KEYWORDS} | {"CASAMBM": True}
            # The table has no bytes in any file. It is listed so that an output which drops it says so.
            extras[EXTENSIONS] = {beams.TABLE: Extension(number=1, name=beams.TABLE, bitpix=8, start=0, stop=0)}
        description = Description(fits=with_values(header, cards), extras=extras)
        stated = self._first.attributes["fits_header"].keys() | (cards.keys() - self._cards.keys())
        attributes = image.attributes | {"fits_header": {key: value for key, value in cards.items() if key in stated}}
        return dataclasses.replace(image, axes=axes, attributes=attributes, description=description)
