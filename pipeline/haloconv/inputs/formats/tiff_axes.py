"""The names, voxel sizes and channel names of a TIFF series' axes. The arguments are tifffile's objects."""

from __future__ import annotations

import math
from typing import Any

from haloconv.axes.axis import Axes, Axis
from haloconv.axes.doubtful_sizes import AssumedSize
from haloconv.axes.units import Quantity, lookup_unit
from haloconv_workers.core.region import Shape

_NOT_SPACE = "RMPAHLVJK"
"""tifffile's letters for position, tile, phase, angle, lifetime, exposure, event, and a mosaic's column and row."""
_PER_CENTIMETRE = 3
"""A value of the tag ResolutionUnit."""
_CENTIMETRE = Quantity(1, "cm")

Sizes = dict[str, tuple[Any, Any]]
"""Voxel sizes with their units, by axis letter."""


def _ome_sizes(pixels: Any) -> Sizes:
    sizes = {a: (pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "um")) for a in "XYZ"}
    return sizes | {"T": (pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))}


def _imagej_unit(notes: dict[str, Any], letter: str) -> str:
    """The unit of a spatial axis. ImageJ escapes what is not ASCII."""
    unit = str(notes.get(f"{letter.lower()}unit", notes.get("unit")))
    return unit.replace("\\u00B5", "u").replace("\\u00C5", "Å").replace("\\u212B", "Å")


def counts_per_centimetre(file: Any) -> bool:
    """Whether an ImageJ file has its resolution in centimetres beside another unit, as Micro-Manager writes it."""
    unit = _imagej_unit(file.imagej_metadata or {}, "X")
    is_other_length = _CENTIMETRE.in_units_of(Quantity(1, unit)) not in (None, 1)
    return is_other_length and bool(file.pages.first.tags.valueof("ResolutionUnit") == _PER_CENTIMETRE)


def implies_z_step(file: Any) -> bool:
    """Whether an ImageJ file means a z step of one unit. ImageJ leaves that step out, and haloconv an unknown one."""
    notes = file.imagej_metadata or {}
    is_own_output = any(line.startswith("haloconv = ") for line in str(notes.get("Info", "")).splitlines())
    return "spacing" not in notes and "unit" in notes and notes.get("images", 1) > 1 and not is_own_output


def _imagej_sizes(file: Any) -> Sizes:
    notes = file.imagej_metadata or {}
    sizes = {
        "Z": (1 if implies_z_step(file) else notes.get("spacing"), _imagej_unit(notes, "Z")),
        "T": (notes.get("finterval"), str(notes.get("tunit", "s")).replace("\\u00B5", "u")),
    }
    for letter in "XY":
        if not (ratio := file.pages.first.tags.valueof(f"{letter}Resolution")) or not ratio[0]:
            continue
        size, unit = ratio[1] / ratio[0], _imagej_unit(notes, letter)
        if not counts_per_centimetre(file):
            sizes[letter] = size, unit
        # Micro-Manager writes one pixel a centimetre where it has no calibration.
        elif size != 1:
            sizes[letter] = Quantity(size, "cm").in_units_of(Quantity(1, unit)), unit
    return sizes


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
        spacing = _spacing(sizes, meant, factor)
        is_assumed = meant == "Z" and pixels is None and implies_z_step(file)
        axis = axis.with_spacing(AssumedSize(*spacing) if spacing and is_assumed else spacing)
        if letter in _NOT_SPACE and "YX" in letters:
            # Whoever calls tifffile may mean something else by a letter.
            assumed = "of its letter" if series.kind == "shaped" else None
            axis = axis.taken_as("channel")._replace(spacing=None, assumed=assumed)
        axes.append(axis._replace(labels=labels) if letter == "C" and len(labels) == n and all(labels) else axis)
    return tuple(axes)
