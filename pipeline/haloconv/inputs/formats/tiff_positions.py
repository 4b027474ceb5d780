"""Where a microscope's TIFF image lies, and what its only channel is called. The arguments are tifffile's objects."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from haloconv.axes.axis import Axes
from haloconv.axes.units import Quantity
from haloconv.base.version import Correction
from haloconv.inputs.conventions.origins import VOXELS, level_shift, origin_entry, position
from haloconv.inputs.conventions.scales import CHANNEL_NAME
from haloconv.inputs.formats.tiff_axes import counts_per_centimetre, implies_z_step
from haloconv.inputs.model.image import Image
from haloconv.settings.input import Input

STAGE_POSITIONS = "stage positions"
"""The key among a description's extras for positions that no single origin describes."""

_MISREAD_RESOLUTION = Correction("0.3.0", "a resolution in pixels per centimetre was read in ImageJ's unit")
_STAGE_JITTER = 0.5
"""How many voxels a plane may lie from its position on the grid, since a stage reports where it really stopped."""


def _stage_start(planes: list[Any], letter: str, size: Quantity | None) -> Quantity | None:
    """The first plane's position along an axis. Raises ValueError unless all planes lie on a grid that starts there."""
    starts = []
    for plane in planes:
        if (value := plane.get(f"Position{letter}")) is None:
            continue
        stated = position(value, plane.get(f"Position{letter}Unit", "reference frame"))
        if not stated or not size or (voxels := stated.in_units_of(size)) is None:
            if float(value):
                raise ValueError("the position can't be measured in voxels")
            continue
        starts.append(voxels - (int(plane.get("TheZ", 0)) if letter == "Z" else 0))
    if not starts or not size:
        return None
    if not all(math.isclose(start, starts[0], abs_tol=_STAGE_JITTER) for start in starts):
        raise ValueError("the planes lie on no grid")
    return Quantity(starts[0] * size.value, size.unit)


def _stage_entry(pixels: Any, axes: Axes, factors: list[int]) -> dict[str, Any]:
    """The positions of an OME image's planes, as a description's extras."""
    planes = pixels.findall("{*}Plane")
    origin = []
    for axis, factor in zip(axes, factors):
        size = axis.spacing and Quantity(axis.spacing.value / factor, axis.spacing.unit)
        try:
            start = _stage_start(planes, str(axis.name).upper(), size)
        except ValueError:
            return {STAGE_POSITIONS: len(planes)}
        origin.append(start and size and Quantity(start.value + level_shift(factor) * size.value, size.unit))
    is_flat = all(axis.name != "z" for axis in axes)
    has_focus = is_flat and any(float(plane.get("PositionZ", 0)) for plane in planes)
    return origin_entry(origin) | ({"focus position": planes[0].get("PositionZ")} if has_focus else {})


def _imagej_entry(file: Any, axes: Axes) -> dict[str, Any]:
    """ImageJ's origin as a description's extras. ImageJ states the pixel at which a coordinate is 0."""
    zeros = (position((file.imagej_metadata or {}).get(f"{axis.name}origin"), VOXELS) for axis in axes)
    return origin_entry(zero and Quantity(-zero.value, VOXELS) for zero in zeros)


def _channel_entry(file: Any, pixels: Any, axes: Axes) -> dict[str, Any]:
    """The name of an only channel, as a description's extras. ImageJ has it as the label of every plane."""
    if any(axis.name == "c" for axis in axes):
        return {}
    if pixels is not None:
        names = {channel.get("Name") for channel in pixels.findall("{*}Channel")}
    else:
        labels = (file.imagej_metadata or {}).get("Labels", ())
        names = {labels} if isinstance(labels, str) else set(labels)
    return {CHANNEL_NAME: names.pop()} if len(names) == 1 and all(names) else {}


def with_position(image: Image, file: Any, pixels: Any, spec: Input) -> tuple[Image, tuple[str, ...]]:
    """The image with its origin and channel name, and what to warn of. `pixels` is its OME-XML element, or None."""
    extras = _channel_entry(file, pixels, image.axes)
    corrections = image.corrections
    notes: tuple[str, ...] = ()
    if pixels is not None:
        factors = [max(1, round(full / own)) for full, own in zip(image.levels[0], image.array.shape)]
        extras |= _stage_entry(pixels, image.axes, factors)
    elif file.is_imagej:
        extras |= _imagej_entry(file, image.axes)
        corrections += (_MISREAD_RESOLUTION,) if counts_per_centimetre(file) else ()
        step = next((axis.spacing for axis in image.axes if axis.name == "z"), None)
        if step and implies_z_step(file) and spec.voxel_size is None:
            notes = (f"{image.array.name} states no z step, which in ImageJ means {step}. input.voxel_size sets one.",)
    description = dataclasses.replace(image.description, extras=image.description.extras | extras)
    return dataclasses.replace(image, description=description, corrections=corrections), notes
