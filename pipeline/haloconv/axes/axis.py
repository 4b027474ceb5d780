"""What a volume's axes are: their names, whether they are space, time or channel, and their voxel sizes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple

import numpy as np

from haloconv.axes.skew import Skew
from haloconv.axes.units import Quantity, lookup_unit
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.graticule import Meridians, Parallels
from haloconv_workers.core.layout import Array

AxisKind = Literal["space", "time", "channel"]
"""An axis of positions, members or wavelengths counts as a channel axis, so each plane is filtered on its own."""

_KINDS: dict[str, AxisKind] = {"t": "time", "time": "time", "c": "channel", "channel": "channel", "band": "channel"}
"""The names and types that declare an axis not to be space."""

_TIME = re.compile(
    r"times|time(_\w+|\d+|steps?|points?)|\w+_time|(lead|ref|date|x)time|dates?|forecast_period"
    r"|(year|month|week|day|hour|season)s?|(day|week)ofyear"
)
_NOT_SPACE = re.compile(
    r"bands|channels|ch|rgba?|colou?r|variable|component|quantile|series|expver|model|scenario"
    r"|(ensemble_)?members?|member_id|ensemble|ens|realization"
    r"|(\w+_)?(wavelength|wavenumber|frequency)s?|lambda|spectral|stokes|polari[sz]ation"
    r"|freq|wave|awav|wavn|velo|vrad|vopt|zopt|felo|ener"
)
_DOUBTFUL: dict[str, AxisKind] = {
    **dict.fromkeys(("step", "frame", "frames"), "time"),
    **dict.fromkeys(("number", "position", "scene", "tile", "view", "station"), "channel"),
}
"""The names that usually, but not always, mean something other than space."""
_ROUNDED_DECIMALS = range(2, 7)
"""The numbers of decimals that files commonly round their coordinates to."""
_FEWEST_ROUNDED = 8
"""Fewer coordinates than this may lie near a straight line by chance."""
_COARSEST_ROUNDING = 1 / 8
"""The largest rounding, as a share of the step, at which coordinates still count as even."""
_EVEN_WITHIN = 1e-3
"""Steps count as even if they differ from their mean by no more than this share."""
_SINGLE_PRECISION = 2.0**-23


class Channels(NamedTuple):
    """The channels along an axis, by their stored indices."""

    names: tuple[str, ...]
    stored: tuple[int, ...]
    """The stored channel at each position of the volume."""
    wanted: tuple[int, ...]
    """The stored channels that are in the output."""

    def find(self, key: int | str) -> int:
        """The stored index of a channel that is given by name or by index. Raises JobError."""
        if isinstance(key, str) and self.names.count(key) == 1:
            return self.names.index(key)
        if not str(key).isdecimal() or int(key) >= len(self.names):
            raise JobError(
                f'"{key}" is not exactly one of the channels {", ".join(self.names)}.', "Use a name or an index."
            )
        return int(key)


class Axis(NamedTuple):
    """One axis of a volume, with all that its file and the job say about it."""

    name: str | None = None
    kind: AxisKind = "space"
    spacing: Quantity | None = None
    labels: tuple[str, ...] = ()
    """The names of a channel axis's entries."""
    channels: Channels | None = None
    """The channels of a channel axis. They are set once a step is fitted to the volume."""
    is_inferred: bool = False
    """True if only a convention says that the axis is not space, as for a depth beside latitude and longitude.

    A step leaves such an axis alone by default, but filters it if the step has a size or weights for it.
    """
    declared: str | None = None
    """The axis's OME type, if that is other than space, time and channel."""
    assumed: str | None = None
    """The reason for taking the axis not to be space, if that is only a guess."""
    rest: Quantity | None = None
    """The rest frequency or wavelength of a spectral axis, by which a width in velocity converts."""
    length: int | None = None
    """The whole volume's length along the axis. It is set once a step is fitted to the volume."""
    falls: bool = False
    """True if the axis's coordinate falls as the index rises."""
    parallels: Parallels | None = None
    """The latitudes, if the axis runs from south to north, or back."""
    meridians: Meridians | None = None
    """The longitudes, if the axis runs from west to east, or back."""
    is_on_earth: bool = False
    """True if a size in metres is a distance on the Earth. A voxel size in metres from the user turns that off."""
    unmeasured: str | None = None
    """The reason why distances along an axis on the Earth can't be known. It ends in a full stop."""
    is_on_map: bool = False
    """True for each of a map's two axes. Physical derivatives are then per metre, whatever its unit."""
    ground_size: Quantity | None = None
    """The length of a pixel on the Earth, if the axis runs along one parallel that a scalar coordinate names."""
    skew: Skew | None = None
    """Set if the planes along this axis were taken as a stage moved at an angle to them."""

    @property
    def spans_globe(self) -> bool:
        return self.meridians is not None and self.meridians.period is not None

    def period_crossed_by(self, indices: Sequence[int], length: int) -> int | None:
        """The number of columns round the globe, if these indices are neighbours that cross the axis's stored ends."""
        period = self.meridians and self.meridians._replace(length=length).period
        if not period or isinstance(indices, range) or len(indices) > period:
            return None
        return period if (np.diff(indices) % period == 1).all() else None

    @property
    def is_single(self) -> bool:
        return self.length == 1

    @property
    def holds_channels(self) -> bool:
        """True for an axis that OME-Zarr would call the channel axis."""
        return self.kind == "channel" and not self.declared

    @property
    def may_be_space(self) -> bool:
        return self.kind == "space" or self.is_inferred

    def taken_as(self, kind: AxisKind) -> Axis:
        """The axis with the kind that a convention gives it."""
        return self._replace(kind=kind, is_inferred=self.may_be_space and kind != "space")

    def along(self, coordinates: Array, attributes: Mapping[str, Any]) -> Axis:
        """The axis as a time axis, if its xarray coordinate declares that."""
        units = attributes.get("units")
        is_time = attributes.get("axis") == "T" or attributes.get("standard_name") == "time" or " since " in str(units)
        if not is_time and coordinates.dtype.kind != "M":
            return self
        step = even_step(coordinates) if isinstance(units, str) and lookup_unit(units) else None
        return Axis(self.name, "time", Quantity(abs(step), str(units)) if step else None)

    def with_spacing(self, spacing: Quantity | None) -> Axis:
        return self._replace(spacing=spacing)

    def with_voxel_size(self, size: Quantity | None) -> Axis:
        """The axis with a voxel size that the user gives. A length holds everywhere, whatever the coordinates say."""
        if size is not None and size.in_units_of(Quantity(1, "m")):
            return self._replace(spacing=size, is_on_earth=False, unmeasured=None, ground_size=None)
        return self.with_spacing(size)

    def renamed(self, name: str) -> Axis:
        """The axis under a name that the user gives. The new name alone says whether it is space."""
        fresh = Axis.named(name)
        return self._replace(
            name=name, kind=fresh.kind, is_inferred=fresh.is_inferred, declared=None, assumed=fresh.assumed
        )

    def with_channels(self, length: int, stored: Sequence[int], wanted: Sequence[int]) -> Axis:
        """The axis as steps see it.

        The file has `length` indices along it. The steps read those in `stored`, and the output has those in `wanted`.
        """
        axis = self._replace(length=len(stored))
        if self.meridians:
            axis = axis._replace(meridians=self.meridians._replace(length=len(stored)))
        if self.parallels and len(stored) == length:
            axis = axis._replace(parallels=self.parallels._replace(length=length))
        elif self.parallels:
            picked = self.parallels.latitudes(np.array(stored))
            axis = axis._replace(parallels=Parallels.of(self.parallels.ellipsoid, picked))
        if self.kind != "channel":
            return axis
        names = self.labels or tuple(map(str, range(length)))
        return axis._replace(channels=Channels(names, tuple(stored), tuple(wanted)))

    @classmethod
    def named(cls, name: object, declared: object = None) -> Axis:
        """Make an axis from its name. It is spatial unless its declared type or its name says otherwise."""
        word = str(name).lower()
        kind = _KINDS.get(str(declared).lower()) or _KINDS.get(word, "space")
        axis = cls(None if name is None else str(name), kind)
        if kind != "space" or str(declared).lower() == "space":
            return axis
        if declared not in (None, "", "array"):
            return axis.taken_as("channel")._replace(declared=str(declared))
        if word in _DOUBTFUL:
            return axis.taken_as(_DOUBTFUL[word])._replace(assumed="of its name")
        return axis.taken_as(kind_of_name(word) or "space")


def kind_of_name(name: object) -> AxisKind | None:
    """The kind of axis that a dimension's name or a CF standard name means, or None if that is unsure."""
    word = str(name).lower()
    return _KINDS.get(word) or ("time" if _TIME.fullmatch(word) else "channel" if _NOT_SPACE.fullmatch(word) else None)


Axes = tuple[Axis, ...]


def named_axes(names: Sequence[object] | None, ndim: int) -> Axes:
    return tuple(map(Axis.named, names)) if names and len(names) == ndim else (Axis(),) * ndim


def bank_axis_name(taken: Sequence[object]) -> str:
    """The name of the new axis for a bank's results."""
    return next(name for name in ("channel", "band", "c", "filter") if name not in taken)


def label(axes: Axes, index: int) -> str:
    """An axis's name for messages, or its index if it has no name."""
    return axes[index].name or str(index)


def spatial(axes: Axes) -> list[int]:
    """The axes that a step filters by default. Spectra, which have no spatial axis, are filtered along their own."""
    possible = filterable(axes)
    return possible if len(possible) == 1 else [i for i, axis in enumerate(axes) if axis.kind == "space"]


def filterable(axes: Axes) -> list[int]:
    """The axes that a step may filter without naming them, if it gives a size for each."""
    return [i for i, axis in enumerate(axes) if axis.may_be_space]


def skewed_axis(axes: Axes) -> tuple[int, Skew] | None:
    """The index of the axis whose planes are skewed, with its skew, if there is one."""
    return next(((index, axis.skew) for index, axis in enumerate(axes) if axis.skew), None)


def apart_from_map(axes: Axes, horizontal: Set[int], words: str) -> Axes:
    """Make channel axes of all spatial axes but a map's two, so that no step filters across depth by default.

    `words` names the map's axes in the warning about that.
    """
    return tuple(
        axis.taken_as("channel")._replace(assumed=f"it stands beside {words}")
        if axis.kind == "space" and i not in horizontal
        else axis
        for i, axis in enumerate(axes)
    )


def sure_where_single(axes: Axes, lengths: Sequence[int]) -> Axes:
    """Drop the note that an axis's kind is a guess where its length is 1, since the guess changes nothing there."""
    return tuple(axis._replace(assumed=None) if length == 1 else axis for axis, length in zip(axes, lengths))


def assumptions(axes: Axes, filtered: Sequence[int]) -> list[str]:
    """A warning for each axis that is left out of the filtered ones on a guess."""
    notes = []
    for i, axis in enumerate(axes):
        if axis.assumed and i not in filtered:
            together = ", ".join(label(axes, k) for k in sorted([i, *filtered]))
            notes.append(
                f"The axis {label(axes, i)} is taken not to be space, because {axis.assumed}, so its planes are "
                f"filtered apart. To filter across them, give the step axes: [{together}]."
            )
    return notes


def find_axis(axes: Axes, key: int | str) -> int:
    """The index of an axis that is given by name or by position. Raises JobError."""
    names = [axis.name for axis in axes]
    if isinstance(key, str):
        if key in names:
            return names.index(key)
        alike = [i for i, name in enumerate(names) if name and name.lower() == key.lower()]
        if len(alike) == 1:
            return alike[0]
        if not key.removeprefix("-").isdecimal():
            known = f"The axes are {', '.join(map(str, names))}."
            unnamed = "The axes have no names: use numbers, or name them with input.axes or as a DataArray's dims."
            remedy = known if any(names) else unnamed
            raise JobError(f'there is no axis "{key}".', remedy)
    if not -len(axes) <= int(key) < len(axes):
        raise JobError(f"there is no axis {key} in {len(axes)} dimensions.", f"Use 0 to {len(axes) - 1}.")
    return int(key) % len(axes)


def _step_before_rounding(values: Array, noise: float) -> float | None:
    """The step of even coordinates that were rounded to a few decimals. `noise` is the rounding of their dtype."""
    if values.size < _FEWEST_ROUNDED or not np.isfinite(values).all():
        return None
    decimals = next((n for n in _ROUNDED_DECIMALS if np.abs(values - values.round(n)).max() <= noise), None)
    if decimals is None:
        return None
    offsets = np.arange(values.size) - (values.size - 1) / 2
    centred = values - values.mean()
    step = float(offsets @ centred / (offsets @ offsets))
    is_straight = np.ptp(centred - step * offsets) <= 10.0**-decimals + 2 * noise
    return step if is_straight and 10.0**-decimals + noise <= _COARSEST_ROUNDING * abs(step) else None


def even_step(coordinates: Array) -> float | None:
    """The step of evenly spaced coordinates, or None if they are uneven.

    Coordinates that were rounded to single precision or to a few decimals still count as even.
    """
    if coordinates.dtype.kind not in "iuf" or coordinates.size < 2:
        return None
    rounding = float(np.abs(coordinates).max()) * _SINGLE_PRECISION if coordinates.dtype.kind == "f" else 0.0
    steps = np.diff(coordinates.astype(np.float64))
    step = float(steps.mean())
    if step and np.allclose(steps, step, rtol=_EVEN_WITHIN, atol=min(rounding, abs(step) / 10)):
        return step
    return _step_before_rounding(coordinates.astype(np.float64), rounding) if rounding else None
