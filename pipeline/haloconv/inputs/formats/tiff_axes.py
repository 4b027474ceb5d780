"""The names, voxel sizes and channel names of a TIFF series' axes. The arguments are tifffile's objects."""

from __future__ import annotations

import math
from typing import Any

from haloconv.base.axes import Axes, Axis
from haloconv.base.units import Quantity, lookup_unit
from haloconv_workers.core.region import Shape

_NOT_SPACE = "RMPAHLVJK"
"""tifffile's letters for position, tile, phase, angle, lifetime, exposure, event, and a mosaic's column and row."""

Sizes = dict[str, tuple[Any, Any]]
"""Voxel sizes with their units, by axis letter."""


def _ome_sizes(pixels: Any) -> Sizes:
    sizes = {a: (pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "XYZ"}
    return sizes | {"T": (pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))}


def _imagej_sizes(file: Any) -> Sizes:
    notes = file.imagej_metadata or {}
    unit = notes.get("unit")
    sizes = {
        "Z": (notes.get("spacing"), notes.get("zunit", unit)),
        "T": (notes.get("finterval"), notes.get("tunit", "s")),
    }
    for letter in "XY":
        if (ratio := file.pages.first.tags.valueof(f"{letter}Resolution")) and ratio[0]:
            sizes[letter] = ratio[1] / ratio[0], notes.get("yunit", unit) if letter == "Y" else unit
    # ImageJ escapes what is not ASCII.
    return {
        letter: (size, str(unit).replace("\\u00B5", "u").replace("\\u00C5", "Å").replace("\\u212B", "Å"))
        for letter, (size, unit) in sizes.items()
    }


def _stated_sizes(file: Any, pixels: Any) -> Sizes:
    if pixels is not None:
        return _ome_sizes(pixels)
    if file.is_lsm:
        return {letter: (file.lsm_metadata.get(f"VoxelSize{letter}", 0) * 1e6, "um") for letter in "XYZ"}
    return _imagej_sizes(file) if file.is_imagej else {}


def _spacing(sizes: Sizes, letter: str, factor: int) -> Quantity | None:
    size, unit = sizes.get(letter, (None, None))
    is_known = size and lookup_unit(str(unit)) and math.isfinite(float(size))
    return Quantity(abs(float(size)) * factor, unit) if is_known else None


def series_axes(file: Any, series: Any, full: Shape, pixels: Any) -> Axes:
    """`full` is the shape of the series' first level, and `pixels` its element in the OME-XML, if it has one."""
    letters = series.axes
    sizes = _stated_sizes(file, pixels)
    labels = () if pixels is None else tuple(channel.get("Name") or "" for channel in pixels.findall("{*}Channel"))
    axes = []
    for i, (letter, n) in enumerate(zip(letters, series.shape)):
        # Pages that the file doesn't explain are planes.
        is_stack = letter in "IQ" and "Z" not in letters and letters[i + 1 :].lstrip("S").startswith("YX")
        name = "z" if is_stack else "c" if letter == "S" and "C" not in letters else letter.lower()
        axis = Axis.named(
            name if letters.count(letter) == 1 or is_stack else f"{name}{i}", ("channel" if letter in "SCE" else "")
        )
        meant = "Z" if is_stack else letter
        factor = max(1, round(full[i] / n))
        axis = axis.with_spacing(_spacing(sizes, meant, factor))
        if letter in _NOT_SPACE and "YX" in letters:
            # Whoever calls tifffile may mean something else by a letter.
            assumed = "of its letter" if series.kind == "shaped" else None
            axis = axis.taken_as("channel")._replace(spacing=None, assumed=assumed)
        axes.append(axis._replace(labels=labels) if letter == "C" and len(labels) == n and all(labels) else axis)
    return tuple(axes)
