"""What a volume's axes are: their names, whether they are space, time or channel, and their voxel sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from haloconv.base.units import Quantity, lookup_unit
from haloconv_workers.core.layout import Array

AxisKind = Literal["space", "time", "channel"]

_KINDS: dict[str, AxisKind] = {"t": "time", "time": "time", "c": "channel", "channel": "channel", "band": "channel"}


class Channels(NamedTuple):
    """The channels along an axis, by their stored indices."""

    names: tuple[str, ...]
    stored: tuple[int, ...]
    """The stored channel at each position of the volume."""
    wanted: tuple[int, ...]
    """The stored channels that are in the output."""

    def find(self, key: int | str) -> int:
        if isinstance(key, str) and self.names.count(key) == 1:
            return self.names.index(key)
        if not str(key).isdecimal() or int(key) >= len(self.names):
            raise ValueError(
                f'"{key}" is not exactly one of the channels {", ".join(self.names)}. Use a name or an index.'
            )
        return int(key)


class Recorded(NamedTuple):
    kind: AxisKind
    spacing: Quantity | None


class Axis(NamedTuple):
    name: str | None = None
    kind: AxisKind = "space"
    spacing: Quantity | None = None
    labels: tuple[str, ...] = ()
    """The names of a channel axis's entries."""
    channels: Channels | None = None
    """Set on a channel axis once a step is fitted to the volume."""
    recorded: Recorded | None = None
    """What fingerprints and default chunks go by, where that is not `kind` and `spacing`.

    They keep to a plain reading of names and sizes, so that a job stays the same job when more of a convention is
    understood. Where that changes its result, its steps differ, since they are recorded by axis and in pixels.
    """

    @property
    def as_recorded(self) -> Axis:
        return self._replace(kind=self.recorded.kind, spacing=self.recorded.spacing) if self.recorded else self

    def understood(self, kind: AxisKind, spacing: Quantity | None) -> Axis:
        """The axis as its convention means it. Fingerprints don't change."""
        if (kind, spacing) == (self.kind, self.spacing):
            return self
        return self._replace(kind=kind, spacing=spacing, recorded=self.recorded or Recorded(self.kind, self.spacing))

    def along(self, coordinates: Array, attributes: Mapping[str, Any]) -> Axis:
        """What an xarray coordinate adds: that the axis is time, its voxel size, or the names of its entries."""
        units = attributes.get("units")
        is_time = attributes.get("axis") == "T" or attributes.get("standard_name") == "time" or " since " in str(units)
        labels = tuple(map(str, coordinates.tolist())) if coordinates.dtype.kind in "UTO" else ()
        kind = "time" if is_time or coordinates.dtype.kind == "M" else self.kind
        return Axis(self.name, kind, _even_spacing(coordinates, units), labels)

    def with_channels(self, length: int, stored: Sequence[int], wanted: Sequence[int]) -> Axis:
        if self.kind != "channel":
            return self
        return self._replace(
            channels=Channels(self.labels or tuple(map(str, range(length))), tuple(stored), tuple(wanted))
        )

    @classmethod
    def named(cls, name: object, declared: object = None) -> Axis:
        """An axis is spatial unless its declared type or its name says time or channel."""
        kind = _KINDS.get(str(declared).lower()) or _KINDS.get(str(name).lower(), "space")
        return cls(None if name is None else str(name), kind)


Axes = tuple[Axis, ...]


def named_axes(names: Sequence[object] | None, ndim: int) -> Axes:
    return tuple(map(Axis.named, names)) if names and len(names) == ndim else (Axis(),) * ndim


def bank_axis_name(taken: Sequence[object]) -> str:
    """The name of the new axis for a bank's results."""
    return next(name for name in ("channel", "band", "c", "filter") if name not in taken)


def label(axes: Axes, index: int) -> str:
    return axes[index].name or str(index)


def spatial(axes: Axes) -> list[int]:
    return [i for i, axis in enumerate(axes) if axis.kind == "space"]


def find_axis(axes: Axes, key: int | str) -> int:
    """An axis by name or by position. Raises ValueError."""
    names = [axis.name for axis in axes]
    if isinstance(key, str):
        if key in names:
            return names.index(key)
        alike = [i for i, name in enumerate(names) if name and name.lower() == key.lower()]
        if len(alike) == 1:
            return alike[0]
        if not key.removeprefix("-").isdecimal():
            known = (
                f"The axes are {', '.join(map(str, names))}" if any(names) else "The axes have no names: use numbers"
            )
            raise ValueError(f'there is no axis "{key}". {known}.')
    if not -len(axes) <= int(key) < len(axes):
        raise ValueError(f"there is no axis {key} in {len(axes)} dimensions. Use 0 to {len(axes) - 1}.")
    return int(key) % len(axes)


def _even_spacing(coordinates: Array, unit: object) -> Quantity | None:
    """The step of coordinates in a known unit, if it is even to within 0.1%."""
    if (
        not isinstance(unit, str)
        or not lookup_unit(unit)
        or coordinates.dtype.kind not in "iuf"
        or coordinates.size < 2
    ):
        return None
    steps = np.diff(coordinates.astype(np.float64))
    step = float(steps.mean())
    return Quantity(abs(step), unit) if step and np.allclose(steps, step, rtol=1e-3, atol=0) else None
