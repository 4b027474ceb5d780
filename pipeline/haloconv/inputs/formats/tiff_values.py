"""What a TIFF file's stored values stand for: a palette's colours, or ImageJ's calibrated values."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.files.array import FileArray
from haloconv.axes.axis import Axis
from haloconv.inputs.model.image import Image
from haloconv.settings.input import Input
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.steps.unpack import Unpack, storable

_PALETTE = 3
"""A value of the tag PhotometricInterpretation."""
_STRAIGHT_LINE = 0
_NO_FUNCTION = 20
"""ImageJ's numbers for its calibration functions."""

Noted = tuple[Image, tuple[str, ...]]
"""With what to warn of."""


@dataclass(frozen=True)
class Colours(FileArray):
    """The colours of an array of indices, along a new last axis."""

    indices: FileArray
    palette: tuple[tuple[float, ...], ...]

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        read = self.indices.opened(files)
        palette = np.array(self.palette, self.dtype)

        def colours(region: Region) -> Array:
            indices = read(Region.of(region.spans[:-1]))
            if indices.dtype.kind != "f":
                return palette.take(indices, axis=0)
            # Indices that have a mask are read as floats, with NaN for its holes.
            values = palette.take(np.nan_to_num(indices).astype(np.intp), axis=0)
            values[np.isnan(indices)] = np.nan
            return values

        return colours


def _is_ramp(palette: Array) -> bool:
    """Whether it shows the indices as brightness, in grey or in one colour."""
    straight = np.linspace(0, palette[-1], len(palette))
    return bool(palette[-1].any() and np.abs(palette - straight).max() <= palette.max() / 128)


def _in_colours(image: Image, palette: Array, holes: list[float]) -> Image:
    array = image.array
    if not isinstance(array, FileArray):
        raise JobError(f"{array.name} lies in several files, whose palettes aren't read.", "Leave input.palette out.")
    # TIFF keeps colours in 16 bits, but nearly all were made in 8.
    if palette.max() < 256:
        palette = palette.astype(np.uint8)
    elif not (palette % 257).any() or not (palette % 256).any():
        palette = (palette >> 8).astype(np.uint8)
    holes = [index for index in holes if 0 <= index < len(palette)]
    is_masked = array.dtype.kind == "f"
    if holes or is_masked:
        palette = palette.astype(np.float32)
        palette[np.array(holes, int)] = np.nan
    colours = Colours(
        array.name,
        (*array.shape, 3),
        palette.dtype,
        (*array.chunks, 3),
        math.nan if holes or is_masked else 0,
        array.member,
        f"{array.description}, palette",
        array,
        tuple(map(tuple, palette.tolist())),
        reading=(f"colours but {holes}" if holes else "colours") + (", masked" if is_masked else ""),
    )
    name = "s" if any(axis.name == "c" for axis in image.axes) else "c"
    axes = (*image.axes, Axis(name, "channel", labels=("red", "green", "blue")))
    levels = tuple((*shape, 3) for shape in image.levels)
    return dataclasses.replace(image, array=colours, axes=axes, unpack=Unpack(), levels=levels)


def with_palette(image: Image, file: Any, page: Any, spec: Input) -> Noted:
    """Microscopy programs store measured values, and their palettes are only for display."""
    if page.photometric != _PALETTE or page.colormap is None or page.samplesperpixel > 1 or spec.palette == "indices":
        return image, ()
    palette = np.array(page.colormap).T
    if spec.palette is None and _is_ramp(palette):
        return image, ()
    name = image.array.name
    if spec.palette is None and (file.is_imagej or file.is_ome or file.is_lsm):
        return image, (
            f"{name} has a palette, which is taken as a lookup table for display, so its stored values are filtered. "
            "input.palette: colours filters the colours.",
        )
    note = f"{name} has a palette, so its colours are filtered. input.palette: indices filters the stored values."
    holes = [] if spec.nodata == "none" else [*image.unpack.nodata, *([] if spec.nodata is None else [spec.nodata])]
    return _in_colours(image, palette, holes), () if spec.palette else (note,)


def with_calibration(image: Image, file: Any) -> Noted:
    """ImageJ also keeps signed 16-bit values this way: as unsigned ones, with an offset of -32768."""
    notes = (file.imagej_metadata or {}) if file.is_imagej else {}
    if notes.get("cf", _NO_FUNCTION) == _NO_FUNCTION or image.array.dtype.kind != "u":
        return image, ()
    if notes["cf"] != _STRAIGHT_LINE:
        raise JobError(
            f"{image.array.name} has an ImageJ calibration that is not a straight line.",
            "In ImageJ, choose Image > Type > 32-bit to filter the calibrated values, or Analyze > Calibrate > None "
            "for the stored ones, and save it.",
        )
    unpack = dataclasses.replace(image.unpack, scale=float(notes.get("c1", 1)), offset=float(notes.get("c0", 0)))
    return dataclasses.replace(image, unpack=unpack), ()


def gdal_nodata(file: Any, dtype: Any) -> tuple[float, ...]:
    """The values that the tag GDAL_NODATA means. It may be NaN."""
    text = file.pages.first.tags.valueof("GDAL_NODATA")
    if text is None or not str(text).strip():
        return ()
    stated = float(str(text).replace(",", "."))
    values = [storable(stated, dtype)]
    # Many programs print the most negative float with six digits, which is another number.
    if dtype.kind == "f" and math.isclose(abs(stated), largest := float(np.finfo(dtype).max), rel_tol=1e-5):
        values.append(math.copysign(largest, stated))
    return tuple(dict.fromkeys(value for value in values if value is not None))
