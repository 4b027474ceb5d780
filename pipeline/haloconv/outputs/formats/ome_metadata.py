"""The metadata of an OME-Zarr output: version 0.4 in Zarr format 2, and 0.5 in format 3."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from haloconv.axes.axis import Axes, Axis, spatial
from haloconv.axes.ground import METRE
from haloconv.axes.units import Quantity, lookup_unit
from haloconv.base import limits
from haloconv.inputs.conventions.origins import stored_origin
from haloconv.inputs.conventions.scales import CHANNEL_NAME
from haloconv.inputs.model.image import Image
from haloconv.outputs.result_grid import ResultGrid
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.region import Shape

VERSIONS = {2: "0.4", 3: "0.5"}

_UNITS = ("angstrom", "picometer", "nanometer", "micrometer", "millimeter", "centimeter", "meter", "kilometer",
          "picosecond", "nanosecond", "microsecond", "millisecond", "second", "minute", "hour", "day")  # fmt: skip
OME_KEYS = ("multiscales", "omero", "plate", "well", "bioformats2raw.layout", "series")
_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")


class Ruler(NamedTuple):
    """One axis of an output: voxel `i` lies at `translation + scale * i`."""

    axis: Axis
    unit: str | None = None
    scale: float = 1.0
    translation: float = 0.0

    def moved(self, grid: AxisMap) -> Ruler:
        """The ruler of another grid in the same space, such as a selection or a level of a pyramid."""
        translation = self.translation + self.scale * grid.first_centre
        return self._replace(scale=grid.voxel_size(self.scale), translation=translation)


def _ome_unit(spacing: Quantity) -> str | None:
    return next((unit for unit in _UNITS if lookup_unit(unit) == lookup_unit(spacing.unit)), None)


def _in_one_unit(scales: list[Ruler]) -> list[Ruler]:
    """The rulers with the largest of their spatial units on all spatial axes.

    napari takes the scales without their units, and would draw a voxel of 0.1 um by 100 nm a thousand times too flat.
    """
    units = {i: Quantity(1, ruler.unit) for i, ruler in enumerate(scales) if ruler.unit and ruler.axis.kind == "space"}
    metres = {i: size for i, unit in units.items() if (size := unit.in_units_of(METRE))}
    if len(set(metres.values())) < 2:
        return scales
    largest = max(metres, key=metres.__getitem__)

    def converted(ruler: Ruler, factor: float) -> Ruler:
        scale, translation = (float(f"{length * factor:.12g}") for length in (ruler.scale, ruler.translation))
        return Ruler(ruler.axis, scales[largest].unit, scale, translation)

    return [converted(own, metres[i] / metres[largest]) if i in metres else own for i, own in enumerate(scales)]


def rulers(grid: ResultGrid) -> list[Ruler]:
    """A ruler for each of the input's axes, moved to the result's grid."""
    image = grid.image
    found = []
    placement = image.placement
    declared = (placement and placement.multiscale.get("axes")) or [None] * len(image.axes)
    for i, (axis, entry) in enumerate(zip(image.axes, declared)):
        unit = entry["unit"] if isinstance(entry, dict) and isinstance(entry.get("unit"), str) else None
        scale, shift = (placement.scale[i], placement.translation[i]) if placement else (1.0, 0.0)
        if axis.spacing:
            if axis.spacing != Quantity(abs(scale), str(unit)):
                scale, shift = axis.spacing.value, shift * axis.spacing.value / (scale or 1)
            unit = _ome_unit(axis.spacing)
        if not placement:
            shift = stored_origin(image, i) * scale
        found.append(Ruler(axis, unit, scale, shift).moved(AxisMap() if axis.holds_channels else grid.stored_map(i)))
    return _in_one_unit(found)


def voxel_sizes(scales: Sequence[Ruler]) -> list[float]:
    """The voxel size along each axis. The sizes share one unit if all spatial axes have known units."""
    units = [lookup_unit(ruler.unit or "") for ruler in scales]
    comparable = all(unit for unit, ruler in zip(units, scales) if ruler.axis.kind == "space")
    return [(abs(ruler.scale) or 1) * (unit[1] if unit and comparable else 1) for unit, ruler in zip(units, scales)]


def axis_order(axes: Axes) -> Shape:
    """The order that OME-Zarr demands: time, channel, space. Raises JobError for axes that it can't hold."""
    kinds = [axis.kind for axis in axes]
    if not 2 <= kinds.count("space") <= 3 or kinds.count("time") > 1 or sum(axis.holds_channels for axis in axes) > 1:
        raise JobError(
            f"OME-Zarr holds two or three spatial axes, with at most one of time and one of channels; here they are "
            f"{', '.join(kinds)}.",
            "Name them in input.axes, as in [c, z, y, x].",
        )
    return tuple(sorted(range(len(axes)), key=lambda i: ("time", "channel", "space").index(kinds[i])))


def axis_names(axes: Axes) -> list[str]:
    """The name of each axis. Unnamed spatial axes become z, y and x."""
    unnamed = dict(zip(reversed(spatial(axes)), "xyz"))
    return [axis.name or unnamed[i] for i, axis in enumerate(axes)]


def _channel(entry: dict[str, Any], index: int, image: Image) -> dict[str, Any]:
    """A channel's entry, with the colour and the window that viewers and validators need."""
    dtype = image.array.dtype
    extremes = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    low, high = (value * image.unpack.scale + image.unpack.offset for value in extremes)
    window = entry.get("window")
    colour = str(entry.get("color", "")).lstrip("#")
    return {
        **entry,
        **({"label": str(entry["label"])} if "label" in entry else {}),
        "color": colour if re.fullmatch("[0-9A-Fa-f]{6}", colour) else _COLOURS[index % len(_COLOURS)],
        "window": {"min": low, "max": high, "start": low, "end": high, **(window if isinstance(window, dict) else {})},
    }


def _input_channels(grid: ResultGrid, channel_axis: int | None) -> list[dict[str, Any]]:
    """The entries of the input's channels that the result has. The list is empty if nothing is known of them."""
    image = grid.image
    channels: list[dict[str, Any]] = ((image.placement and image.placement.omero) or {}).get("channels") or []
    if channel_axis is None:
        only_name = image.description.extras.get(CHANNEL_NAME)
        return channels or ([{"label": only_name}] if only_name else [])
    channels = channels or [{"label": label} for label in image.axes[channel_axis].labels]
    return [channels[index] for index in grid.stored_indices(channel_axis) if index < len(channels)]


def _result_channels(grid: ResultGrid, channel_axis: int | None, names: Sequence[str]) -> list[dict[str, Any]]:
    """One entry for each of several results, within each channel of the input."""
    count = 1 if channel_axis is None else grid.shape[channel_axis]
    if count * len(names) > limits.OME_CHANNELS:
        cause = f"the output would have {count * len(names):,} channels, over the limit of {limits.OME_CHANNELS:,}."
        raise JobError(cause, "Select fewer.")
    if channel_axis is None or count == 1:
        return [{"label": name} for name in names]
    indices = grid.stored_indices(channel_axis) or range(count)
    entries = itertools.chain(_input_channels(grid, channel_axis), itertools.repeat({}))
    sources = [entry.get("label", index) for index, entry in zip(indices, entries)]
    return [{"label": f"{source} {name}"} for source in sources for name in names]


def _omero(grid: ResultGrid, names: Sequence[str]) -> dict[str, Any] | None:
    """The settings for viewers: the channels, and the plane to show first. `names` are those of several results."""
    image = grid.image
    omero = dict((image.placement and image.placement.omero) or {})
    omero.pop("version", None)
    for i in sorted(image.selected.keys() | grid.changed_axes):
        axis = image.axes[i]
        if not axis.holds_channels and (key := f"default{str(axis.name).upper()}") in (omero.get("rdefs") or {}):
            omero["rdefs"] = {**omero["rdefs"], key: grid.shape[i] // 2 if axis.kind == "space" else 0}
    channel_axis = next((i for i, axis in enumerate(image.axes) if axis.holds_channels), None)
    channels = _result_channels(grid, channel_axis, names) if names else _input_channels(grid, channel_axis)
    return {**omero, "channels": [_channel(entry, i, image) for i, entry in enumerate(channels)]} if channels else None


def image_metadata(
    grid: ResultGrid, scales: Sequence[Ruler], order: Shape, factors: Sequence[Shape], bank: Sequence[str]
) -> dict[str, Any]:
    """The attributes of an image's group. `factors` has each level's voxel size, in voxels of the full level."""
    names = axis_names(tuple(ruler.axis for ruler in scales))
    axes = [
        {
            "name": names[i],
            "type": scales[i].axis.declared or scales[i].axis.kind,
            **({"unit": scales[i].unit} if scales[i].unit else {}),
        }
        for i in order
    ]
    datasets = []
    for level, factor in enumerate(factors):
        level_rulers = [scales[i].moved(AxisMap(factor[i])) for i in order]
        scale = [ruler.scale for ruler in level_rulers]
        shift = [ruler.translation for ruler in level_rulers]
        transforms = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]
        datasets.append(
            {
                "path": str(level),
                "coordinateTransformations": transforms if any(shift) or len(factors) > 1 else transforms[:1],
            }
        )
    placement = grid.image.placement
    name = placement and placement.multiscale.get("name")
    multiscale = {
        "name": str(name or "image"),
        "axes": axes,
        "datasets": datasets,
        **({"type": "mean"} if len(factors) > 1 else {}),
    }
    omero = _omero(grid, bank)
    return {"multiscales": [multiscale], **({"omero": omero} if omero else {})}


def with_windows(metadata: dict[str, Any], windows: Sequence[dict[str, float]]) -> dict[str, Any]:
    """An image's metadata with these display windows, one for each channel."""
    if len(windows) > limits.OME_CHANNELS:
        return metadata
    omero = metadata.get("omero") or {}
    entries = omero.get("channels") or []
    colours = ["FFFFFF"] if len(windows) == 1 else itertools.cycle(_COLOURS)
    padded: list[dict[str, Any]] = [*entries, *[{}] * len(windows)]
    channels = [{"color": colour, **entry, "window": window} for entry, window, colour in zip(padded, windows, colours)]
    return metadata | {"omero": omero | {"channels": channels}}


def versioned(attributes: dict[str, Any], zarr_format: int) -> dict[str, Any]:
    """A group's attributes, with its OME keys where this format's version keeps them."""

    def stamp(item: dict[str, Any]) -> dict[str, Any]:
        bare = {key: value for key, value in item.items() if key != "version"}
        return {**bare, "version": VERSIONS[2]} if zarr_format == 2 else bare

    ome: dict[str, Any] = {key: attributes[key] for key in OME_KEYS if key in attributes}
    rest = {key: value for key, value in attributes.items() if key not in ome}
    ome = {
        key: [*map(stamp, value)] if key == "multiscales" else stamp(value) if key in ("plate", "well") else value
        for key, value in ome.items()
    }
    if zarr_format == 2 or not ome:
        return {**rest, **ome}
    # Validators of 0.5 still want a plate to state its version.
    plate = {"plate": {**ome["plate"], "version": VERSIONS[3]}} if "plate" in ome else {}
    return {**rest, "ome": {"version": VERSIONS[3], **ome, **plate}}
